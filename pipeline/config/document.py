"""YAML to plain containers that know their lines.

Scalars stay the text that was typed, so `on`, `010` and `1e3` mean nothing until a key gives them a meaning. Only a
value that is empty, `~` or `null` becomes None. Messages quote no value, since any of them may be a secret.
"""

import re
from collections.abc import Callable, Container, Iterable
from sys import intern
from typing import Any

import yaml
from yaml import AliasEvent, MappingEndEvent, MappingStartEvent, ScalarEvent, SequenceEndEvent, SequenceStartEvent

from pipeline.config.report import Line, Report, shown

MAX_DEPTH = 32
MAX_NODES = 16_000_000  # keys and values, with YAML aliases counted as what they stand for
_LONG_TEXT = 64  # so many characters behind a YAML alias count as one value more

_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_PASTED_SPACE = re.compile(r"(^ *|:)\xa0")
_TOO_DEEP = f"nested too deeply: the limit is {MAX_DEPTH} levels"
_QUOTE = "put text in quotes if it holds a bracket, ': ' or ' #', or starts with one of * & ! % @"


class Map(dict[str, Any]):
    __slots__ = ("line", "lines")

    def __init__(self, line: Line = 0) -> None:
        self.line = line
        self.lines: dict[str, Line] = {}  # only of the keys that are not on `line`

    def line_of(self, key: str) -> Line:
        return self.lines.get(key, self.line)

    def put(self, key: str, value: object, line: Line) -> None:
        self[key] = value
        self.lines[key] = line

    def over(self, *bases: "Map") -> "Map":
        """A copy, with the keys of `bases` where it has none of its own."""
        merged = Map(self.line)
        for source in (*reversed(bases), self):
            for key, value in source.items():
                merged.put(key, value, source.line_of(key))
        return merged


class Seq(list[Any]):
    __slots__ = ("lines",)

    def __init__(self) -> None:
        self.lines: list[Line] = []


def locate(node: object, keys: Iterable[str | int], line: Line) -> Line:
    """The line of the deepest of `keys` that is written down."""
    for key in keys:
        if isinstance(node, Map) and isinstance(key, str) and key in node:
            node, line = node[key], node.line_of(key)
        elif isinstance(node, Seq) and isinstance(key, int) and key < len(node):
            node, line = node[key], node.lines[key]
    return line


def text_of(node: Map, key: str, report: Report) -> str:
    """The text under `key`; empty if there is none."""
    value = node.get(key) or ""
    if isinstance(value, str):
        return value
    report.add(node.line_of(key), f"{key} needs text; put it in quotes if it starts with {{ or [")
    return ""


def section(parent: Map, key: str, report: Report, example: str) -> Map:
    """The mapping under `key`; an empty one if there is none."""
    value = parent.get(key)
    if isinstance(value, Map):
        return value
    if value is not None:
        report.add(parent.line_of(key), f"{shown(key)} needs `key: value` lines below it, as in `{example}`")
    return Map(parent.line_of(key))


def parse(text: str, report: Report, unread: Container[str] = ()) -> Map:
    """The top-level keys in `unread` get None in place of their mapping or list."""
    parser = yaml.CBaseLoader(text)
    try:
        root = _Builder(parser.get_event, report, unread).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 0
        if "nesting depth" in str(error.problem):  # libyaml looks ahead, and may reach its own limit first
            report.stop(line, _TOO_DEEP)
        began = error.context_mark.line + 1 if error.context_mark else line
        context = f" ({error.context} that starts on line {began})" if began != line else ""
        lines = text.split("\n", line)[:line]
        has_tab = "\t" in "".join(lines[-1:])
        cure = "indent with spaces, not tabs" if has_tab else f"check the indentation and brackets, and {_QUOTE}"
        if pasted := [number for number, above in enumerate(lines, 1) if _PASTED_SPACE.search(above)]:
            cure = f"line {pasted[0]} has a no-break space, as text from a web page does: type a plain one"
        report.stop(line, f"not valid YAML: {error.problem}{context}; {cure}")
    except yaml.reader.ReaderError as error:
        report.stop(text.encode().count(b"\n", 0, error.position) + 1, f"{error.reason}; save the file as plain UTF-8")
    if root is None:
        return Map()
    if not isinstance(root, Map):
        report.stop(1, "a config is made of `key: value` lines, such as `devices:`; `ringway init` writes one")
    return root


