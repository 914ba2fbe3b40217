"""Stores chunks. Everything has a key that a replay repeats, so storing it again changes nothing."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Protocol, Self, TypeVar

import numpy as np
import psycopg
from psycopg import errors
from psycopg.sql import SQL, Identifier

from pipeline.formats.plain import iso_time
from pipeline.model.output import Chunk, Cursor, Note
from pipeline.model.records import AlarmChanged, AlarmEvent, Values
from pipeline.model.types import Objects
from pipeline.outputs.database.samples import Samples, samples_of, storable
from pipeline.outputs.postgres.connection import Connection, cause
from pipeline.outputs.postgres.copy_data import copy_data
from pipeline.outputs.postgres.tables import RowTables
from pipeline.outputs.postgres.triggers import Row

_NAMES_AT_ONCE = 5000
_ROWS_AT_ONCE = 500
_COPY = SQL("COPY {} (tag_id, time, status, value, text) FROM STDIN (FORMAT binary)")
# In one order, so that gateways cannot deadlock. A conflict would use up an id, so those that exist are left out.
_ADD_TAGS = """
    INSERT INTO ringway_tags (gateway, tag) SELECT $1, name FROM json_array_elements_text($2::json) AS name
    WHERE NOT EXISTS (SELECT FROM ringway_tags WHERE tag = name AND gateway = $1) ORDER BY name ON CONFLICT DO NOTHING
"""
_TAG_IDS = """
    SELECT json_agg((SELECT id FROM ringway_tags WHERE tag = name AND gateway = $1) ORDER BY place)
    FROM json_array_elements_text($2::json) WITH ORDINALITY AS names (name, place)
"""
_NEWEST_TIME = """
    SELECT (extract(epoch FROM max(
        (SELECT max(time) FROM ringway_samples WHERE tag_id = id AND time < $3::timestamptz)
    )) * 1000000)::bigint
    FROM ringway_tags WHERE gateway = $1 AND tag IN (SELECT json_array_elements_text($2::json))
"""
_ADD_EVENTS = """
    INSERT INTO ringway_alarms (gateway, alarm, time, change, active, acknowledged, severity, message, event_id, event)
    SELECT $1, alarm, time, change, active, acknowledged, severity, message, coalesce(event_id, ''), event
    FROM jsonb_array_elements($2::jsonb) AS event, jsonb_to_record(event) AS fields (
        alarm text, time timestamptz, change text, active boolean, acknowledged boolean, severity integer,
        message text, event_id text
    )
    ON CONFLICT DO NOTHING
"""
# The key is kept apart from the row, so that a row which another program has taken away does not come back.
_ADD_ROW = SQL("""
    WITH fresh AS (INSERT INTO ringway_rows VALUES ($1, $2, $3) ON CONFLICT DO NOTHING RETURNING 1)
    INSERT INTO {} ({}) SELECT {} FROM fresh
