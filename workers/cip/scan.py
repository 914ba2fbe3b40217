"""Reads a list of tags. A pass counts only if the project was the same at its end as when the tag list was loaded."""

import time
from collections.abc import AsyncIterator, Sequence

import numpy as np

from pipeline.model import status
from pipeline.model.driver import LinkError, Reading, Rows, Scan
from pipeline.model.tag import Tag
from pipeline.model.types import DataType
from workers.cip import messages
from workers.cip.address import parse_address
from workers.cip.catalog import BOOL, SHORT_STRING, Catalog
from workers.cip.places import Place, Unlisted, Unresolved
from workers.cip.planner import Packet, Packing, Piece, plan_packets
from workers.cip.session import Session
from workers.cip.unlisted import find
from workers.cip.values import field_of
from workers.engine.image import Field, Image

_MOST_RELOADS = 3  # in one pass
_LOOK_AGAIN = 30.0  # how often a controller with no change marker is asked for tags that it lacked


class _Plan:
    """The packets for one catalog, and the image that their replies land in."""

    def __init__(self, catalog: Catalog, tags: Sequence[Tag], alone: set[int], packing: Packing) -> None:
        self.catalog, self.packing = catalog, packing
        self.alone = alone
        self.unresolved: dict[int, Unresolved] = {}
        places: dict[int, Place] = {}
        for row, tag in enumerate(tags):
            try:
                places[row] = find(catalog, tag)
            except Unresolved as error:
                self.unresolved[row] = error.with_traceback(None)
        self.to_ask = [tags[row] for row, error in self.unresolved.items() if isinstance(error, Unlisted)]
        self.strings = {row for row, place in places.items() if place.type is DataType.STRING}
        by_name = {row for row, place in places.items() if place.by_name}
        self.packets = plan_packets(catalog, places, alone | by_name, packing)
        self.asks_marker = bool(self.packets) and self.packets[-1].asks_marker
        self.reads = [packet.request for packet in self.packets if not packet.too_big]
        pieces = [piece for packet in self.packets for piece in packet.pieces]
        fields = [Field(0, DataType.UINT8)] * len(tags)
        for piece in pieces:
            for row, (offset, bit) in piece.rows.items():
                fields[row] = field_of(places[row], piece.offset + offset, bit, tags[row].spec.encoding)
        self.image = Image(self.packets[-1].span.stop if self.packets else 1, fields)
        self._bytes = np.frombuffer(self.image.data, np.uint8)
        flags = [piece.offset + at for piece in pieces if piece.kind is BOOL for at in range(piece.size)]
        self._flags = np.array(flags, np.intp)
        types = self.image.reading().types
        for row, failure in self.unresolved.items():
            self.image.status[row], types[row] = failure.status, tags[row].spec.raw_code
        self.initial_status = self.image.status.copy()

    def reading(self) -> Reading:
        if len(self._flags):  # a BOOL that comes by itself is true unless its byte is 0
            self._bytes[self._flags] = self._bytes[self._flags] != 0
        return self.image.reading()


