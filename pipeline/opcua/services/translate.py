"""TranslateBrowsePathsToNodeIds. A client's paths mostly begin alike, so each step from a folder is taken once."""

import struct
from collections.abc import Iterator

from asyncua import ua
from asyncua.ua.ua_binary import Primitives

from pipeline.opcua import limits
from pipeline.opcua.address_space.references import OBJECTS, ReferenceFilter, References
from pipeline.opcua.address_space.space import FOLDER, Space
from pipeline.opcua.asyncua_adapter.decoding import BoundedBuffer
from pipeline.opcua.encoding.wire import (
    EMPTY,
    INT32,
    STATUS_AND_COUNT,
    TAG_NAMESPACE,
    Node,
    as_node,
    pack_node,
    read_count,
)
from pipeline.opcua.services.reply import Reply
from pipeline.opcua.sessions import Request
from pipeline.publisher.tag_tree import ROOT
from pipeline.runtime.turns import Steps

_Codes = ua.StatusCodes
_WHOLE_PATH = b"\xff\xff\xff\xff"  # RemainingPathIndex
_ONE_TARGET = STATUS_AND_COUNT.pack(0, 1)
_REMEMBERED = 10_000  # places
_PLACE_BYTES, _SMALLEST_ELEMENT = 600, 10  # remembered, and in a request
_QUICK_STEPS = 100  # between two turns
_OPTIONS = struct.Struct("<??H")  # IsInverse, IncludeSubtypes, and the namespace of the name
_NUMERIC_ID_SIZES = {ua.NodeIdType.TwoByte.value: 2, ua.NodeIdType.FourByte.value: 4, ua.NodeIdType.Numeric.value: 7}


