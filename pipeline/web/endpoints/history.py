"""History: as stored, reduced for a trend, and as CSV. It is read on threads."""

import asyncio
import time
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import numpy as np
from aiohttp import web
from pydantic import Field

from pipeline.commands.base import Answer
from pipeline.commands.refusal import Refusal, malformed
from pipeline.commands.tags import build_in_turns
from pipeline.commands.values import built_sizes
from pipeline.formats.decimals import singles_as_meant
from pipeline.formats.envelope import envelope
from pipeline.formats.plain import iso_time, plain_value
from pipeline.formats.samples import Samples
from pipeline.model.access import Role
from pipeline.model.selection import is_wild, pick
from pipeline.model.types import DataType, is_boxed
from pipeline.publisher import history_csv
from pipeline.publisher.history_access import EARLIEST, LATEST, HistoryReader, HistoryStore, UnreadableHistory
from pipeline.publisher.hub import Hub
from pipeline.web import shapes
from pipeline.web.endpoints.tags import readable_slot
from pipeline.web.routes import Call, Moment, Parameters, Route, Text

T = TypeVar("T")

_HOUR = 3600 * 10**6
_AT_ONCE = 2  # threads that read
_PAGE_BYTES = 2**23
_CSV_PIECE = 2**16  # characters
_CSV_TAGS = 100


class _Span(Parameters):
    start: Moment | None = Field(None, description="The default is an hour before the end.")
    end: Moment | None = Field(None, description="The default is now.")

    def span(self) -> tuple[int, int]:
        end = time.time_ns() // 1000 if self.end is None else self.end
        start = end - _HOUR if self.start is None else self.start
        if start > end:
            raise Refusal("conflict", "`start` is after `end`")
        return min(max(start, EARLIEST), LATEST), min(max(end, EARLIEST), LATEST)


class _Values(_Span):
    limit: int = Field(1000, ge=1, le=10_000, description="The most on one page.")
    cursor: str | None = Field(None, pattern=r"^-?[0-9]{1,16}:[0-9]{1,9}$", description="From the page before.")


class _Trend(_Span):
    points: int = Field(1000, ge=1, le=4000, description="Into how many equal spans the time is cut.")


class _Export(_Span):
    tag: list[Text] = Field(
        min_length=1, max_length=_CSV_TAGS, description="Give the key once for each tag, or pattern with `*` or `?`."
    )


def history_routes(hub: Hub) -> list[Route]:
    history = _History(hub)
    return [
        Route("GET", "/api/history/{name}", "A tag's stored values", history.values, shapes.HistoryPage, _Values),
        Route("GET", "/api/trend/{name}", "A tag's history, reduced to draw", history.trend, shapes.Trend, _Trend),
        Route("GET", "/api/history.csv", "The stored values of some tags, as CSV", history.export, "text/csv", _Export),
    ]


