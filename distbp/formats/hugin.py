"""Hugin's ``.net`` language, for discrete Bayesian networks. In a table the child runs fastest."""

import re
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from distbp.discrete.model.network import Model
from distbp.formats.extensions import PathLike
from distbp.formats.files import quoted, read_whole
from distbp.formats.network import DraftNetwork

_STRING = r'"(?:[^"\\]|\\.)*+"'
_STRING_OR_COMMENT = re.compile(rf"({_STRING})|%.*")
_CLASS = re.compile(r"(?is)(\s*+)class\s++\w++(\s*+)\{(.*)\}\s*+")
_BLOCK = re.compile(rf'\s*+(\w++)([^{{}};"=]*+)\{{((?:[^{{}}"]++|{_STRING})*+)\}}')
_ATTRIBUTE = re.compile(rf'\s*+(\w++)\s*+=((?:[^;"=]++|{_STRING}|(?<=[<>!=])=|=(?==))*+);')
_FAMILY = re.compile(r"\s*+\(\s*+([^\s|()]++)\s*+(?:\|([^|()]*+))?\)\s*+")
_STATE = re.compile(rf'{_STRING}|[^\s(),"]++')
_NO_BRACKETS = str.maketrans("()", "  ")
# A row that is further from 1 than rounding explains holds weights, which Hugin normalises.
_ROUNDING = 0.02

_Attributes = dict[str, tuple[int, str]]


def read_hugin(path: PathLike) -> Model:
    network = DraftNetwork(path)
    text = _STRING_OR_COMMENT.sub(lambda found: found[1] or "", read_whole(path))
    if whole := _CLASS.fullmatch(text):
        text = "".join(whole.groups())
    potentials = []
    for line, keyword, head, attributes in _blocks(network, text):
        words = [keyword, *head.lower().split()[:-1]]
        if words in (["node"], ["discrete", "node"]) and head.strip():
            network.declare(line, head.split()[-1], _states(attributes))
        elif keyword == "potential":
            potentials.append((line, head, attributes))
        elif keyword != "net":
            cause = "is no discrete chance node, and only those are read; remove or discretise it"
            raise network.fault(line, f"{quoted((keyword + head).strip())} {cause}")
    for potential in potentials:
        _define(network, *potential)
    return network.model()


def _blocks(network: DraftNetwork, text: str) -> Iterator[tuple[int, str, str, _Attributes]]:
    """Yield each block's line, keyword and head, and the line and text of each of its attributes."""
    at, line = 0, 1
    while at < len(text):
        if block := _BLOCK.match(text, at):
            line += text.count("\n", at, block.start(1))
            attributes = _attributes(network, line + block[2].count("\n"), block[3])
            yield line, block[1].lower(), block[2], attributes
            line, at = line + text.count("\n", block.start(1), block.end()), block.end()
        elif attribute := _ATTRIBUTE.match(text, at):  # of a class
            line, at = line + attribute[0].count("\n"), attribute.end()
        else:
            _require_end(network, line, text[at:], "a closed net, node or potential block")
            return


def _attributes(network: DraftNetwork, line: int, body: str) -> _Attributes:
    attributes, at = {}, 0
    while found := _ATTRIBUTE.match(body, at):
        attributes[found[1].lower()] = line + body.count("\n", at, found.start(2)), found[2]
        line, at = line + found[0].count("\n"), found.end()
    _require_end(network, line, body[at:], "'name = value;'")
    return attributes


def _require_end(network: DraftNetwork, line: int, rest: str, expected: str) -> None:
    if found := rest.lstrip():
        line += rest.count("\n", 0, len(rest) - len(found))
        raise network.fault(line, f"expected {expected}, found {quoted(found.splitlines()[0])}")


def _states(attributes: _Attributes) -> list[str]:
    labels, values = (_STATE.findall(attributes.get(key, (0, ""))[1]) for key in ("states", "state_values"))
    labels = [re.sub(r"\\(.)", r"\1", label[1:-1]) if label[0] == '"' else label for label in labels]
    if any(labels):
        return labels
    # Numbered and interval nodes may leave their labels empty.
    if "interval" in attributes.get("subtype", (0, ""))[1] and values:
        return [f"{low} - {high}" for low, high in pairwise(values)]
    return values or [str(s) for s in range(len(labels))]


def _define(network: DraftNetwork, line: int, head: str, attributes: _Attributes) -> None:
    family = _FAMILY.fullmatch(head)
    if not family:
        raise network.fault(line, f"expected '( child | parent ... )', found {quoted(head.strip())}")
    child, parents = family[1], (family[2] or "").split()
    shape = network.shape(line, child, parents)
    if "data" not in attributes:
        raise network.fault(line, f"{child!r} has no 'data'; have Hugin generate its table before saving")
    data_line, data = attributes["data"]
    table = network.probabilities(data_line, data.translate(_NO_BRACKETS), child, shape).reshape(
        -1, shape[-1]
    )
    sums = table.sum(axis=1, keepdims=True)
    network.define(
        line, child, parents, table / np.where((abs(sums - 1) > _ROUNDING) & (sums > 0), sums, 1.0)
    )
