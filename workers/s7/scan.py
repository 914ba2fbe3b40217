"""Reads a list of tags, and finds out which of them the PLC refuses."""

from collections.abc import AsyncIterator, Sequence
from functools import partial

import numpy as np

from pipeline.model import status
from pipeline.model.driver import Closed, NoReply, Reading, Rows, Scan
from pipeline.model.tag import Tag, TagSpec
from pipeline.model.types import DataType
from workers.engine.image import Image
from workers.s7 import forms, packets, strings
from workers.s7.address import Span, area_name, parse_address
from workers.s7.planner import Item, Packet, Piece, item_of, merge, pack
from workers.s7.session import MISREAD_ON_S7_200, Session


class S7Scan(Scan):
    """A refused item is halved until the pieces at fault are known. These are left out, and each pass tries one
    packet of them again. When one answers the program has changed, and the plan starts afresh.
    """

    readable_early = readable_waiting = True

    def __init__(self, session: Session, tags: Sequence[Tag]) -> None:
        self._session, self._tags = session, tags
        self._places: dict[tuple[Span, int, strings.Header], tuple[int, list[int]]] = {}  # image offset and rows
        self._in_doubt: list[int] = []  # strings that an S7-200 would lay out otherwise
        self._misread = False
        size, fields = 0, []
        for row, tag in enumerate(tags):
            address, spec = parse_address(tag.address), tag.spec
            span = forms.span_of(address, spec)
            offset, rows = self._places.setdefault((span, _step(span, spec), strings.header_of(spec)), (size, []))
            size += 0 if rows else span.size
            rows.append(row)
            fields.append(forms.field_of(offset, address, spec, session.zone))
            if session.settings.family == "auto" and forms.misread_on_s7_200(address, spec):
                self._in_doubt.append(row)
        self._image = Image(size, fields)
        self._bytes = np.frombuffer(self._image.data, np.uint8)
        self._limits: packets.Limits | None = None

    async def requests(self) -> AsyncIterator[Rows | None]:
        session, image = self._session, self._bytes
        if self._in_doubt:
            if self._misread != await session.is_s7_200():
                self._misread, self._limits = not self._misread, None
            if self._misread:
                session.report("family", self._tags[self._in_doubt[0]].name, MISREAD_ON_S7_200)
        if self._limits != (limits := session.limits):
            self._start_afresh()
        # What is learnt counts only at the end, since a pass may be given up at any request.
        refused: dict[Piece, int] = {}
        cuts: set[Piece] = set()
        try:
            if self._retries:
                self._retries.append(packet := self._retries.pop(0))
                if len(await session.read(packet.request, partial(packet.store, image=image))) < len(packet.items):
                    self._start_afresh()
                yield None
            planned, completed = self._packets, self._completed
            while planned:
                halves: list[Item] = []
                ask = session.window.ahead(self, (packet.request for packet in planned))
                for at, packet in enumerate(planned):
                    try:  # as `session.read`, without its cost for each request
                        refusals = packet.store(await ask(packet.request), image)
                    except (NoReply, Closed) as error:
                        refusals = await session.retry(error, packet.request, partial(packet.store, image=image))
                    for item, code in refusals:
                        if parts := _halves(item, code):
                            halves += parts
                            cuts.add(parts[1].pieces[0])
                        else:
                            refused |= dict.fromkeys(item.pieces, code)
                            self._report(item, code)
                    yield None if refused or cuts else completed[at]
                planned = pack(halves, limits) if halves else []
        except packets.Rejected as rejection:
            if not session.shrink(rejection, limits):
                raise
            async for _ in self.requests():
                yield None
            return
        if refused or cuts:
            self._refused |= refused
            self._cuts |= cuts
            self._plan()

    def _report(self, item: Item, code: int) -> None:
        tag = self._tags[self._rows[item.pieces[0]][0]]
        self._session.report(area_name(*item.span[:2]), tag.name, packets.explain(item.span, code))

    def reading(self) -> Reading:
        self._image.status[:] = self._status
        for piece, header in self._clipped:
            used = header.used(self._image.data[piece.offset : piece.offset + header.size])
            if header.size + used > piece.span.size and piece not in self._refused:
                self._image.status[self._rows[piece]] = status.BAD_REQUEST_TOO_LARGE
        if self._misread:
            self._image.status[self._in_doubt] = status.BAD_CONFIGURATION_ERROR
        return self._image.reading()

    def describe(self) -> list[str]:
        if self._limits is None:
            self._start_afresh()
        return ["read " + ", ".join(map(str, packet.spans)) for packet in self._packets]

    def _start_afresh(self) -> None:
        self._limits = self._session.limits
        longest = self._limits.longest_read
        self._rows: dict[Piece, list[int]] = {}
        self._clipped: list[
            tuple[Piece, strings.Header]
        ] = []  # strings whose room exceeds a packet; their text may not
        self._too_long: list[int] = []
        for (span, step, header), (offset, rows) in self._places.items():
            if span.size <= longest:
                self._rows[Piece(span, offset)] = rows
            elif step > longest and not header.size:
                self._too_long += rows
            else:
                step *= longest // step or 1
                for at in range(0, span.size, step):
                    size = min(step, span.size - at, longest)
                    self._rows[piece := Piece(span._replace(start=span.start + at, size=size), offset + at)] = rows
                    if step > longest:
                        self._clipped.append((piece, header))
        self._refused: dict[Piece, int] = {}
        self._cuts: set[Piece] = set()
        self._plan()

    def _plan(self) -> None:
        limits = self._limits
        assert limits is not None
        good = sorted(piece for piece in self._rows if piece not in self._refused)
        self._packets: list[Packet] = pack(merge(good, limits, self._cuts), limits)
        self._retries: list[Packet] = pack([item_of([piece]) for piece in self._refused], limits)
        last = np.full(len(self._tags), -1, np.intp)
        for at, packet in enumerate(self._packets):
            last[[row for item in packet.items for piece in item.pieces for row in self._rows[piece]]] = at
        order = last.argsort(kind="stable")  # the rows that each packet completes
        self._completed = np.split(order, last[order].searchsorted(np.arange(len(self._packets))))[1:]
        self._status = np.zeros_like(self._image.status)
        self._status[self._too_long] = status.BAD_REQUEST_TOO_LARGE
        causes = dict.fromkeys(self._in_doubt if self._misread else (), MISREAD_ON_S7_200)
        for piece, code in self._refused.items():
            self._status[self._rows[piece]] = packets.status_of(code)
            causes |= dict.fromkeys(self._rows[piece], packets.explain(piece.span, code))
        self.causes = causes


def _halves(item: Item, code: int) -> list[Item]:
    """What to try in place of a refused item; nothing if the fault cannot be narrowed down."""
    pieces, middle = item.pieces, len(item.pieces) // 2
    return [item_of(pieces[:middle]), item_of(pieces[middle:])] if middle and code != packets.NO_SUCH_OBJECT else []


def _step(span: Span, spec: TagSpec) -> int:
    """A long tag may be cut only at multiples of this."""
    return forms.stride(spec) if spec.count or spec.type is DataType.BOOL else span.size