class CipScan(Scan):
    def __init__(self, tags: Sequence[Tag], session: Session) -> None:
        self._tags = tags
        self._session = session
        self._plan: _Plan | None = None
        self._reading = Reading.blank(tags)
        self._missed = self._odd_marker = False
        self._refused: set[int] = set()
        self._pieced: list[int] = []

    def describe(self) -> list[str]:
        if self._plan is None:
            names = dict.fromkeys(parse_address(tag.address).parts[0].name for tag in self._tags)
            return [f"read {name}" for name in names]
        plan = self._plan
        lines = [
            "read " + ", ".join(map(_describe, packet.pieces)) + ", the change marker" * packet.asks_marker
            for packet in plan.packets
        ]
        return lines + ["read the change marker"] * (plan.catalog.marker is not None and not plan.asks_marker)

    def reading(self) -> Reading:
        return self._reading

    def pieced_rows(self) -> Sequence[int]:
        return self._pieced

    async def requests(self) -> AsyncIterator[Rows | None]:
        session, reloads = self._session, 0
        alone: set[int] = set()  # learnt in this pass; it outlasts a reconnect, so that the pass ends
        while True:
            plan = self._plan
            if plan is None or plan.catalog is not session.catalog or plan.packing != session.packing:
                plan = _Plan(session.catalog, self._tags, alone, session.packing)
                if plan.to_ask:
                    async for _ in session.ask_after(plan.catalog, plan.to_ask):
                        yield None
                    plan = _Plan(plan.catalog, self._tags, alone, plan.packing)
                self._adopt(plan)
            known_missing = plan.unresolved or self._missed
            self._missed, self._odd_marker, self._refused, self._pieced = False, False, set(), []
            vouched = plan.asks_marker  # that the project is the same, by markers that nothing has followed
            plan.image.status[:] = plan.initial_status
            ask = session.ahead(self, plan.reads)
            for packet in plan.packets:
                self.replied_at = 0
                reply = b"" if packet.too_big else await session.read(packet.request, ask)
                if packet.went_well(reply):
                    plan.image.data[packet.span] = reply
                elif messages.refuses_packing(reply) and not packet.asks_marker:
                    session.stop_packing()
                    break
                elif packet.asks_marker and messages.refuses_packet(reply):
                    session.stop_packing_marker()
                    break
                else:
                    vouched &= not packet.asks_marker
                    async for _ in self._take_apart(plan, packet, reply):
                        yield None
                yield packet.rows
            if vouched:
                changed = False
            elif plan.catalog.marker is not None:
                changed = await session.read(messages.ASK_MARKER) != plan.catalog.marker
                if self._odd_marker and not changed:
                    session.stop_packing_marker()
                yield None
            else:
                if not plan.packets:  # the controller must still show that it is there
                    await session.read(messages.ASK_IDENTITY)
                    yield None
                due = time.monotonic() - session.loaded_at > _LOOK_AGAIN
                changed = not reloads and ((due and session.mirrors) or (due if known_missing else self._missed))
            if changed:
                if (reloads := reloads + 1) > _MOST_RELOADS:
                    raise LinkError("the controller's program keeps changing; a download may be under way")
                if session.catalog is plan.catalog:
                    await session.reload()
            elif self._refused:
                alone = plan.alone | self._refused
                self._plan = _Plan(plan.catalog, self._tags, alone, plan.packing)
            elif plan.packing == session.packing:
                self._reading = plan.reading()
                return

    def _adopt(self, plan: _Plan) -> None:
        reasons = {row: str(error) for row, error in plan.unresolved.items()}
        for row, reason in reasons.items():
            if self.causes.get(row) != reason:
                self._session.log.warning("tag %s at %s: %s", self._tags[row].name, self._tags[row].address, reason)
        self._plan, self.causes = plan, reasons

    async def _take_apart(self, plan: _Plan, packet: Packet, raw: bytes) -> AsyncIterator[None]:
        """The slow path: a reply with a refusal in it, or a value that takes more than one."""
        if packet.too_big:
            replies = [messages.Reply(messages.PARTIAL, 0, packet.pieces[0].kind.header)]
        else:
            replies, markers = await self._session.replies_in(raw, packet)
            self._odd_marker |= any(marker != plan.catalog.marker for marker in markers)
        for piece, reply in zip(packet.pieces, replies, strict=True):
            data = _values(piece, reply)
            while data is not None and reply.code == messages.PARTIAL and len(data) < piece.size:
                if len(data) % piece.kind.size:  # the controller has cut a string, or a structure, in two
                    self._pieced += plan.strings.intersection(piece.rows).difference(self._pieced)
                raw = await self._session.read(piece.request_from(len(data)))
                reply = messages.parse_reply(raw, messages.READ_FRAGMENT)
                if (more := _values(piece, reply)) == b"":
                    raise LinkError(messages.MALFORMED)
                data = None if more is None else data + more
                yield
            self._settle(plan, piece, reply, data)

    def _settle(self, plan: _Plan, piece: Piece, reply: messages.Reply, data: bytes | None) -> None:
        if data and piece.kind is SHORT_STRING and len(data) > data[0]:
            data = data.ljust(piece.size, b"\0")
        if data is not None and reply.code == messages.OK and len(data) == piece.size:
            plan.image.data[piece.offset : piece.offset + piece.size] = data
            return
        answered = reply.code in (messages.OK, messages.PARTIAL)  # but with another type or size
        self._missed |= answered or reply.misses
        if piece.wider:  # one member without External Access makes the controller refuse its whole structure
            self._refused.update(piece.rows)
        code = status.BAD_TYPE_MISMATCH if answered else reply.status(denied=status.BAD_NOT_READABLE)
        plan.image.status[list(piece.rows)] = code


def _values(piece: Piece, reply: messages.Reply) -> bytes | None:
    """The bytes after the type, if that is the expected one."""
    header = piece.kind.header
    if reply.code == messages.PARTIAL and not reply.data:
        return b""
    if reply.code in (messages.OK, messages.PARTIAL) and reply.data.startswith(
        header[:1] if piece.kind is BOOL else header
    ):
        return reply.data[len(header) :]
    return None


def _describe(piece: Piece) -> str:
    name = ".".join(f"{node.name}[{first}]" if node.shape else node.name for node, first in piece.steps)
    return f"{piece.elements} from {name}" if piece.elements > 1 else name
