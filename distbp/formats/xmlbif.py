"""XMLBIF 0.3, as pgmpy and aGrUM write it. In a table the child runs fastest."""

from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from distbp.discrete.model.network import Model
from distbp.formats.extensions import PathLike
from distbp.formats.files import fault, read_whole
from distbp.formats.network import DraftNetwork


def read_xmlbif(path: PathLike) -> Model:
    root, network = _parse(path), DraftNetwork(path)
    if root.tag != "BIF" or len(root.findall("NETWORK")) != 1:
        raise fault(path, _line(root), "expected a <BIF> element with one <NETWORK>")
    for variable in root.iterfind("NETWORK/VARIABLE"):
        if variable.get("TYPE", "").lower() in ("decision", "utility"):
            raise network.fault(
                _line(variable), "decision and utility nodes are not part of a Bayesian network"
            )
        states = _texts(variable, "OUTCOME") or _texts(variable, "VALUE")
        network.declare(_line(variable), _text(_only(path, variable, "NAME")), states)
    for family in [*root.iterfind("NETWORK/DEFINITION"), *root.iterfind("NETWORK/PROBABILITY")]:
        child, parents = _text(_only(path, family, "FOR")), _texts(family, "GIVEN")
        shape, table = network.shape(_line(family), child, parents), _only(path, family, "TABLE")
        values = network.probabilities(_line(table), "".join(table.itertext()), child, shape)
        network.define(_line(family), child, parents, values)
    return network.model()


def _parse(path: PathLike) -> Element:
    """Return the tree with names in upper case, and each element's line as its attribute ``line``."""
    builder, parser, data = TreeBuilder(), expat.ParserCreate(), read_whole(path, text=False)
    # An XML declaration must come first, so blank lines above it are dropped and counted.
    body = data.removeprefix(b"\xef\xbb\xbf").lstrip()
    skipped = data.count(b"\n", 0, len(data) - len(body))

    def start(tag: str, attributes: dict[str, str]) -> None:
        upper = {key.upper(): value for key, value in attributes.items()}
        builder.start(tag.upper(), upper | {"line": str(parser.CurrentLineNumber + skipped)})

    def refuse_entity(*_: object) -> None:
        raise ValueError("entity declarations are refused")

    parser.buffer_text = True
    parser.StartElementHandler, parser.EntityDeclHandler = start, refuse_entity
    parser.EndElementHandler = lambda tag: builder.end(tag.upper())
    parser.CharacterDataHandler = builder.data
    try:
        parser.Parse(body, True)
    except (expat.ExpatError, ValueError, LookupError) as error:
        cause = expat.ErrorString(error.code) if isinstance(error, expat.ExpatError) else error
        raise fault(path, parser.CurrentLineNumber + skipped, f"cannot read this XML: {cause}") from None
    return builder.close()


def _line(element: Element) -> int:
    return int(element.attrib["line"])


def _text(element: Element) -> str:
    return (element.text or "").strip()


def _texts(parent: Element, tag: str) -> list[str]:
    return [_text(element) for element in parent.findall(tag)]


def _only(path: PathLike, parent: Element, tag: str) -> Element:
    found = parent.findall(tag)
    if len(found) != 1:
        raise fault(path, _line(parent), f"this <{parent.tag}> needs one <{tag}>, but has {len(found)}")
    return found[0]
