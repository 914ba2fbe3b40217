"""Stores chunks. A point that is written again replaces itself, so any body may be repeated."""

import json
import re
from contextlib import suppress

import numpy as np

from pipeline.formats.pieces import cut
from pipeline.model.output import Chunk, Cursor, OutputError
from pipeline.model.records import AlarmChanged
from pipeline.outputs.database.samples import samples_of
from pipeline.outputs.influx.lines import ValueLines, event_line, name_of_line
from pipeline.outputs.influx.server import Answer, Server
from pipeline.outputs.influx.settings import InfluxSettings

_V1, _V2 = "/write", "/api/v2/write"
_FEW = 4  # refused points that are worth finding by halving the body
# Any other 400 may be about the request, as from a proxy or for a missing `org`, and is no reason to give up data.
_ABOUT_THE_POINTS = re.compile(
    r"partial write|unable to parse|parsing failed|failed to parse line|line protocol|field type conflict"
    r"|schema conflict|(beyond|outside)( of)?( the)? retention",
    re.IGNORECASE,
)


class Writer:
    def __init__(self, server: Server, settings: InfluxSettings, gateway: str, cursor: Cursor) -> None:
        self._server, self._settings, self._gateway, self._cursor = server, settings, gateway, cursor
        database, _, policy = (settings.bucket or "").partition("/")
        self._queries: dict[str, dict[str, str | None]] = {
            _V1: {"db": settings.database or database, "rp": settings.retention_policy or policy},
            _V2: {"bucket": settings.bucket, "org": settings.org},
        }
        self._path = _V2 if settings.bucket else _V1
        self._max_size = settings.max_size
        self._lines: ValueLines | None = None

    async def probe(self) -> None:
        """An empty write tries the address, the login and the database. Some servers call it a bad request."""
        answer = await self._post(b"")
        if self._path == _V2 and answer.status == 404 and "page not found" in answer.body:  # InfluxDB before 1.8
            self._path = _V1
            answer = await self._post(b"")
        if not _is_receipt(answer) and answer.status != 400:
            raise _refused_for_now(answer)

    async def newest_time(self, before: int) -> int | None:
        """None also if the server has no InfluxQL, the login may only write, or the search takes too long."""
        select = f'SELECT last(status) FROM "{self._settings.measurement}" WHERE gateway = $gateway AND time < {before}'
        query = self._queries[_V1] | {"q": select, "params": json.dumps({"gateway": self._gateway}), "epoch": "ns"}
        if policy := query["rp"]:
            query["q"] = select.replace("FROM ", f"FROM {json.dumps(policy, ensure_ascii=False)}.", 1)
        try:
            answer = await self._server.ask("/query", query)
        except OutputError:
            await self.probe()
            return None
        with suppress(ValueError, LookupError, TypeError):
            return int(json.loads(answer.body)["results"][0]["series"][0]["values"][0][0])
        return None

    async def store(self, chunk: Chunk) -> None:
        for lines in await self._server.off_the_loop(lambda: self._encode(chunk)):
            await self._write_in_parts(lines, 0, len(lines), self._max_size)

    def _encode(self, chunk: Chunk) -> list[bytes]:
        """In bodies, since the kernel would have to clear the pages for one large text each time."""
        measurement, parts = self._settings.measurement, []
        if samples := samples_of(chunk):
            if self._lines is None or self._lines.names is not chunk.names:
                self._lines = ValueLines(measurement, self._gateway, chunk.names)
            parts = self._lines.encode(samples)
        events = (record.event for record in chunk.records if isinstance(record, AlarmChanged))
        parts += [event_line(measurement, self._gateway, event) for event in events]
        return [b"".join(parts[run]) for run in cut(np.fromiter(map(len, parts), np.intp), self._max_size)]

    async def _write_in_parts(self, lines: bytes, start: int, end: int, size: int) -> None:
        while start < end:
            limit = min(start + min(size, self._max_size), end)
            cut = lines.rfind(b"\n", start, limit) + 1 or lines.index(b"\n", start) + 1
            await self._write(lines, start, cut)
            start = cut

    async def _write(self, lines: bytes, start: int, end: int) -> None:
        answer = await self._post(memoryview(lines)[start:end])
        if _is_receipt(answer):
            return
        if answer.status not in (413, 422) and not (answer.status == 400 and _ABOUT_THE_POINTS.search(answer.body)):
            raise _refused_for_now(answer)
        why, count = answer.message or "the request is too large", lines.count(b"\n", start, end)
        found = re.search(r"partial write.* dropped=(\d+)", why, re.DOTALL)  # then the others were stored
        dropped = min(int(found[1]), count) if found else 0
        first = name_of_line(lines[start : lines.index(b"\n", start)])
        if count == 1:
            self._cursor.set_aside(first, why[:500])
        elif dropped > _FEW:
            self._cursor.set_aside(f"{dropped} of {count} points, from {first} on", why[:500], dropped)
        else:
            half = (end - start) // 2
            if answer.status == 413:  # one huge line must not make all later requests tiny
                self._max_size = min(self._max_size, max(half, 2**14))
            await self._write_in_parts(lines, start, end, half)

    async def _post(self, body: bytes | memoryview) -> Answer:
        return await self._server.ask(self._path, self._queries[self._path], body)


def _is_receipt(answer: Answer) -> bool:
    """A proxy's login page also comes with 200."""
    return 200 <= answer.status < 300 and not answer.body.strip()


def _refused_for_now(answer: Answer) -> OutputError:
    return OutputError(f"the server answered {answer.status}: {answer.message[:300] or 'with no reason'}")
