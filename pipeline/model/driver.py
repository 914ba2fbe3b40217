"""The contract between the poll engine and a driver.

A driver knows addresses and the wire. It never scales or compares, and its `Keeper` decides whether to ask again or
reconnect. The engine makes one call at a time on a link, and bounds none of them, so each must end within the device's
`timeout` a request.
"""

import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeAlias, TypeVar

import numpy as np

from pipeline.model import status
from pipeline.model.plugins import load_plugin, plugin_names
from pipeline.model.settings import DeviceSettings
from pipeline.model.tag import Tag
from pipeline.model.types import Bits, Boxed, DataType, Slots, Statuses, Times, Types, Value

if TYPE_CHECKING:
    from pipeline.model.trace import Trace

S = TypeVar("S", bound=DeviceSettings)
T = TypeVar("T")

Rows: TypeAlias = Slots | slice  # of the tags of a scan

# The `spec.form` of a string tag that lists the active alarms of its device, one "name: text" a line.
ALARM_LIST = "alarms"


class LinkError(Exception):
    """The device is lost. The message is for the engineer: what happened and, if known, what to change."""


class NoReply(LinkError):
    """A request left, and its reply was lost or damaged. The device may well answer the next."""


class Closed(LinkError):
    """The connection is gone, before or during a request. The device may well take a new one."""


@dataclass(slots=True)
class Reading:
    """Unscaled values, one row for each tag of a scan. The engine copies what it keeps, so it may be reused."""

    types: Types
    bits: Bits
    status: Statuses
    boxed: dict[int, Boxed] = field(default_factory=dict)  # by row; the same object again means no change
    time: Times | None = None  # only where the device gives source times
    missed_since: int | None = None  # of a stream: from that time on, changes before each of these values were lost

    @classmethod
    def blank(cls, tags: Sequence[Tag]) -> Self:
        types = np.array([tag.spec.raw_code for tag in tags], np.uint8)
        return cls(types, np.zeros(len(tags), np.uint64), np.full(len(tags), status.GOOD, np.uint32))


@dataclass(slots=True)
class Write:
    """One value on its way to a device. The link keeps `status` true at every moment, also when it raises."""

    tag: Tag
    code: int  # the type code of `value`, which matters where the tag declares no type
    value: Value  # unscaled, and known to fit the type
    # Leave it for a write that never left. Set BAD_TIMEOUT (outcome unknown) just before sending, then the answer.
    status: int = status.BAD_REQUEST_TIMEOUT
    withdrawn: bool = False  # its client has gone
    partly_taken: bool = False

    def may_leave(self, deadline: float) -> bool:
        """To be asked right before each send, from any thread."""
        return not self.withdrawn and time.monotonic() < deadline

    def answered(self, code: int, last: bool = True) -> None:
        """Note the answer to one request of this write. A value that was taken only in part has an unknown outcome."""
        taken = status.is_good(code)
        self.status = code if (last if taken else not self.partly_taken) else status.BAD_TIMEOUT
        self.partly_taken |= taken


class Scan(ABC):
    """The planned requests for a list of tags. It outlives reconnects."""

    # Whether `reading` may be called in the middle of a pass, and is then right for the rows yielded so far.
    readable_early: ClassVar[bool] = False
    readable_waiting: ClassVar[bool] = False  # the same while a request is under way, and not only at a yield
    # By row, why the device refuses tags, in words for the engineer. When that changes, set a new mapping.
    causes: Mapping[int, str] = {}
    replied_at = 0  # the `time_ns` of the reply whose rows are being yielded, if it did not come just now
    # Until this `time.monotonic`, a scan may make further requests before it yields. It can be lowered at any moment.
    run_until = 0.0
    # The rows and the `time_ns` of each reply of such a run but the last. The engine takes them away.
    earlier: Sequence[tuple[Rows | None, int]] = ()

    @abstractmethod
    def requests(self) -> AsyncIterator[Rows | None]:
        """Read every tag once, yielding after each request so that writes and other scans can go between.

        Yield the rows that the reply completed, and they get its time. Other rows get the time when the pass ends.
        A tag that the device refuses gets a Bad status in the reading. Raises LinkError if the device is lost.
        """

    @abstractmethod
    def reading(self) -> Reading:
        """What the last complete pass of `requests` read."""

    @abstractmethod
    def describe(self) -> list[str]:
        """A line for each planned request. Works with no connection."""

    def catch_up(self) -> None:  # noqa: B027
        """Add to `earlier` what a run that is under way has read so far. The engine asks when a pass is held up."""

    def pieced_rows(self) -> Sequence[int]:
        """The strings that took several requests in the last pass. The engine makes sure that a new one is whole."""
        return ()

    async def read(self) -> Reading:
        """A whole pass, with nothing between its requests."""
        self.run_until = math.inf
        try:
            async for _ in self.requests():
                pass
        finally:
            self.run_until = 0.0
        return self.reading()


class DeviceLog(logging.LoggerAdapter[logging.Logger]):
    """Names the device in each line."""

    def __init__(self, device: str) -> None:
        super().__init__(logging.getLogger("workers.device"), {"fields": {"device": device}})
        self._prefix = f"{device}: " if device else ""

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        super().log(level, "%s%s", self._prefix, str(msg) % args if args else msg, **kwargs)

    def process(self, msg: object, kwargs: MutableMapping[str, Any]) -> tuple[object, MutableMapping[str, Any]]:
        return msg, {"extra": self.extra, **kwargs}


