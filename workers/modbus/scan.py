"""Reads the planned blocks, and learns its way around the addresses that a device refuses or ignores.

A refused block is halved until the tags at fault stand alone, and the rest is joined again where the device allows.
Refused tags are tried ever more rarely. When one is answered, the device has changed, so its block starts afresh.
A read that falls silent later is set aside at once and halved a pass at a time, so that it holds up no other tag.
"""

from array import array
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from time import monotonic

import numpy as np
from pymodbus.constants import ExcCodes

from pipeline.model import status
from pipeline.model.driver import Closed, NoReply, Reading, Rows, Scan
from pipeline.model.tag import Tag
from pipeline.model.types import DataType
from workers.engine.image import Image
from workers.modbus import planner, requests
from workers.modbus.address import BIT_TABLES, Table
from workers.modbus.planner import Block, Span
from workers.modbus.reader import Reader
from workers.modbus.requests import SILENCE, Reply, Request
from workers.modbus.run import Run, Script
from workers.modbus.settings import ModbusSettings

# Devices say "no such address" with 2, and some with 4. They say "too many registers" with 3.
_WORTH_SPLITTING = frozenset({ExcCodes.ILLEGAL_ADDRESS, ExcCodes.ILLEGAL_VALUE, ExcCodes.DEVICE_FAILURE, SILENCE})
_MEANINGS: dict[int, str] = {
    ExcCodes.ILLEGAL_FUNCTION: "it has no such table",
    ExcCodes.ILLEGAL_ADDRESS: "it has no such address",
    ExcCodes.ILLEGAL_VALUE: "it does not take a read of this size",
    ExcCodes.DEVICE_FAILURE: "it failed, or has no such address",
    ExcCodes.ACKNOWLEDGE: "it needs more time",
    ExcCodes.DEVICE_BUSY: "it is busy",
}
_FIRST_RETRY, _LAST_RETRY = 1.0, 30.0
_SILENT_RETRIES = 10  # times as long, since each costs a timeout


class Part:
    """One read: a whole block, or some of its tags."""

    __slots__ = ("_spans", "bits", "delay", "refusal", "request", "retry_at", "rows", "suspect", "target")

    def __init__(self, settings: ModbusSettings, block: Block, spans: list[Span]) -> None:
        start, end = spans[0].start, max(span.end for span in spans)
        self._spans = array("I", chain.from_iterable(spans))  # a tenth of the memory, and needed only after a refusal
        first = 0 if settings.coils_from_zero and block.table is Table.CO else start
        self.request = requests.read(settings.unit_id, block.table, first, end - first)
        self.rows = None if block.goes_on else _rows_of(spans)
        self.target = slice(block.offset_of(start), block.offset_of(end))
        self.bits = block.table in BIT_TABLES
        self.refusal: int | None = None  # the exception code of the last reply
        self.delay = self.retry_at = 0.0
        self.suspect = False  # it was set aside, and some of its tags may well be answered

    @property
    def spans(self) -> list[Span]:
        return list(map(Span, self._spans[::3], self._spans[1::3], self._spans[2::3]))

    @property
    def tag_count(self) -> int:
        return len(self._spans) // 3

    @property
    def plain(self) -> bool:
        """Whether its data only has to be copied into the image."""
        return self.refusal is None and not self.bits

    @property
    def missing(self) -> bool:
        return self.refusal in _WORTH_SPLITTING

    @property
    def cause(self) -> str:
        unit, span = self.request.unit, self.request.span
        if self.refusal == SILENCE:
            return f"unit {unit} gives no reply to the read of {span}; it answers other reads"
        meaning = f" ({_MEANINGS[self.refusal]})" if self.refusal in _MEANINGS else ""
        return f"unit {unit} refuses {span} with exception {self.refusal}{meaning}"

    def covers(self, other: "Part") -> bool:
        mine, theirs = self.request, other.request
        return mine.start <= theirs.start and theirs.start + theirs.count <= mine.start + mine.count

    def put_off(self) -> None:
        self.delay = min(2 * self.delay or _FIRST_RETRY, _LAST_RETRY)
        self.retry_at = monotonic() + self.delay * (_SILENT_RETRIES if self.refusal == SILENCE else 1)


class Reads:
    """How one block is read at present."""

    __slots__ = ("block", "missing", "parts", "whole")

    def __init__(self, settings: ModbusSettings, block: Block) -> None:
        self.block = replace(block, spans=[])
        self.whole = Part(settings, block, block.spans)
        self.parts = [self.whole]
        self.missing: list[Part] = []


