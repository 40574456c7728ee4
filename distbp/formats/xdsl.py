"""GeNIe's ``.xdsl``, for discrete Bayesian networks. The child runs fastest, then the last parent."""

import math
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from distbp.discrete.model.network import Model
from distbp.formats.extensions import PathLike
from distbp.formats.files import quoted
from distbp.formats.network import DraftNetwork
from distbp.formats.uai_orders import order_needed
from distbp.formats.xml_files import line_of, only_child, parse_xml, text_of


def read_xdsl(path: PathLike, table_order: str | None = None) -> Model:
    root, network = parse_xml(path), DraftNetwork(path)
    if root.tag != "SMILE":
        raise network.fault(line_of(root), "expected a <smile> element")
    for dynamic in root.iterfind("DYNAMIC"):
        raise network.fault(line_of(dynamic), "this network is dynamic; unroll it in GeNIe, and save that")
    nodes = only_child(path, root, "NODES")
    by_agrum = any("agrum" in genie.get("APP", "").lower() for genie in root.iterfind("EXTENSIONS/GENIE"))
    for node in nodes:
        name = node.get("ID", "")
        if node.tag not in ("CPT", "DETERMINISTIC"):
            remedy = "in GeNIe, change its type to a general chance node, or remove it"
            raise network.fault(line_of(node), f"{quoted(name)} is a <{node.tag.lower()}> node; {remedy}")
        network.declare(line_of(node), name, [state.get("ID", "") for state in node.iterfind("STATE")])
    for node in nodes:
        child, parents = node.attrib["ID"], " ".join(map(text_of, node.iterfind("PARENTS"))).split()
        if table_order == "pyagrum":
            parents.reverse()
        elif table_order is None and by_agrum and len(parents) > 1:
            raise order_needed(path, "pyAgrum", "<genie> element")
        shape = network.shape(line_of(node), child, parents)
        if node.tag == "CPT":
            table = only_child(path, node, "PROBABILITIES")
            values = network.probabilities(line_of(table), "".join(table.itertext()), child, shape)
        else:
            values = _determined(network, only_child(path, node, "RESULTINGSTATES"), child, shape)
        network.define(line_of(node), child, parents, values)
    return network.model()


def _determined(network: DraftNetwork, results: Element, child: str, shape: list[int]) -> NDArray[np.float64]:
    states, rows = text_of(results).split(), math.prod(shape[:-1])
    if len(states) != rows or not {*states} <= {*network.states[child]}:
        raise network.fault(line_of(results), f"expected {rows} of the states of {child!r}")
    return np.equal.outer(states, network.states[child]).astype(np.float64)