""")
_EVENT_TIMES = ("time", "raised_time", "shelved_until")


class _Items(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, rows: slice, /) -> Self: ...


Items = TypeVar("Items", bound=_Items)


class Writer:
    def __init__(self, connection: Connection, gateway: str, cursor: Cursor) -> None:
        self._connection, self._gateway, self._cursor = connection, gateway, cursor
        self._tables = RowTables(connection)
        self._names: Objects = np.zeros(0, object)
        self._ids = np.zeros(0, np.int32)  # by slot; 0 until it is looked up

    async def fit_tables(self, rows: Sequence[Row]) -> None:
        for row in rows:
            await self._tables.fit(row.table, row.types)

    async def probe(self) -> None:
        await self._connection.execute("SELECT 1")

    async def newest_time(self, names: Objects, before: int) -> int | None:
        times = []
        for start in range(0, len(names), _NAMES_AT_ONCE):
            some = _json(names[start : start + _NAMES_AT_ONCE])
            [(time,)] = await self._connection.execute(_NEWEST_TIME, self._gateway, some, iso_time(before))
            times += [] if time is None else [time * 1000]
        return max(times, default=None)

    async def store(self, chunk: Chunk) -> None:
        # Strings and arrays are made into text one by one, which must not hold up the other outputs.
        is_slow = any(isinstance(record, Values) and record.batch.boxed for record in chunk.records)
        if samples := await asyncio.to_thread(samples_of, chunk) if is_slow else samples_of(chunk):
            await self._find_ids(chunk.names, samples)
            await self._store_the_rest(samples, self._add_samples, lambda one: chunk.names[one.slots[0]])
        if events := [record.event for record in chunk.records if isinstance(record, AlarmChanged)]:
            await self._store_the_rest(events, self._add_events, lambda one: f"an event of {one[0]['alarm']}")
        rows = sorted((Row(*each.data) for each in chunk.records if isinstance(each, Note)), key=lambda row: row.table)
        for (table, types), group in groupby(rows, lambda row: (row.table, row.types)):
            add, alike = partial(self._add_rows, "gateway" in await self._tables.fit(table, types)), list(group)
            for start in range(0, len(alike), _ROWS_AT_ONCE):
                await self._store_the_rest(alike[start : start + _ROWS_AT_ONCE], add, _name_row)

    async def _store_the_rest(
        self, items: Items, add: Callable[[Items], Awaitable[None]], name: Callable[[Items], str]
    ) -> None:
        """Finds by halving what the server will never take, and sets that aside."""
        try:
            await add(items)
        except psycopg.Error as error:
            if not _is_about_the_data(error):
                raise
            if len(items) == 1:
                self._cursor.set_aside(name(items), cause(error))
                return
            for half in (items[: len(items) // 2], items[len(items) // 2 :]):
                await self._store_the_rest(half, add, name)

    async def _find_ids(self, names: Objects, samples: Samples) -> None:
        if names is not self._names:
            shared, ids = min(len(names), len(self._names)), np.zeros(len(names), np.int32)
            ids[:shared] = np.where(names[:shared] == self._names[:shared], self._ids[:shared], 0)
            self._names, self._ids = names, ids
        if (known := self._ids.take(samples.slots)).all():
            return
        unknown = np.unique(samples.slots[known == 0])
        for start in range(0, len(unknown), _NAMES_AT_ONCE):
            slots = unknown[start : start + _NAMES_AT_ONCE]
            await self._connection.execute(_ADD_TAGS, self._gateway, some := _json(names[slots]))
            [(self._ids[slots],)] = await self._connection.execute(_TAG_IDS, self._gateway, some)

    async def _add_samples(self, samples: Samples) -> None:
        """A plain COPY is much the quickest, and only a replay makes it fail."""
        connection, ids = self._connection, self._ids
        try:
            await connection.copy(_COPY.format(Identifier("ringway_samples")), copy_data(samples, ids))
        except errors.UniqueViolation:
            async with connection.transaction():
                await connection.execute("CREATE TEMPORARY TABLE ringway_replay (LIKE ringway_samples) ON COMMIT DROP")
                await connection.copy(_COPY.format(Identifier("ringway_replay")), copy_data(samples, ids))
                await connection.execute("INSERT INTO ringway_samples TABLE ringway_replay ON CONFLICT DO NOTHING")

    async def _add_events(self, events: list[AlarmEvent]) -> None:
        dated = [each | {key: iso_time(each[key]) for key in _EVENT_TIMES if each.get(key)} for each in events]
        await self._connection.execute(_ADD_EVENTS, self._gateway, json.dumps(_storable_json(dated)))

    async def _add_rows(self, has_gateway: bool, rows: list[Row]) -> None:
        """Values go as text, which the server reads as the column's type or refuses. It never rounds 1.5 to fit."""
        table, columns = rows[0].table, list(rows[0].types)
        names = ["time", *columns, *["gateway"] * has_gateway]
        places = (SQL(f"${number}") for number in range(4, 4 + len(names)))
        statement = _ADD_ROW.format(Identifier(table), SQL(", ").join(map(Identifier, names)), SQL(", ").join(places))
        gateway = self._gateway
        parameters = [
            [time := iso_time(row.time), gateway, table, time, *map(row.texts.get, columns), *[gateway] * has_gateway]
            for row in rows
        ]
        async with self._connection.transaction():
            await self._connection.execute_many(statement, parameters)


def _is_about_the_data(error: psycopg.Error) -> bool:
    if isinstance(error, errors.CheckViolation):
        return bool(error.diag.constraint_name)  # without one, a partition is missing, and can still be made
    refusals = psycopg.DataError, psycopg.IntegrityError, errors.RaiseException, errors.ProgramLimitExceeded
    return isinstance(error, refusals)


def _name_row(one: list[Row]) -> str:
    return f"the row of {one[0].table} at {iso_time(one[0].time)}, {json.dumps(one[0].texts, ensure_ascii=False)}"


def _json(names: Objects) -> str:
    return json.dumps([storable(name) for name in names.tolist()])


def _storable_json(value: object) -> object:
    if isinstance(value, dict):
        return {key: _storable_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_storable_json(item) for item in value]
    return storable(value) if isinstance(value, str) else value
