"""The wanted parts of an XML export, with their lines."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from xml.parsers import expat

from pipeline.config.report import Report

MAX_DEPTH = 200
MAX_ELEMENTS = 4_000_000  # that are kept


@dataclass(slots=True)
class Element:
    tag: str
    attributes: dict[str, str]
    line: int
    children: list["Element"] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """Its own, or else that of its first translation."""
        return "".join(self.pieces).strip() or (self.children[0].text if self.children else "")

    def child(self, tag: str) -> "Element | None":
        for child in self.children:
            if child.tag == tag:
                return child
        return None

    def find(self, *path: str) -> Iterator["Element"]:
        for child in self.children:
            if child.tag == path[0]:
                yield from child.find(*path[1:]) if path[1:] else (child,)


def parse_xml(data: bytes, is_wanted: Callable[[str, dict[str, str]], bool], report: Report) -> Element:
    """Below the root, an element that is not wanted is dropped with all that it holds."""
    parser = expat.ParserCreate()
    top = Element("", {}, 0)
    stack: list[Element | None] = [top]
    kept = 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal kept
        if len(stack) > MAX_DEPTH:
            report.stop(parser.CurrentLineNumber, f"nested too deeply: the limit is {MAX_DEPTH} levels")
        parent, element = stack[-1], None
        if parent and (parent is top or is_wanted(tag, attributes)):
            element = Element(tag, attributes, parser.CurrentLineNumber)
            parent.children.append(element)
            if (kept := kept + 1) > MAX_ELEMENTS:
                report.stop(element.line, f"too many elements: the limit is {MAX_ELEMENTS:,}; export a part")
        stack.append(element)

    def text(piece: str) -> None:
        if (element := stack[-1]) and (element.pieces or not piece.isspace()):
            element.pieces.append(piece)

    def doctype(*_: object) -> None:
        report.stop(
            parser.CurrentLineNumber, "a DOCTYPE can declare entities that expand without end; no export has one"
        )

    parser.buffer_text = True
    parser.StartElementHandler = start
    parser.EndElementHandler = lambda tag: stack.pop()
    parser.CharacterDataHandler = text
    parser.StartDoctypeDeclHandler = doctype
    try:
        parser.Parse(data, True)
    except (expat.ExpatError, LookupError, ValueError) as error:  # the last two for an encoding that it lacks
        report.stop(parser.CurrentLineNumber, f"not valid XML ({error}); export the file again")
    return top.children[0]
