"""Turns located tags into packets, and says where in the replies each value will lie. No I/O.

Ids and structure layouts are used only on a controller that has a change marker, and then the marker is the last thing
that a pass reads. On any other, values are read by name, so that the controller itself finds them.

A controller serves the requests of a packet in order, so the marker can end the last packet. Packets on different
connections are served in any order, so it then ends each of those that may be the last.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from workers.cip import messages
from workers.cip.catalog import BOOL, SHORT_STRING, Catalog, Kind, Node
from workers.cip.places import Place, Step, path_of

_WORTH_A_REQUEST = 100  # so many unwanted bytes cost a controller less than one more request


@dataclass(eq=False)
class Piece:
    """One Read Tag request."""

    steps: tuple[Step, ...]
    elements: int
    rows: dict[int, tuple[int, int]] = field(default_factory=dict)  # the offset and the member's bit of each tag
    wider: bool = False  # it covers more than one tag's own value
    path: bytes = b""
    offset: int = 0  # of its data in the image

    @property
    def kind(self) -> Kind:
        return self.steps[-1].node.kind

    @property
    def size(self) -> int:
        return self.elements * self.kind.size

    def request(self) -> bytes:
        return messages.request(messages.READ, self.path, self.elements.to_bytes(2, "little"))

    def request_from(self, offset: int) -> bytes:
        data = self.elements.to_bytes(2, "little") + offset.to_bytes(4, "little")
        return messages.request(messages.READ_FRAGMENT, self.path, data)


@dataclass(eq=False)
class _Exchange:
    """A request, and the reply that it gets when all is well: `head`, then `size` bytes of values."""

    request: bytes
    head: bytes
    size: int
    piece: Piece | None  # None for the change marker


class Packet:
    """A prebuilt request. Its reply is copied whole into the image, if all but its values are as expected."""

    def __init__(self, exchanges: list[_Exchange], offset: int, room: int) -> None:
        self.pieces = [exchange.piece for exchange in exchanges if exchange.piece]
        self.asks_marker = exchanges[-1].piece is None
        self.rows = np.array([row for piece in self.pieces for row in piece.rows], np.intp)
        self.request = messages.pack([exchange.request for exchange in exchanges])
        replies = [exchange.head + bytes(exchange.size) for exchange in exchanges]
        model = replies[0] if len(replies) == 1 else messages.reply_head(messages.MULTIPLE) + messages.join(replies)
        self.span = slice(offset, offset + len(model))
        self.too_big = len(model) > room
        fixed = np.ones(len(model), np.bool_)
        starts = accumulate(map(len, replies), initial=len(model) - sum(map(len, replies)))
        for piece, exchange, start in zip(self.pieces, exchanges, starts, strict=False):
            data = start + len(exchange.head)
            piece.offset = offset + data
            fixed[data - (piece.kind is BOOL) : data + exchange.size] = False  # a BOOL's header may hold its bit
        self._size = len(model)
        self._fixed = fixed.nonzero()[0]
        self._expected = self._fixed_bytes(model)

    def went_well(self, reply: bytes) -> bool:
        return len(reply) == self._size and self._fixed_bytes(reply) == self._expected

    def _fixed_bytes(self, reply: bytes) -> bytes:
        return np.frombuffer(reply, np.uint8).take(self._fixed).tobytes()


class Packing(NamedTuple):
    shared: bool  # whether requests can share a packet
    markers: int  # how many of the last packets should end with the change marker


def plan_packets(
    catalog: Catalog, places: Mapping[int, Place], alone: Collection[int], packing: Packing
) -> list[Packet]:
    """The rows in `alone` get a request each, for their own value and no more. Unless the last packet asks for the
    marker, it is left to the caller."""
    marker = _Exchange(messages.ASK_MARKER, catalog.marker or b"", 0, None)
    room = catalog.room - (max(_sizes(marker)) + 2 if packing.markers > 1 else 0)
    pieces = list(_pieces(catalog, {row: place for row, place in places.items() if row not in alone}, 0, room))
    pieces += [Piece(places[row].steps, places[row].elements, {row: (0, 0)}) for row in alone]
    exchanges = []
    for piece in pieces:
        piece.path = path_of(piece.steps, by_id=catalog.marker is not None)
        head = messages.reply_head(messages.READ) + piece.kind.header
        exchanges.append(_Exchange(piece.request(), head, piece.size, piece))
    groups = list(messages.fill_packets(exchanges, _sizes, room, packing.shared))
    if packing.markers:
        _add_markers(groups, marker, packing.markers, catalog.room)
    packets: list[Packet] = []
    for group in groups:
        packets.append(Packet(group, packets[-1].span.stop if packets else 0, catalog.room))
    return packets


def _add_markers(groups: list[list[_Exchange]], marker: _Exchange, count: int, room: int) -> None:
    """To the last `count` groups, or to none. Those with no room for it go first."""

    def has_room(group: list[_Exchange]) -> bool:
        return len(next(messages.fill_packets([*group, marker], _sizes, room, True))) > len(group)

    groups.sort(key=has_room)
    if all(map(has_room, groups[-count:])):
        for group in groups[-count:]:
            group.append(marker)


def _sizes(exchange: _Exchange) -> tuple[int, int]:
    return len(exchange.request), max(len(exchange.head) + exchange.size, 8)  # a refusal takes up to eight bytes


def _pieces(catalog: Catalog, places: Mapping[int, Place], depth: int, room: int) -> Iterator[Piece]:
    """Reads for places that have their first `depth` steps in common."""
    largest = messages.largest_part(room) - 8
    here: dict[Node, dict[int, Place]] = {}
    below: dict[Step, dict[int, Place]] = {}
    for row, place in places.items():
        if len(place.steps) == depth + 1:
            here.setdefault(place.steps[depth].node, {})[row] = place
        else:
            below.setdefault(place.steps[depth], {})[row] = place
    for step, members in below.items():
        worth = sum(place.kind.size * place.elements + _WORTH_A_REQUEST for place in members.values())
        if catalog.marker is not None and step.node.kind.size <= min(worth, largest):
            here.setdefault(step.node, {}).update(members)
        else:
            yield from _pieces(catalog, members, depth + 1, room)
    for node, members in here.items():
        yield from _runs(members, depth, 0 if node.kind is SHORT_STRING else largest)


def _runs(places: Mapping[int, Place], depth: int, largest: int) -> Iterator[Piece]:
    """Joins the wanted elements of one array that lie near each other."""
    piece = None
    for row, place in sorted(places.items(), key=lambda entry: entry[1].steps[depth].first):
        node, first = place.steps[depth]
        inner = place.steps[depth + 1 :]
        elements, size = 1 if inner else place.elements, node.kind.size
        at = first - piece.steps[-1].first if piece else 0
        if piece and (at - piece.elements) * size <= _WORTH_A_REQUEST and (at + elements) * size <= largest:
            piece.elements, piece.wider = max(piece.elements, at + elements), True
        else:
            if piece:
                yield piece
            piece, at = Piece(place.steps[: depth + 1], elements, wider=bool(inner)), 0
        offset = at * size + sum(step.node.offset + step.first * step.node.kind.size for step in inner)
        piece.rows[row] = offset, inner[-1].node.bit if inner else 0
    if piece:
        yield piece