class _Builder:
    def __init__(self, next_event: Callable[[], Any], report: Report, unread: Container[str]) -> None:
        self._next = next_event
        self._unread = unread
        self._report = report
        self._anchors: dict[str, tuple[object, int]] = {}  # the node and its size
        self._nodes = 0
        self._closing: Any = None  # the event that ended the last mapping or list

    def document(self) -> object:
        root = None
        self._next()  # the stream's start
        while type(self._next()) is yaml.DocumentStartEvent:
            event = self._next()
            node = self._node(event, 0)
            if root is None:
                root = node
            elif node is not None:
                self._report.stop(event.start_mark.line + 1, "a second YAML document starts here; remove the `---`")
            self._next()  # the document's end
        return root

    def _node(self, event: Any, depth: int) -> object:
        kind, line, before = type(event), event.start_mark.line + 1, self._nodes
        if depth > MAX_DEPTH:
            self._report.stop(line, _TOO_DEEP)
        if kind is AliasEvent:
            if event.anchor not in self._anchors:
                self._report.stop(line, f"this YAML alias (*) names no anchor (&) that ends before it; {_QUOTE}")
            node, size = self._anchors[event.anchor]
            self._count(size, line)
            return node
        if event.tag and event.tag != "tag:yaml.org,2002:str":
            self._report.add(line, f"YAML tags (!) are not supported; {_QUOTE}")
        self._count(1, line)
        if kind is MappingStartEvent:
            node = self._mapping(line, depth + 1)
        elif kind is SequenceStartEvent:
            node = self._sequence(depth + 1)
        else:
            node = None if event.implicit[0] and event.value in _NULLS else event.value
        if event.anchor:
            end = (event if kind is ScalarEvent else self._closing).end_mark.index
            self._anchors[event.anchor] = node, self._nodes - before + (end - event.start_mark.index) // _LONG_TEXT
        return node

    def _pass_over(self, event: Any, depth: int) -> None:
        """Builds only what has an anchor, since another section may refer to it."""
        next_event, level = self._next, depth
        while True:
            kind = type(event)
            if kind is MappingEndEvent or kind is SequenceEndEvent:
                level -= 1
            elif event.anchor or level > MAX_DEPTH:
                self._node(event, level)
            elif kind is not ScalarEvent:
                level += 1
            if level == depth:
                return
            event = next_event()

    def _count(self, nodes: int, line: int) -> None:
        self._nodes += nodes
        if self._nodes > MAX_NODES:
            self._report.stop(line, f"too many keys and values with YAML aliases expanded: the limit is {MAX_NODES:,}")

    def _sequence(self, depth: int) -> Seq:
        items = Seq()
        while type(event := self._next()) is not SequenceEndEvent:
            items.append(self._node(event, depth))
            items.lines.append(event.start_mark.line + 1)
        self._closing = event
        return items

    def _mapping(self, start: int, depth: int) -> Map:
        node, next_event = Map(start), self._next
        value: object
        while type(named := next_event()) is not MappingEndEvent:
            line = named.start_mark.line + 1
            if type(named) is not ScalarEvent:
                self._report.stop(line, f"a key must be plain text; {_QUOTE}")
            key = intern(named.value)
            event = next_event()
            # Nearly every value is plain text, which takes no call.
            if type(event) is not ScalarEvent or (value := event.value) in _NULLS or event.anchor or event.tag:
                if depth == 1 and key in self._unread:
                    self._pass_over(event, depth)
                    value = None
                else:
                    value = self._node(event, depth)
            if key in node:
                self._report.add(line, f"duplicate key {shown(key)}, first on line {node.line_of(key)}; remove one")
                continue
            node[key] = value
            if line != start:
                node.lines[key] = line
        self._closing = named
        self._count(2 * len(node), start)
        return self._merged(node) if "<<" in node else node

    def _merged(self, node: Map) -> Map:
        bases = node.pop("<<")
        bases = bases if isinstance(bases, Seq) else [bases]
        if all(isinstance(base, Map) for base in bases):
            return node.over(*bases)
        self._report.add(node.line_of("<<"), "`<<` merges mappings only, as in `<<: *common`")
        return node