class _History:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self._store = next(surface for surface in hub.surfaces if isinstance(surface, HistoryStore))
        self._threads = ThreadPoolExecutor(_AT_ONCE, "http-history")
        self._exporting = asyncio.Semaphore(_AT_ONCE)

    async def values(self, call: Call) -> Answer:
        query: _Values = call.query
        name = self._own_name(call, call.name)
        samples, cursor = await self._read(partial(_page, name, *query.span(), query.cursor, query.limit))
        batch = samples.batch()

        def entries(rows: slice) -> list[Answer]:
            part = batch.take(rows)
            columns = zip(part.values(), part.types.tolist(), part.status.tolist(), part.time.tolist(), strict=True)
            return [
                {"value": plain_value(it, kind), "status": code, "time": iso_time(at)} for it, kind, code, at in columns
            ]

        return {
            "tag": call.name,
            "values": await build_in_turns(call.connection.share, batch, entries),
            "cursor": cursor,
        }

    async def trend(self, call: Call) -> Answer:
        table, (start, end), points = self._hub.table, call.query.span(), call.query.points
        slot = readable_slot(self._hub, call.identity, call.name)
        kind, unit = int(table.types[slot]), table.specs[slot].unit
        if is_boxed(kind) or kind == DataType.DATETIME:
            raise Refusal("wrong_type", f"{call.name} is not a number, so it has no trend")
        columns = await self._read(partial(_trend, table.names[slot], start, end, points, kind == DataType.FLOAT32))
        return {"tag": call.name, "unit": unit, "start": start / 1000, "step": (end - start) / points / 1000} | columns

    async def export(self, call: Call) -> web.StreamResponse:
        names = {shown: self._own_name(call, shown) for shown in call.query.tag if not is_wild(shown)}
        if has_patterns := any(map(is_wild, call.query.tag)):
            names = await self._read(partial(self._matching, call, names))
        pieces = self._csv(names, has_patterns or len(names) > 1, *call.query.span())
        await self._store.flush(events=False)
        headers = {"Content-Type": "text/csv; charset=utf-8", "Content-Disposition": "attachment; filename=history.csv"}
        response, loop = web.StreamResponse(headers=headers), asyncio.get_running_loop()
        response.force_close()
        thread = ThreadPoolExecutor(1, "http-export")  # an open file stays with one thread
        try:
            while True:
                async with self._exporting:
                    piece = await loop.run_in_executor(thread, next, pieces, b"")
                await response.prepare(call.http)
                if not piece:
                    return response
                await response.write(piece)
        except UnreadableHistory as error:
            if response.prepared:
                call.connection.abort()  # so that a part cannot pass for the whole
            raise Refusal("unavailable", str(error)) from None
        finally:
            thread.submit(pieces.close)
            thread.shutdown(wait=False)

    def _matching(self, call: Call, exact: dict[str, str], reader: HistoryReader) -> dict[str, str]:
        """A pattern sees only the tags that have stored values, and that the user may read."""
        present, aliases = self._hub.table.slot_of, self._hub.plan.aliases
        known = {name: name for name in reader.names() if name in present and call.identity.may(Role.READ, name)}
        known |= {alias: name for alias, name in aliases.items() if name in known} | exact
        try:
            names = pick(call.query.tag, known)
        except KeyError as error:
            raise Refusal("not_found", f"no tag with history matches {error.args[0][:200]!r}") from None
        if len(names) > _CSV_TAGS:
            raise malformed(f"tag: {len(names):,} tags match, and the limit is {_CSV_TAGS}; ask for fewer at a time")
        return names

    def _csv(self, names: dict[str, str], with_names: bool, start: int, end: int) -> Generator[bytes, None, None]:
        with self._store.reading() as reader:
            if with_names:
                lines = history_csv.several_tags(reader, names, start, end)
            else:
                lines = history_csv.one_tag(reader, next(iter(names.values())), start, end)
            piece = bytearray()
            for line in lines:
                piece += line.encode()
                if len(piece) > _CSV_PIECE:
                    yield bytes(piece)
                    piece.clear()
            yield bytes(piece)

    def _own_name(self, call: Call, name: str) -> str:
        return str(self._hub.table.names[readable_slot(self._hub, call.identity, name)])

    async def _read(self, work: Callable[[HistoryReader], T]) -> T:
        def read() -> T:
            with self._store.reading() as reader:
                return work(reader)

        await self._store.flush(events=False)
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, read)
        except UnreadableHistory as error:
            raise Refusal("unavailable", str(error)) from None


def _page(
    name: str, start: int, end: int, cursor: str | None, limit: int, reader: HistoryReader
) -> tuple[Samples, str | None]:
    """A cursor is the time of the next value, and how many values of that time have been given."""
    since, given = map(int, cursor.split(":")) if cursor else (start, 0)
    kept, count, size, to_skip = [], 0, 0, given
    for piece in reader.values(name, since, end) if cursor else reader.holding(name, start, end):
        kept.append(piece[to_skip:])
        to_skip, count = max(to_skip - len(piece), 0), count + len(kept[-1])
        size += int(built_sizes(kept[-1].batch()).sum())
        if size > _PAGE_BYTES:  # long texts or arrays
            limit = min(limit, max(count * _PAGE_BYTES // size, 1))
        if count > limit:
            break
    samples = Samples.join(kept)
    if len(samples) <= limit:
        return samples, None
    following = int(samples.time[limit])
    given = int(np.count_nonzero(samples.time[:limit] == following)) + given * (following == since)
    return samples[:limit], f"{following}:{given}"


def _trend(name: str, start: int, end: int, points: int, single: bool, reader: HistoryReader) -> Answer:
    found = envelope(reader.holding(name, start, end), start, end, points)
    columns = np.array([found.low, found.high, found.closing])
    beginnings = np.linspace(start, end, points, endpoint=False)
    columns[:, beginnings > max(found.latest if found.latest > start else EARLIEST, reader.whole_until)] = np.nan
    if single:
        with np.errstate(over="ignore"):  # it may have been of a wider type before
            narrow = columns.astype(np.float32)
        columns = np.where(narrow == columns, singles_as_meant(narrow.ravel()).reshape(columns.shape), columns)
    low, high, last = np.where(np.isnan(columns), np.array(None), columns).tolist()
    return {
        "min": low,
        "max": high,
        "last": last,
        "gaps": np.flatnonzero(found.broken & ~np.isnan(columns[0])).tolist(),
    }
