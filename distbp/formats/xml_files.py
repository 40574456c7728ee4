"""XML whose elements know their lines. Entities are never expanded."""

from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from distbp.formats.extensions import PathLike
from distbp.formats.files import fault, read_whole


def parse_xml(path: PathLike) -> Element:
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


def line_of(element: Element) -> int:
    return int(element.attrib["line"])


def text_of(element: Element) -> str:
    return (element.text or "").strip()


def only_child(path: PathLike, parent: Element, tag: str) -> Element:
    found = parent.findall(tag)
    if len(found) != 1:
        raise fault(path, line_of(parent), f"this <{parent.tag}> needs one <{tag}>, but has {len(found)}")
    return found[0]