class _Order:
    """The reads of a pass. Each list but `incomplete` has an entry for each part."""

    def __init__(self, blocks: list[Reads]) -> None:
        self.incomplete = [reads for reads in blocks if reads.missing]
        self.owners = [reads for reads in blocks for _ in reads.parts]
        self.parts = parts = [part for reads in blocks for part in reads.parts]
        self.rows = [part.rows for part in parts]
        self.script = Script([part.request for part in parts])
        # From here to the end, the replies lie side by side in the image just as they come.
        at = len(parts)
        while at and parts[at - 1].plain and (at == len(parts) or parts[at - 1].target.stop == parts[at].target.start):
            at -= 1
        self.plain_from = at


class ModbusScan(Scan):
    readable_early = readable_waiting = True

    def __init__(self, tags: Sequence[Tag], reader: Reader) -> None:
        self._tags, self._reader, self._settings = tags, reader, reader.settings
        layout = planner.plan(tags, self._settings)
        self._image = Image(layout.size, layout.fields)
        self._data = memoryview(self._image.data)
        self._blocks = [Reads(self._settings, block) for block in layout.blocks]
        pieced = {block.spans[0].row for block in layout.blocks if block.goes_on}
        self._pieced = sorted(row for row in pieced if tags[row].spec.type is DataType.STRING)
        self._order: _Order | None = None  # forgotten when a part or its refusal changes
        # The run under way, with the place in the order and in the run of the first reply that is not in the image.
        self._running: tuple[_Order, int, Run, int] | None = None
        self._statuses_stale = False
        self._serving = False  # a pass has ended, so clients may hold Good values
        reader.plans[self] = None

    async def requests(self) -> AsyncIterator[Rows | None]:
        self.earlier, self._running = (), None
        for reads in self._in_order().incomplete:
            if part := self._due(reads):
                await self._retry(reads, part)
                yield None
        reader, order = self._reader, self._in_order()
        parts = order.parts
        ask = reader.window.ahead(self, (part.request for part in parts if part.refusal is None))
        at, last, alone = 0, len(parts) - 1, ask is reader.window.alone
        while at <= last:
            part, run = parts[at], Run(order.script, at, self) if alone and at < last and self.run_until else None
            self._running = (order, at, run, 0) if run else None
            try:
                reply = await (reader.ask(part.request, run=run) if run else ask(part.request))
            except (NoReply, Closed) as error:
                reply = await reader.recover(error, run.request if run else part.request)
            if run:
                self.catch_up()
                at, self._running = at + len(run.replies), None
            reads, part = order.owners[at], parts[at]
            if reply == ExcCodes.DEVICE_BUSY and part.refusal is None:
                reply = await reader.outwait(part.request)
            self._take(part, reply)
            if reply == SILENCE and self._serving:
                self._set_aside(reads, part, [part])
                self._report([part])
            elif part.missing:
                yield None
                async for _ in self._split(reads, part):
                    yield None
            yield part.rows
            at += 1
        self._serving = True

    def catch_up(self) -> None:
        if self._running is None:
            return
        order, first, run, taken = self._running
        if not (replies := run.replies[taken:]):
            return
        end = first + len(replies)
        self._running = order, end, run, len(run.replies)
        plain = min(max(first, order.plain_from), end)
        for at in range(first, plain):
            self._take(order.parts[at], replies[at - first])
        if plain < end:
            start, data = order.parts[plain].target.start, b"".join(replies[plain - first :])
            self._data[start : start + len(data)] = data
        self.earlier = [*self.earlier, *zip(order.rows[first:end], run.times[taken:], strict=True)]

    def pieced_rows(self) -> Sequence[int]:
        return self._pieced

    def scouts(self) -> Iterator[Request]:
        for reads in self._blocks:
            for part in reads.parts:
                spans = part.spans
                for span in dict.fromkeys((spans[0], spans[-1], spans[len(spans) // 2])):
                    yield Part(self._settings, reads.block, [span]).request

    def reading(self) -> Reading:
        if self._statuses_stale:
            self._mark_statuses()
        return self._image.reading()

    def describe(self) -> list[str]:
        return [
            f"function {part.request.function}: {part.request.span}, {part.tag_count} tag{'s' * (part.tag_count > 1)}"
            for reads in self._blocks
            for part in reads.parts
        ]

    def _in_order(self) -> _Order:
        """A pass keeps the one that it began with."""
        self._order = self._order or _Order(self._blocks)
        return self._order

    def _take(self, part: Part, reply: Reply) -> None:
        refusal = reply if isinstance(reply, int) else None
        if refusal != part.refusal:
            part.refusal, self._statuses_stale, self._order = refusal, True, None
        if isinstance(reply, int):
            return
        if part.bits:
            bits = np.unpackbits(np.frombuffer(reply, np.uint8), count=part.request.count, bitorder="little")
            reply = bits[part.target.start - part.target.stop :].tobytes()
        self._data[part.target] = reply

    def _due(self, reads: Reads) -> Part | None:
        part = min(reads.missing, key=lambda part: part.retry_at)
        # With nothing else to ask, only a refusal shows that the device is still there.
        sole_sign_of_life = reads is self._blocks[0] and not any(other.parts for other in self._blocks)
        return part if (sole_sign_of_life and part.refusal != SILENCE) or part.retry_at <= monotonic() else None

    async def _retry(self, reads: Reads, part: Part) -> None:
        ask = self._reader.try_once if part.refusal == SILENCE else self._reader.read
        reply = await ask(part.request)
        if part.suspect and reply != SILENCE:  # the pass reads it next, and deals with any refusal
            part.suspect = False
            reads.missing.remove(part)
            reads.parts, self._order = [*reads.parts, part], None
        elif part.suspect and (halves := _halves(part.spans)):
            self._set_aside(reads, part, [Part(self._settings, reads.block, spans) for spans in halves])
        elif isinstance(reply, int):
            part.put_off()
        else:
            reads.parts, reads.missing, self._order = [reads.whole], [], None
            self._statuses_stale = True

    def _set_aside(self, reads: Reads, silent: Part, suspects: list[Part]) -> None:
        for part in suspects:
            part.refusal, part.suspect = SILENCE, True
        reads.parts = [part for part in reads.parts if part is not silent]
        reads.missing = [part for part in reads.missing if part is not silent] + suspects
        self._order = None

    async def _split(self, reads: Reads, refused: Part) -> AsyncIterator[None]:
        """Changes `reads` only at the end, since a pass may be given up at any request."""
        answered: list[Part] = []
        missing: list[Part] = []
        pending = [refused]
        while pending:
            part = pending.pop()
            if part is not refused:
                self._take(part, await self._reader.try_once(part.request))
                yield
            if not part.missing:
                answered.append(part)
            elif halves := _halves(part.spans):
                pending += [Part(self._settings, reads.block, spans) for spans in reversed(halves)]
            else:
                part.suspect = False
                part.put_off()
                missing.append(part)
        joined = answered[:1]
        for part in answered[1:]:
            both = Part(self._settings, reads.block, sorted(joined[-1].spans + part.spans))
            if not any(both.covers(hole) for hole in missing):
                self._take(both, await self._reader.try_once(both.request))
                yield
                if both.refusal is None:
                    joined[-1] = both
                    continue
            joined.append(part)
        reads.parts = [part for part in reads.parts if part is not refused] + joined
        reads.missing += missing
        self._order = None
        if missing:
            self._report(missing)
        self._statuses_stale = True

    def _report(self, missing: list[Part]) -> None:
        first = missing[0]
        names = [self._tags[span.row].name for part in missing for span in part.spans]
        if self._reader.refused.issuperset(names):
            return
        tags = ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)
        cause = f"{self._reader.silence}; it answers other reads" if first.refusal == SILENCE else first.cause
        self._reader.link.keeper.log.warning("cannot read %s: %s", tags, cause)

    def _mark_statuses(self) -> None:
        codes = self._image.status
        self._reader.refused.difference_update(self._tags[row].name for row in codes.nonzero()[0].tolist())
        codes[:] = status.GOOD
        causes: dict[int, str] = {}
        for reads in self._blocks:
            for part in reads.parts + reads.missing:
                if part.refusal is not None:
                    rows = [span.row for span in part.spans]
                    codes[rows] = requests.status_of(part.refusal)
                    causes |= dict.fromkeys(rows, part.cause)
        self.causes = causes
        self._reader.refused.update(self._tags[row].name for row in codes.nonzero()[0].tolist())
        self._statuses_stale = False


def _rows_of(spans: list[Span]) -> Rows:
    rows = sorted(span.row for span in spans)
    return slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] == len(rows) - 1 else np.array(rows, np.intp)


def _halves(spans: list[Span]) -> tuple[list[Span], list[Span]] | None:
    """Tags on the very same addresses stay together, and overlapping ones if they can, or one could mix two replies."""
    ranges = sorted({span[:2] for span in spans})
    if len(ranges) == 1:
        return None
    reach = list(accumulate((end for _, end in ranges), max))
    cut = min(range(1, len(ranges)), key=lambda at: (reach[at - 1] > ranges[at][0], abs(at - len(ranges) // 2)))
    middle = ranges[cut]
    return [span for span in spans if span[:2] < middle], [span for span in spans if span[:2] >= middle]
