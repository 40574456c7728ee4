"""XMLBIF 0.3, as pgmpy and aGrUM write it. In a table the child runs fastest."""

from xml.etree.ElementTree import Element

from distbp.discrete.model.network import Model
from distbp.formats.extensions import PathLike
from distbp.formats.files import fault
from distbp.formats.network import DraftNetwork
from distbp.formats.xml_files import line_of, only_child, parse_xml, text_of


def read_xmlbif(path: PathLike) -> Model:
    root, network = parse_xml(path), DraftNetwork(path)
    if root.tag != "BIF" or len(root.findall("NETWORK")) != 1:
        raise fault(path, line_of(root), "expected a <BIF> element with one <NETWORK>")
    for variable in root.iterfind("NETWORK/VARIABLE"):
        if variable.get("TYPE", "").lower() in ("decision", "utility"):
            raise network.fault(
                line_of(variable), "decision and utility nodes are not part of a Bayesian network"
            )
        states = _texts(variable, "OUTCOME") or _texts(variable, "VALUE")
        network.declare(line_of(variable), text_of(only_child(path, variable, "NAME")), states)
    for family in [*root.iterfind("NETWORK/DEFINITION"), *root.iterfind("NETWORK/PROBABILITY")]:
        child, parents = text_of(only_child(path, family, "FOR")), _texts(family, "GIVEN")
        shape, table = network.shape(line_of(family), child, parents), only_child(path, family, "TABLE")
        values = network.probabilities(line_of(table), "".join(table.itertext()), child, shape)
        network.define(line_of(family), child, parents, values)
    return network.model()


def _texts(parent: Element, tag: str) -> list[str]:
    return [text_of(element) for element in parent.findall(tag)]
