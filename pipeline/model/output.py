"""The contract between the forwarder and an output.

An output knows its far end and nothing of the gateway. It reads records through a cursor, and says how far the far end
has confirmed them. Keeping what is unconfirmed, trying again and counting are the forwarder's work.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from pydantic import Field

from pipeline.model.access import Identity
from pipeline.model.batch import Batch
from pipeline.model.plugins import load_plugin, plugin_names
from pipeline.model.records import AlarmEvent, Record, TagList
from pipeline.model.settings import Listed, Settings
from pipeline.model.types import Objects, Slots

OUTPUTS_GROUP = "ringway.outputs"

Position: TypeAlias = int  # in the stream. It only rises, also across restarts.


class OutputError(Exception):
    """The far end is away, or refuses for now. The text is shown to the user, so it names the cause."""


class OutputSettings(Settings):
    """The keys of every output. An output adds its own in a subclass."""

    type: str = Field(description="The kind of far end.")
    tags: Listed[str] = Field(
        ["*"], description="Patterns of the names and aliases to send. Status tags need `_status` in one."
    )
    exclude: Listed[str] = Field([], description="Patterns of the names and aliases of tags not to send.")

    @property
    def kind(self) -> str:
        """The type as users know it. That of an implied output is the folder of its module."""
        return self.type.partition(":")[0].split(".")[-2] if ":" in self.type and "." in self.type else self.type

    def watched(self) -> Sequence[str]:
        """Patterns of further tags that the output needs in `Present` and in `notes`, but not in its chunks."""
        return ()


@dataclass(frozen=True, eq=False)
class Note:
    """Something that an output worked out as a record came, and that waits in the stream for that output alone."""

    data: Any  # what MessagePack can hold


@dataclass(frozen=True, eq=False)
class Chunk:
    """A run of the stream under one tag list. It is never empty, and its values are those of the output's own tags.

    `TagsChanged` can only be its first record. Each run of an output begins with one that names every slot.
    """

    records: Sequence[Record | Note]
    tags: TagList
    names: Objects  # by slot: the name or alias that the output's `tags` matched, or empty. New when `tags` is.
    end: Position
    live: bool  # whether nothing newer was waiting


class Cursor(Protocol):
    @property
    def live(self) -> bool:
        """Whether all that waits has been read."""

    async def read(self, most_values: int = 50_000, split_at: Position | None = None) -> Chunk:
        """What follows the last chunk that was read, as soon as there is any. Reading may run ahead of confirming.

        A record is never cut, so a single one may pass `most_values`. No chunk has records from both sides of
        `split_at`. One task reads at a time, and cancelling a read loses nothing.
        """

    def confirm(self, end: Position) -> None:
        """The far end has everything up to the end of that chunk. It is never read again."""

    def set_aside(self, what: str, why: str, count: int = 1) -> None:
        """Name and count what the far end will never take. The output goes on with the rest."""

    def connected(self) -> None:
        """Tell that the far end has answered, so that the output shows as up."""

    def sent_ahead(self) -> None:
        """For an output that also sends live values from `notes`. Call it when such a stretch ends.

        If the spool drops what follows that stretch, the far end then gets a mark at its end.
        """

    def waiting(self, why: str) -> None:
        """Show the output as down while it stays in `run`, as when it is connected but may not send yet."""


class Present(Protocol):
    """The plant as of the newest record, however far behind a cursor is."""

    @property
    def tags(self) -> TagList: ...

    @property
    def names(self) -> Objects:
        """As in `Chunk`."""

    @property
    def position(self) -> Position: ...

    @property
    def alarms(self) -> Mapping[str, AlarmEvent]:
        """The last event of each alarm that an operator should see."""

    def slot_of(self, name: str) -> int | None:
        """By full name or alias."""

    def read(self, slots: Slots) -> Batch:
        """Of its own and its watched tags. One that has had no value yet is BadWaitingForInitialData."""


class Writer(Protocol):
    async def __call__(self, identity: Identity, writes: Sequence[tuple[str, object]], asked: float) -> list[int]:
        """Write through the write router. `asked` is the earliest monotonic time at which it may have been sent."""


class OutputContext(NamedTuple):
    name: str  # the output's, in the config
    gateway: str
    directory: Path  # for the little that an output must keep itself; `replace_file` makes it
    present: Present
    write: Writer


S = TypeVar("S", bound=OutputSettings)


class Output(ABC, Generic[S]):
    """Registered in the `ringway.outputs` entry-point group. One is made for each entry of `outputs`.

    `ringway check` imports its module, so import protocol libraries only in `run`.
    """

    settings_model: type[S]
    notes_each_poll = True  # False lets `notes` get several polls as one record, which costs much less

    def __init__(self, settings: S, context: OutputContext) -> None:
        self.settings = settings
        self.context = context

    @abstractmethod
    async def run(self, cursor: Cursor) -> None:
        """Connect, then send and confirm for ever. After an OutputError it is run again, from what was confirmed.

        At a clean stop it is cancelled once it has confirmed everything, or has had a few seconds to.
        """

    def notes(self, record: Record) -> Iterable[Note]:
        """Called for every record as it comes, connected or not, when `context.present` has just taken it.

        `Values` may hold tags of other outputs too. What a reload gives to this output alone, the current values of
        tags that it gains and the marks of those that it loses, comes only through the cursor.
        """
        return ()

    async def newest_time(self, before: int) -> int | None:
        """The time of the newest value that the far end holds from this output before that time, if it can be asked.

        After a power cut only the far end knows when its record ended, and the BadDataLost marks are dated by this.
        It is called from within `Cursor.read`, and may raise OutputError. Times are nanoseconds since 1970.
        """
        return None


def output_names() -> list[str]:
    return plugin_names(OUTPUTS_GROUP)


@cache
def load_output(name: str) -> type[Output[Any]]:
    """By its entry point. An output that a section implies has none, and is named as `module:Class`."""
    output: type[Output[Any]] = resolve_name(name) if ":" in name else load_plugin(OUTPUTS_GROUP, name)
    return output
