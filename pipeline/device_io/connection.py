"""Keeps one device's link open through its bad habits: asks again, reconnects quietly, and learns what to expect.

Only reads are repeated. A read fails for good after `attempts` failures, each of which takes at most one connect,
`connect_delay` and two timeouts. Finding out that the connection has closed is no failure, unless it is a new one.
"""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TYPE_CHECKING, TypeVar

from pipeline.model.driver import Closed, Keeper, Link, LinkError, NoReply
from pipeline.model.settings import DeviceSettings

if TYPE_CHECKING:
    from pipeline.model.trace import Trace

T = TypeVar("T")

_BEFORE_NEXT_CONNECT = 0.1  # a device with one socket needs a moment before it listens again
_FOR_A_HANG_UP = 0.05  # how long after its reply a device may be in closing
_BEFORE_IDLE_CLOSE = 0.8  # of the time for which a device keeps an unanswered connection


class Connection(Keeper):
    def __init__(self, device: str, settings: DeviceSettings, link: Link, on_change: Callable[[], None]) -> None:
        super().__init__(device)
        self.settings, self.link, self._on_change = settings, link, on_change
        self.number = 0  # counts the connects that were tried
        self.uses = 0  # requests that this connection has served; whoever makes them counts them
        self.retries = 0
        self.lost_replies = 0  # of writes, and of reads that were then answered unless a new connection ignored them
        self.opened_at = self._settled_at = 0.0
        self.settling = False
        self.why_closed: str | None = None  # it must be opened again
        self.why_lost: str | None = None  # the device must be given up
        self._opening = self._settled = self._missed_reply = False
        self._extra_delay = 0.0
        self._closes_after_reply = self._hinted = False
        self._deaf_for = 0.0  # seconds after a connect in which requests were seen to be ignored
        link.keeper, link.on_lost = self, self._note_loss

    @property
    def ignored(self) -> bool:
        """Whether the device took this connection and answered nothing on it, so that a longer `settle` may help."""
        return self._missed_reply and self._settled and not self.uses

    @property
    def setbacks(self) -> int:
        """Grows whenever a request is made in vain."""
        return self.retries + self.lost_replies

    def set_trace(self, trace: "Trace | None") -> None:
        if trace is not self.trace:
            self.trace = trace
            self.link.trace_switched()

    def note(self, words: str) -> None:
        if self.trace:
            self.trace.note(words)

    async def open(self, extra_delay: float = 0.0) -> None:
        """The first connection, or one after a loss."""
        self.why_lost = None
        await self._connect_patiently(extra_delay, again_after=(NoReply, Closed))

    async def reopen(self) -> None:
        """Replace the connection quietly. Raises LinkError if the device is lost."""
        await self._close()
        await self._connect_patiently(0.0, again_after=(LinkError,))

    def drop(self, reason: str) -> None:
        """A write went unanswered, and must not be delivered later."""
        self._missed_reply, self.why_closed = True, reason
        self.lost_replies += 1

    def closed(self, reason: str) -> None:
        self.note(f"closed: {reason}")
        self.why_closed = reason
        self._on_change()

    async def settle(self) -> None:
        seconds, self._settled = self.settings.connect_delay + self._extra_delay, True
        if seconds:
            self.settling = True
            try:
                await asyncio.sleep(seconds)
            finally:
                self.settling = False
        self._settled_at = monotonic()

    async def retry(self, error: LinkError, read: Callable[[], Awaitable[T]]) -> T:
        failures, reopened = 0, False
        deaf = not self.uses and monotonic() - self.opened_at < 2 * self.settings.timeout
        while True:
            unanswered = isinstance(error, NoReply)
            self._missed_reply |= unanswered
            failures += unanswered or reopened
            curable = unanswered or (isinstance(error, Closed) and not self._opening)
            if not curable or failures >= self.settings.attempts or self.why_lost is not None:
                raise error
            self.retries += 1
            self.log.debug("asking again: %s", error)
            self.note(f"asking again: {error}")
            delay = self._delay_after(error)  # now, since it goes by how long the connection lasted
            if reopened and not unanswered:
                await asyncio.sleep(_BEFORE_NEXT_CONNECT * failures)
            reopened = not self._opening and (not unanswered or self.why_closed is not None)
            try:
                if reopened:
                    await self._replace_once(delay)
                    deaf = True
                age = monotonic() - self.opened_at
                result = await read()
            except LinkError as later:
                error = later
                continue
            self.lost_replies += 0 if deaf else failures
            if deaf and not self._opening:
                self._note_first_answer(age if self._missed_reply else self._extra_delay if reopened else 0.0)
            return result

    async def before_write(self) -> None:
        if self.uses < 2 and self.why_closed is None and not self._closes_after_reply:
            await asyncio.sleep(_FOR_A_HANG_UP)
        if self.why_closed is not None or (self.uses < 2 and self._closes_after_reply):
            await self.reopen()
        if not self.uses and (wait := self.opened_at + self._deaf_for - monotonic()) > 0:
            await asyncio.sleep(wait)
        self.uses += 1

    def _note_first_answer(self, age: float) -> None:
        """A write has one try, so it waits for as long after a connect as reads were last ignored."""
        if age and self._deaf_for and not self._hinted:
            self._hinted = True
            self.log.info("it ignores requests just after a connect; `connect_delay: %.2gs` saves asking again", age)
        self._deaf_for = min(age, self.settings.write_timeout / 2)

    async def _connect_patiently(self, extra_delay: float, again_after: tuple[type[LinkError], ...]) -> None:
        for failures in range(1, self.settings.attempts + 1):
            try:
                await self._connect(extra_delay)
                return
            except again_after as error:
                if failures == self.settings.attempts or self.why_lost is not None:
                    raise LinkError(str(error)) from None
                extra_delay = self._delay_after(error)
            await self._close()
            await asyncio.sleep(_BEFORE_NEXT_CONNECT * failures)

    def _delay_after(self, error: LinkError) -> float:
        """How long the next connection waits before its first request, in case the device is deaf at first."""
        if self.ignored:
            return self.settings.timeout
        unanswered = isinstance(error, Closed) and self._settled and not self.uses and not self._extra_delay
        kept_for = monotonic() - self._settled_at
        # It closed the connection as idle before `timeout` could show that it was ignoring us.
        return (
            _BEFORE_IDLE_CLOSE * kept_for if unanswered and _FOR_A_HANG_UP < kept_for < self.settings.timeout else 0.0
        )

    async def _replace_once(self, delay: float) -> None:
        await self._close()
        try:
            await self._connect(delay)
        except LinkError as error:
            self.why_closed = str(error)
            raise Closed(str(error)) from None

    async def _close(self) -> None:
        if self.uses and not self._missed_reply:
            self._closes_after_reply = self.uses == 1
        self.note("closing, to connect again")
        await self.link.close()

    async def _connect(self, extra_delay: float) -> None:
        self.number += 1
        self.uses, self.why_closed, self._extra_delay = 0, None, extra_delay
        self._opening, self._settled, self._missed_reply = True, False, False
        self.note("connecting")
        try:
            await self.link.open()
            if not self._settled:
                await self.settle()
        except LinkError as error:
            self._missed_reply |= isinstance(error, NoReply)
            self.note(f"not connected: {error}")
            raise
        finally:
            self._opening = False
        self.opened_at = monotonic()
        self.note("connected")

    def _note_loss(self, reason: str) -> None:
        self.why_lost = reason
        self._on_change()