def translate(space: Space, request: Request) -> Steps[None]:
    count = read_count(request.body, limits.MAX_PATHS_PER_TRANSLATE)
    walk = _Walk(space, request)
    yield from space.tree(request.session.identity).built()
    with Reply(request) as reply:
        size = len(request.data)
        reply.hold(max(size, min(size // _SMALLEST_ELEMENT, _REMEMBERED) * _PLACE_BYTES))
        reply.add(INT32.pack(count))
        for results in walk.results(count):
            reply.add(results)
            yield
        reply.send(EMPTY)


class _Place:
    """Where a path has led so far, or the status with which it has failed."""

    __slots__ = ("folder", "nodes", "onward", "status")

    def __init__(self, nodes: list[Node], status: int = 0) -> None:
        self.nodes, self.status = nodes, status
        self.folder: str | None = None  # once a step from here has shown that this is one folder
        self.onward: dict[bytes, _Place] = {}  # by the bytes of an element, so that most are never decoded

    def result(self) -> bytes:
        if len(self.nodes) == 1:
            return _ONE_TARGET + pack_node(self.nodes[0]) + _WHOLE_PATH
        if not self.nodes:
            return STATUS_AND_COUNT.pack(self.status or _Codes.BadNoMatch, 0)
        return STATUS_AND_COUNT.pack(0, len(self.nodes)) + _WHOLE_PATH.join(map(pack_node, self.nodes)) + _WHOLE_PATH


class _Walk:
    def __init__(self, space: Space, request: Request) -> None:
        self._space, self._references = space, References(space)
        self._data, self._body, self._identity = request.data, request.body, request.session.identity
        self._selections: dict[bytes, tuple[ReferenceFilter, int, bool]] = {}
        self._starts: dict[bytes, _Place] = {}
        self._stems: dict[bytes, _Place] = {}
        self._remembered = self._work = 0

    def results(self, count: int) -> Iterator[bytes]:
        """Encoded, a few at a time. Some pieces are empty, and only offer a turn."""
        data, position, number = self._data, self._body.cur_pos, INT32.unpack_from
        results: list[bytes] = []
        head, skip = b"", 0  # an element's reference type and options, which mostly repeat
        stem = 0  # the size of the last path without its last element. The next one's is mostly the same
        for _ in range(count):
            if known := self._stems.get(data[position : position + stem]):
                place, left, begin, position = known, 1, -1, position + stem
            else:
                begin = position
                place, left, position = self._begin(position)
            while left > 0:
                left -= 1
                if not left and begin >= 0:
                    stem, self._stems[data[begin:position]] = position - begin, place
                    self._remembered += 1
                if not (skip and data.startswith(head, position)):
                    head = data[position : self._end_of_id(position) + _OPTIONS.size]
                    skip = len(head)
                size = number(data, position + skip)[0]
                end = position + skip + 4 + (size if size > 0 else 0)
                element, position = data[position:end], end
                if onward := place.onward.get(element):
                    place = onward
                    continue
                place = self._step(place, head, element, is_last=not left)
                if self._work > _QUICK_STEPS:
                    yield self._hand_over(results)
            results.append(place.result())
            self._work += 1
            if self._work > _QUICK_STEPS:
                yield self._hand_over(results)
        if position > len(data):
            raise ua.UaStatusCodeError(_Codes.BadDecodingError)
        yield self._hand_over(results)

    def _hand_over(self, results: list[bytes]) -> bytes:
        joined, self._work = b"".join(results), 0
        results.clear()
        if self._remembered + len(self._selections) >= _REMEMBERED:
            self._starts, self._stems, self._selections, self._remembered = {}, {}, {}, 0
        return joined

    def _begin(self, position: int) -> tuple[_Place, int, int]:
        """Where a path starts, the count of its elements, and their position."""
        end = self._end_of_id(position)
        place = self._starts.get(encoded := self._data[position:end]) or self._start(encoded)
        count = INT32.unpack_from(self._data, end)[0]
        if not 0 < count <= limits.MAX_PATH_LENGTH:
            place = _Place([], place.status or (_Codes.BadQueryTooComplex if count > 0 else _Codes.BadNothingToDo))
        return place, count, end + INT32.size

    def _end_of_id(self, position: int) -> int:
        if position < len(self._data) and (size := _NUMERIC_ID_SIZES.get(self._data[position])):
            return position + size
        reader = BoundedBuffer(self._data, position)
        reader.node_id()
        return int(reader.cur_pos)

    def _start(self, encoded: bytes) -> _Place:
        found = self._space.find(self._identity, node := as_node(BoundedBuffer(encoded).node_id()))
        self._starts[encoded] = place = _Place([], found) if isinstance(found, int) else _Place([node])
        self._remembered += 1
        return place

    def _step(self, place: _Place, head: bytes, element: bytes, is_last: bool) -> _Place:
        self._work += 1
        if place.status:
            return place
        if not (name := element[len(head) + INT32.size :].decode("utf-8", "surrogateescape")):
            return _Place([], _Codes.BadBrowseNameInvalid)
        wanted, namespace, to_children = self._selections.get(head) or self._selection(head)
        if to_children and place.folder is not None:
            onward = _Place(self._references.below(self._identity, place.folder, wanted, name))
            if is_last:  # few paths end alike
                return onward
        else:
            targets: list[Node] = []
            for node in place.nodes:
                if isinstance(found := self._space.find(self._identity, node), int):
                    continue
                if to_children and found.kind == FOLDER:
                    place.folder = found.name if len(place.nodes) == 1 else None
                    targets += self._references.below(self._identity, found.name, wanted, name)
                else:
                    full = ua.QualifiedName(name, namespace)
                    targets += _targets(self._references.of(self._identity, node, found, wanted, full), full)
                    if to_children and isinstance(node, ua.NodeId) and node == OBJECTS:
                        targets += self._references.below(self._identity, ROOT, wanted, name)
                    self._work += _QUICK_STEPS
            onward = _Place(list(dict.fromkeys(targets)) if len(place.nodes) > 1 else targets)
        place.onward[element] = onward
        self._remembered += 1
        return onward

    def _selection(self, head: bytes) -> tuple[ReferenceFilter, int, bool]:
        """The filter, the namespace of the name, and whether that can only be a child if it is taken from a folder."""
        inverse, subtypes, namespace = _OPTIONS.unpack(head[-_OPTIONS.size :])
        options = int(inverse), BoundedBuffer(head).node_id(), subtypes, 0, ua.BrowseResultMask.BrowseName
        selection = ReferenceFilter(self._space, *options), namespace, namespace == TAG_NAMESPACE and not inverse
        self._selections[head] = selection
        return selection


def _targets(references: Iterator[bytes], name: ua.QualifiedName) -> list[Node]:
    targets: dict[Node, None] = {}
    for encoded in references:
        reader = BoundedBuffer(encoded, 3)  # past the reference type and the direction, which are left empty
        target = reader.node_id()
        if (Primitives.UInt16.unpack(reader), Primitives.String.unpack(reader)) == (name.NamespaceIndex, name.Name):
            targets[as_node(target)] = None
    return list(targets)
