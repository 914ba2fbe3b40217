"""Stores values, alarm events and rows in PostgreSQL, each exactly once."""

import socket
import zlib
from collections.abc import Iterable
from typing import TYPE_CHECKING

from pipeline.model.output import Chunk, Cursor, Note, Output, OutputContext
from pipeline.model.records import Record, TagsChanged
from pipeline.model.selection import named
from pipeline.outputs.database.delivery import deliver
from pipeline.outputs.postgres.settings import PostgresSettings
from pipeline.outputs.postgres.triggers import Triggers

if TYPE_CHECKING:
    from pipeline.outputs.postgres.writer import Writer


class PostgresOutput(Output[PostgresSettings]):
    settings_model = PostgresSettings
    _writer: "Writer"

    def __init__(self, settings: PostgresSettings, context: OutputContext) -> None:
        super().__init__(settings, context)
        self._triggers = Triggers(settings.rows, context.present)
        self.notes_each_poll = bool(settings.rows)

    def notes(self, record: Record) -> Iterable[Note]:
        return [Note(list(row)) for row in self._triggers.rows(record)]

    async def run(self, cursor: Cursor) -> None:
        from pipeline.outputs.postgres.connection import connect
        from pipeline.outputs.postgres.tables import make_own_tables
        from pipeline.outputs.postgres.writer import Writer

        async with connect(self.settings, self._session_name()) as connection:
            await make_own_tables(connection)
            self._writer = Writer(connection, self.context.gateway, cursor)
            await self._writer.fit_tables(self._triggers.blank_rows())
            await deliver(cursor, self._store, self._writer.probe, self.settings.timeout)

    async def newest_time(self, before: int) -> int | None:
        names = self.context.present.names
        return await self._writer.newest_time(names[named(names)], before)

    async def _store(self, chunk: Chunk) -> None:
        if isinstance(chunk.records[0], TagsChanged):
            await self._writer.fit_tables(self._triggers.blank_rows())
        await self._writer.store(chunk)

    def _session_name(self) -> str:
        """The same after a restart, and unlike that of any other output. PostgreSQL keeps 63 ASCII characters."""
        gateway, name = self.context.gateway, self.context.name
        mark = zlib.crc32(ascii((socket.gethostname(), str(self.context.directory), gateway, name)).encode())
        return f"ringway {mark:08x} {gateway} {name}".encode("ascii", "replace").decode()[:63]
