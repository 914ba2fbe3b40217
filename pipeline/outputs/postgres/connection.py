"""A connection on which nothing waits longer than the timeout, and which leaves no lock behind."""

import asyncio
import logging
import math
import os
import re
import socket
from collections.abc import AsyncIterator, Coroutine, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import psycopg
from psycopg.abc import QueryNoTemplate
from psycopg.conninfo import conninfo_to_dict

from pipeline.model.output import OutputError
from pipeline.model.settings import duration_text
from pipeline.outputs.postgres.settings import PostgresSettings

T = TypeVar("T")
logging.getLogger("psycopg").setLevel(logging.ERROR)  # it warns of errors that it raises too, and that we report

_PREAMBLE = re.compile(r'^connection failed: connection to server at "([^"]+)".*?, port (\d+) failed: (?:FATAL: )?')
# After a silent link the server still holds our last transaction, and a replay would wait behind it for hours.
_END_EARLIER_SESSIONS = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE application_name = $1 AND usename = session_user AND datname = current_database()
        AND pid <> pg_backend_pid() AND state <> 'idle'
"""
# A commit is our receipt, so it must be on disk. The keep-alive ends a session whose gateway has vanished.
_SET_UP_SESSION = """
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off';
    SET tcp_keepalives_idle = 60; SET tcp_keepalives_interval = 10; SET tcp_keepalives_count = 6;
    SET default_transaction_isolation = 'read committed'; SET extra_float_digits = 3
"""


class Connection:
    def __init__(self, connection: psycopg.AsyncConnection[Any], timeout: float) -> None:
        self._connection, self._timeout = connection, timeout

    async def execute(self, query: QueryNoTemplate, *parameters: object) -> list[Any]:
        """Parameters are $1, $2 and so on. Returns the rows, if the statement gives any."""

        async def execute() -> list[Any]:
            cursor = await self._connection.execute(query, parameters or None)
            return await cursor.fetchall() if cursor.description else []

        return await self._in_time(execute())

    async def execute_many(self, query: QueryNoTemplate, parameters: Sequence[Sequence[object]]) -> None:
        await self._in_time(self._connection.cursor().executemany(query, parameters))

    async def copy(self, query: QueryNoTemplate, parts: Iterable[bytes | memoryview]) -> None:
        async def copy() -> None:
            async with self._connection.cursor().copy(query) as stream:
                for part in parts:
                    await stream.write(memoryview(part))

        await self._in_time(copy())

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[None]:
        """After any error but the server's own the connection is closed, which also rolls back."""
        await self.execute("BEGIN")
        try:
            yield
        except psycopg.Error:
            with suppress(psycopg.Error):
                await self.execute("ROLLBACK")
            raise
        await self.execute("COMMIT")

    async def _in_time(self, work: Coroutine[Any, Any, T]) -> T:
        """Cancelling psycopg would make it wait for the server once more, so the socket is shut under it."""
        task = asyncio.create_task(work)
        try:
            if not (await asyncio.wait([task], timeout=self._timeout))[0]:
                raise OutputError(f"the server did not answer within {duration_text(self._timeout)}")
        finally:
            if not task.done():
                with suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(self._connection.fileno())) as end:
                    end.shutdown(socket.SHUT_RDWR)
                await asyncio.gather(task, return_exceptions=True)
        return task.result()


@asynccontextmanager
async def connect(settings: PostgresSettings, session_name: str) -> AsyncIterator[Connection]:
    """Within it, psycopg's errors become OutputError."""
    try:
        keys: dict[str, Any] = conninfo_to_dict(settings.url.get_secret_value())
    except psycopg.Error:  # its text may quote the password
        raise OutputError("PostgreSQL's library cannot read `url`; check the parameters after its `?`") from None
    keys = {"connect_timeout": math.ceil(settings.timeout)} | keys
    keys |= {"application_name": session_name, "client_encoding": "UTF8"}
    if settings.password:
        keys["password"] = settings.password.get_secret_value()
    try:
        raw = await psycopg.AsyncConnection.connect(
            autocommit=True, prepare_threshold=None, cursor_factory=psycopg.AsyncRawCursor, **keys
        )
        try:
            if (encoding := raw.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
                raise OutputError(f"the database's encoding, {encoding}, cannot hold every text; make one in UTF8")
            connection = Connection(raw, settings.timeout)
            await connection.execute(_END_EARLIER_SESSIONS, session_name)
            await connection.execute(_SET_UP_SESSION)
            yield connection
        finally:
            await raw.close()
    except psycopg.Error as error:
        raise OutputError(cause(error)) from None


def cause(error: psycopg.Error) -> str:
    """libpq's preamble would fill the line of `top`, and push the cause off the screen."""
    text = error.diag.message_primary or " ".join(str(error).partition("\n")[0].split())
    return _PREAMBLE.sub(r"\1:\2: ", text)
