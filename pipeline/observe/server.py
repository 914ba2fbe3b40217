"""Serves methods on a unix socket: one line of JSON in, one line out."""

import asyncio
import inspect
import json
import logging
import os
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError, validate_call
from pydantic_core import PydanticSerializationError, to_json

from pipeline.model.errors import UserError
from pipeline.runtime.sockets import short_path
from pipeline.runtime.tasks import Tasks

log = logging.getLogger(__name__)

MAX_REQUEST = 2**16
MAX_CONNECTIONS = 256

Methods = Mapping[str, Callable[..., Awaitable[Any]]]
Open = Callable[[int], AbstractContextManager[Methods]]  # gives a connection its methods, from the caller's user id

checked = validate_call(config={"strict": True})  # for methods, since their arguments come from outside


@asynccontextmanager
async def serve(path: Path, mode: int, open_session: Open) -> AsyncIterator[None]:
    tasks, connections, encode = Tasks(), 0, _Encoder()

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        nonlocal connections
        connections += 1
        try:
            if connections > MAX_CONNECTIONS:
                raise ValueError(f"more than {MAX_CONNECTIONS} connections")
            with open_session(_user_of(writer)) as methods, suppress(ConnectionError):
                while line := await reader.readline():
                    writer.write(encode(await _answer(methods, line)))
                    await writer.drain()
        except ValueError as error:  # also a line past the limit
            writer.write(encode({"error": f"refused: {error}"}))
        finally:
            connections -= 1
            writer.close()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        tasks.spawn(converse(reader, writer))

    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    os.fchmod(listener.fileno(), mode)  # before it has a name, so that it is never open to more
    listener.bind(short_path(path))
    path.chmod(mode)
    server = await asyncio.start_unix_server(accept, sock=listener, limit=MAX_REQUEST, backlog=MAX_CONNECTIONS)
    try:
        yield
    finally:
        server.close()
        path.unlink(missing_ok=True)
        await tasks.cancel()


def _user_of(writer: asyncio.StreamWriter) -> int:
    credentials = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("iII", credentials)[1])


class _Encoder:
    """Subscribers of one sampler wake in a row with the same list of edits, which is encoded once."""

    def __init__(self) -> None:
        self._edits: list[Any] | None = None
        self._line = b""

    def __call__(self, reply: dict[str, Any]) -> bytes:
        result = reply.get("result")
        if result is not None and result is self._edits:
            return self._line
        line = _json_of(reply) + b"\n"
        if isinstance(result, list):
            self._edits, self._line = result, line
        return line


def _json_of(reply: dict[str, Any]) -> bytes:
    try:
        return to_json(reply, ensure_ascii=True)
    except PydanticSerializationError:  # half a surrogate pair, as in the name of a file that is not UTF-8
        return json.dumps(reply, separators=(",", ":")).encode()


async def _answer(methods: Methods, line: bytes) -> dict[str, Any]:
    try:
        request = json.loads(line)
        name, params = str(request["method"]), dict(request.get("params", {}))
    except (ValueError, KeyError, TypeError, RecursionError):
        return {"error": 'a request is one line of JSON: {"method": NAME, "params": {...}}'}
    if name not in methods:
        return {"error": f"no method {name!r}; there are {', '.join(methods)}"}
    try:
        return {"result": await methods[name](**params)}
    except UserError as error:
        return {"error": str(error)}
    except Exception as error:
        return {"error": _why_failed(name, methods[name], params, error)}


def _why_failed(name: str, method: Callable[..., object], params: dict[str, Any], error: Exception) -> str:
    try:
        if params:  # a missing one is named by `checked`
            inspect.signature(method).bind(**params)
    except TypeError as misfit:
        return f"{name}: {misfit}"
    if isinstance(error, ValidationError):
        return "; ".join(f"{fault['loc'][0]}: {fault['msg']}" for fault in error.errors())
    log.error("%s failed", name, exc_info=error)
    return f"{name} failed: {error!r}"
