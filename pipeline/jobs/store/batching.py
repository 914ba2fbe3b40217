"""Requests that are made in one turn of the event loop go to Redis as one.

Each is sent at most once, and in the next turn: none waits for more to come, or for the reply to an earlier batch.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from pipeline.runtime.tasks import Tasks

T = TypeVar("T")
R = TypeVar("R")

MOST = 32  # requests in a batch, during which Redis serves nobody else


class Batcher(Generic[T, R]):
    def __init__(self, send: Callable[[list[T]], Awaitable[list[R]]]) -> None:
        """`send` returns a reply for each request. What it raises is raised to all who asked."""
        self._send = send
        self._tasks = Tasks()
        self._open: tuple[dict[asyncio.Future[R], T], asyncio.Task[None]] | None = None

    async def ask(self, request: T) -> R:
        if self._open is None or len(self._open[0]) >= MOST:
            batch: dict[asyncio.Future[R], T] = {}
            self._open = batch, self._tasks.spawn(self._answer(batch))
        batch, sender = self._open
        reply: asyncio.Future[R] = asyncio.get_running_loop().create_future()
        batch[reply] = request
        try:
            return await reply
        except asyncio.CancelledError:
            del batch[reply]
            if not batch:
                self._close(batch)
                sender.cancel()
            raise

    def _close(self, batch: dict[asyncio.Future[R], T]) -> None:
        if self._open and self._open[0] is batch:
            self._open = None

    async def _answer(self, batch: dict[asyncio.Future[R], T]) -> None:
        self._close(batch)
        waiting = [reply for reply in batch if not reply.done()]
        try:
            answers = await self._send([batch[reply] for reply in waiting]) if waiting else []
            for reply, answer in zip(waiting, answers, strict=True):
                if not reply.done():
                    reply.set_result(answer)
        except Exception as error:
            for reply in waiting:
                if not reply.done():
                    reply.set_exception(error)
