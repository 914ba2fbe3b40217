"""Calls in both directions between the supervisor and one child, over a socket pair that nobody else holds."""

import asyncio
import io
import itertools
import logging
import pickle
import socket
import struct
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from pipeline.model.errors import UserError
from pipeline.runtime.tasks import Tasks, paused_collector
from pipeline.runtime.turns import aside_if

log = logging.getLogger(__name__)

Handlers = Mapping[str, Callable[..., Awaitable[Any]]]
Reducers = Mapping[type, Callable[[Any], Any]]  # a pickler's `dispatch_table`
_SIZE = struct.Struct("<I")
_LARGE = 2**17  # bytes


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, reducers: Reducers | None) -> None:
        self._reader, self._writer, self._reducers = reader, writer, reducers
        self._ids = itertools.count()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._tasks = Tasks()

    @classmethod
    async def open(cls, sock: socket.socket, reducers: Reducers | None = None) -> "Channel":
        return cls(*await asyncio.open_unix_connection(sock=sock), reducers)

    async def call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        """Raises ConnectionError if the other side is gone, and UserError for its refusals and faults."""
        if self._writer.is_closing():
            raise ConnectionError("the process has ended")
        await self._writer.drain()  # calls to a frozen process must not pile up
        call = next(self._ids)
        future = self._calls[call] = asyncio.get_running_loop().create_future()
        try:
            self._send((call, method, (args, kwargs)))
            return await future
        finally:
            del self._calls[call]

    async def serve(self, handlers: Handlers) -> None:
        """Answer calls and receive answers until the other side is gone."""
        try:
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    self._receive(handlers, *await self._next_message())
        finally:
            self._writer.close()
            for future in self._calls.values():
                if not future.done():
                    future.set_exception(ConnectionError("the process has ended"))

    async def _next_message(self) -> Any:
        """Its bytes end with this call. A plan is megabytes, and the next message may be months away."""
        (size,) = _SIZE.unpack(await self._reader.readexactly(_SIZE.size))
        data = await self._reader.readexactly(size)
        return await aside_if(size > _LARGE, partial(_load, data))

    def _receive(self, handlers: Handlers, call: int, method: str | None, body: Any) -> None:
        if method is not None:
            self._tasks.spawn(self._answer(call, handlers, method, *body))
        elif (future := self._calls.get(call)) and not future.done():
            if isinstance(body, UserError):
                future.set_exception(body)
            else:
                future.set_result(body)

    async def _answer(self, call: int, handlers: Handlers, method: str, args: Any, kwargs: Any) -> None:
        try:
            result = await handlers[method](*args, **kwargs)
        except UserError as error:
            result = UserError(str(error))
        except Exception as error:
            log.exception("%s failed", method)
            result = UserError(f"{method} failed: {error!r}")
        self._send((call, None, result))

    def _send(self, message: tuple[int, str | None, Any]) -> None:
        pickler = pickle.Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        if self._reducers:
            pickler.dispatch_table = self._reducers
        with paused_collector():
            pickler.dump(message)
        data = file.getvalue()
        if not self._writer.is_closing():
            self._writer.write(_SIZE.pack(len(data)) + data)


def _load(data: bytes) -> Any:
    with paused_collector():
        return pickle.loads(data)