class Keeper:
    """Keeps a link going through a device's bad habits. This one, of a link outside the engine, gives up at once.

    `retry` and `before_write` may close the link and open it again, so hold no lock across them.
    """

    def __init__(self, device: str = "") -> None:
        self.device = device
        self.log = DeviceLog(device)
        self.trace: Trace | None = None  # while someone traces the device; look at it anew each time

    async def retry(self, error: LinkError, read: Callable[[], Awaitable[T]]) -> T:
        """After `read` raised NoReply or Closed: its result from a later attempt, or the last error. Not for writes."""
        raise error

    async def before_write(self) -> None:
        """Await this before each request that writes. It replaces a connection that is closed, or about to be."""

    async def settle(self) -> None:
        """Waits `connect_delay`. Await it in `open` between connecting and a handshake; else it follows `open`."""

    def closed(self, reason: str) -> None:
        """Say that the peer closed the connection. Unlike `Link.on_lost`, this leaves the tags Good if it reopens."""


class Link(ABC):
    """The conversation with one device. Making one does no I/O. It is opened again after every loss."""

    # The engine sets these, before it calls any method. Use them on the event loop.
    keeper = Keeper()
    on_lost: Callable[[str], None] = staticmethod(lambda reason: None)  # the device was lost between calls
    on_gap: Callable[[], None] = staticmethod(lambda: None)  # a stream missed values for good
    on_tags_changed: Callable[[], None] = staticmethod(lambda: None)  # `added_tags` would now give others

    @abstractmethod
    async def open(self) -> None:
        """Connect, or raise LinkError."""

    @abstractmethod
    async def close(self) -> None:
        """Free the connection, in whatever state it is. Never raises."""

    @abstractmethod
    def plan(self, tags: Sequence[Tag]) -> Scan:
        """Does no I/O. Also called for the few tags that are read back after a write."""

    @abstractmethod
    async def write(self, writes: Sequence[Write], deadline: float) -> None:
        """Send each write at most once, in order, and none after `deadline` (`time.monotonic`)."""

    def trace_switched(self) -> None:  # noqa: B027
        """`keeper.trace` has changed. Only for a link that has handed it on."""

    async def send_probe(self) -> bool:
        """Make a request that has no effect, and await any answer. False if there is none: then one tag is polled."""
        return False

    async def discover(self) -> list[Tag]:
        """The tags that the device can tell of."""
        raise LinkError("this kind of device cannot list its tags")

    async def added_tags(self, present: Sequence[Tag]) -> list[Tag]:
        """Those to serve beside the config's. Asked for if `settings.discovers`, and after `on_tags_changed`."""
        return await self.discover()


class StreamingLink(Link):
    """A link whose device reports changes by itself. `plan` still serves single reads."""

    @abstractmethod
    async def subscribe(self, tags: Sequence[Tag], period: float, push: Callable[[Slots, Reading], None]) -> None:
        """Until `close`, call `push` with distinct rows of `tags` and their values, starting with all of them."""

    def heard_at(self) -> float | None:
        """The `time.monotonic` up to which every change has been pushed, if it is known. A gap then begins there."""
        return None


class Habit(NamedTuple):
    """A way in which real devices misbehave, and a simulator can."""

    description: str
    usual: float = 1.0  # its amount where none is given: seconds, a share of the replies, or 1 for "on"


@dataclass(frozen=True)
class Simulation:
    """A running simulator, as the config of a device that reads it."""

    keys: Mapping[str, str]  # such as host and port
    tags: Mapping[str, Mapping[str, str]]  # the demo tags, some moving and some writable
    habits: dict[str, float] = field(default_factory=dict)  # those switched on, with amounts; change it at any time


class Notes(Protocol):
    """What a driver must still know after its worker has been replaced. A key that is not there gives no bytes."""

    def get(self, key: str) -> bytes: ...

    def put(self, key: str, note: bytes) -> None: ...


class Driver(ABC, Generic[S]):
    """Registered in the `ringway.drivers` entry-point group, and made once in each process.

    `ringway check` and the publisher import its module, so import protocol libraries only in `link` and `simulate`.
    """

    settings: type[S]
    type_names: ClassVar[Mapping[str, DataType]] = {}  # further names for `type`; one that is used becomes `spec.form`
    simulator_habits: ClassVar[Mapping[str, Habit]] = {}
    notes: Notes | None = None  # a worker sets it before it asks for a link

    @abstractmethod
    def check_tag(self, settings: S, tag: Tag) -> Tag:
        """The tag, completed where its address implies something. Raises ValueError with the cause and a cure."""

    def preset_tags(self, settings: S) -> list[Tag]:
        """Tags that the settings ask for without listing them."""
        return []

    @abstractmethod
    def endpoint(self, settings: S) -> str:
        """Names the serial line or TCP endpoint. Devices that share one must share a worker."""

    @abstractmethod
    def link(self, settings: S) -> Link: ...

    def explain_frame(self, frame: bytes, sent: bool, form: str) -> str:
        """A traced frame in words. It runs in the command that prints the trace, and may raise if it makes no sense."""
        return ""

    def simulate(self, host: str, port: int) -> AbstractContextManager[Simulation]:
        """Serve a small moving plant from background threads, or raise LinkError. Port 0 takes a free one."""
        raise LinkError("this driver has no simulator")


def driver_names() -> list[str]:
    return plugin_names("ringway.drivers")


@cache
def load_driver(name: str) -> Driver[Any]:
    driver: Driver[Any] = load_plugin("ringway.drivers", name)()
    return driver
