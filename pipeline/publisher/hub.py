"""What the publisher offers its surfaces: the tag table, the record stream, writes, and each other.

`Hub._pass_on` is the one place that holds the order of the stages.
"""

import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np

from pipeline.auth.audit import Denials
from pipeline.auth.logins import Accounts
from pipeline.config.plan import Plan
from pipeline.model import status
from pipeline.model.batch import Batch
from pipeline.model.device import DIAGNOSTIC_TAGS, Device
from pipeline.model.packed_tags import changed_rows
from pipeline.model.records import Gap
from pipeline.model.table import TagTable
from pipeline.model.types import Slots
from pipeline.publisher.budget import Budget
from pipeline.publisher.causes import Causes
from pipeline.publisher.diagnostics import slots_out_of_service
from pipeline.publisher.stream import Beginning, RecordStream
from pipeline.publisher.watches import Watches
from pipeline.publisher.writes import WriteRouter
from pipeline.ring.pause import PauseDetector

log = logging.getLogger(__name__)

Sink = Callable[[Batch], None]
# Takes the batches of one drain together. Gives the changes that follow, which it has put in the table.
Stage = Callable[[Sequence[Batch]], Batch | None]
Commit = Callable[[], None]
T = TypeVar("T", bound="Surface")


@dataclass(frozen=True)
class ReloadDiff:
    """What a reload does to the slots. All other slots mean what they did."""

    previous: Plan
    plan: Plan
    draft: TagTable  # the tags of `plan`, for `prepare_reload` alone
    retired: Slots  # their tags were removed, or have a new slot since their meaning changed
    fresh: Slots  # they have a new tag. An earlier reload may have retired them
    touched: Slots  # both, and all whose description may differ


class PartialBatch(Exception):
    """Raised by a sink, from the cause, when it applied only some of a batch."""

    def __init__(self, applied: int) -> None:
        super().__init__(f"{applied} values applied")
        self.applied = applied


class Surface:
    """A part of the publisher that the config switches on. All are prepared, in order, before any is started."""

    def __init__(self, hub: "Hub") -> None:
        self.hub = hub

    async def prepare(self) -> None:
        """Build state and OPC UA nodes, and add sinks."""

    async def start(self) -> None:
        """Begin to serve. Raise UserError for what only the user can mend, such as a port in use."""

    def prepare_reload(self, diff: ReloadDiff) -> Commit:
        """Runs on a thread, and must change nothing. The result is called in place of `reload`."""
        return partial(self.reload, diff)

    def reload(self, diff: ReloadDiff) -> None:
        """Follow the new `hub.plan` and table. No batch comes between the change and this call."""

    def settle(self) -> None:
        """Runs, in the surfaces' order, once all have followed a reload. Emit what the new plan makes true."""

    async def stop(self) -> None:
        """Take no more work, and finish what is in hand."""

    def state(self) -> dict[str, Any]:
        """JSON for `ringway top`, merged with that of the other surfaces. Must be cheap."""
        return {}


class Hub:
    def __init__(self, plan: Plan, pauses: PauseDetector | None = None, beginning: Beginning | None = None) -> None:
        self.plan = plan
        self.table = TagTable()
        self.pauses = pauses or PauseDetector()
        self.accounts = Accounts(plan.settings.state_dir)
        self.denials = Denials()  # of the surfaces that have no sessions to count them in
        self.budget = Budget()
        self.writes = WriteRouter(self.table, self.pauses)
        self.causes = Causes(self.table, plan)  # why tags are Bad
        self.surfaces: list[Surface] = []
        self.stream = RecordStream(self.table, plan, beginning)
        self.calculate: Stage | None = None  # these two are set while the plan has calculated tags, and alarms
        self.detect_alarms: Stage | None = None
        # Told of tags that have lost changes. Gives the calculated tags that have too, and emits their next results.
        self.spread_loss: Callable[[Slots], Slots] | None = None
        self.sinks: list[Sink] = []  # the live consumers, who want current values and may skip some
        self.watches = Watches(self.table)  # for those who care about a few tags
        self.up_to_date: dict[str, Callable[[], bool]] = {}  # by worker: whether the table has what it last read
        self.overflowing: dict[str, Callable[[], bool]] = {}  # the same: whether its ring is holding changes back
        # What the supervisor may ask of the publisher, by name.
        self.queries: dict[str, Callable[..., Awaitable[Any]]] = {}
        self.ask_supervisor: Callable[..., Awaitable[Any]] = _alone  # the same, the other way
        self._waiting: list[tuple[Batch, ...]] = []
        _define_tags(Plan(plan.path, plan.settings), plan, self.table)
        self._follow_plan()

    def _follow_plan(self) -> None:
        self.writes.follow(self.plan.devices.values())
        self.causes.follow(self.plan)
        self.budget.fit(len(self.table), self.plan.settings.client_memory)

    def find(self, kind: type[T]) -> T | None:
        return next((surface for surface in self.surfaces if isinstance(surface, kind)), None)

    def state(self) -> dict[str, Any]:
        return {key: value for surface in self.surfaces for key, value in surface.state().items()}

    def emit(self, *batches: Batch) -> None:
        """Make values current and tell every sink. What a sink emits follows the batch that caused it.

        Several batches must share no slot. They go on together only for logic, which has much to do each time.
        """
        self._waiting.append(batches)
        if len(self._waiting) > 1:
            return
        try:
            for waiting in self._waiting:
                for parts in [waiting] if self.calculate or self.detect_alarms else zip(waiting, strict=True):
                    self._pass_on(parts)
        finally:
            self._waiting.clear()

    def emit_derived(self, batch: Batch) -> None:
        """For changes that the calculator has put in the table with no batch to cause them."""
        self.stream.record(self.stream.select_derived(batch))
        self._show([batch])

    def _pass_on(self, parts: Sequence[Batch]) -> None:
        """The stages: the table, calculated tags, the record stream, alarms, and the live consumers.

        Links are among the watches. They write after all stages, so they never see half of a change.
        """
        news = self.stream.select(*parts)
        for part in parts:  # whose slots are often consecutive, as those of the whole are not
            self.table.apply(part)
        derived = _run(self.calculate, parts) if self.calculate else None
        if news or derived:  # before the alarms that they cause
            self.stream.record(news, derived and self.stream.select_derived(derived))
        self._show([*parts, derived] if derived else parts)

    def _show(self, parts: Sequence[Batch]) -> None:
        if self.detect_alarms:
            _run(self.detect_alarms, parts)
        for sink in (*self.sinks, self.watches.notify):
            for part in parts:
                _deliver(sink, part)

    def invalidate(self, slots: Slots, code: int, when: int | None = None) -> None:
        """Make tags null with a Bad status."""
        slots = slots[self.table.status[slots] != code]
        if len(slots):
            self.emit(Batch.null(slots, self.table.types[slots], code, when))

    def record_loss(self, slots: Slots, gap: Gap) -> None:
        """Changes of these tags never reached the publisher, so those of what is calculated from them are lost too."""
        self.stream.record_loss(np.concatenate([slots, self.spread_loss(slots)]) if self.spread_loss else slots, gap)

    def prepare_reload(self, plan: Plan) -> Commit:
        """Work out a reload, on a thread if need be. Nothing changes until the result is called on the event loop."""
        diff = _work_out(self.plan, plan, self.table.draft())
        commits = []
        for surface in self.surfaces:
            with _failing_alone(surface):
                commits.append((surface, surface.prepare_reload(diff)))
        follow_in_stream = self.stream.prepare_reload(diff.draft, plan, diff.touched, diff.fresh)

        def commit() -> None:
            self.plan = plan
            self.table.adopt(diff.draft, diff.fresh)
            self._follow_plan()
            follow_in_stream()
            for surface, follow in commits:
                with _failing_alone(surface):
                    follow()
            self.invalidate(diff.retired, status.BAD_NODE_ID_UNKNOWN)
            for surface in self.surfaces:
                with _failing_alone(surface):
                    surface.settle()

        return commit


async def _alone(method: str, *arguments: object) -> None:
    raise ConnectionError("there is no supervisor")


def _work_out(previous: Plan, plan: Plan, draft: TagTable) -> ReloadDiff:
    draft.grow(plan.slot_count)
    before = draft.defined.copy()
    retired, defined = _define_tags(previous, plan, draft)
    fresh = np.flatnonzero(draft.defined & ~before)
    return ReloadDiff(previous, plan, draft, retired, fresh, np.concatenate([retired, *defined]))


def _define_tags(previous: Plan, plan: Plan, table: TagTable) -> tuple[Slots, list[Slots]]:
    """Turn the tags of one plan into those of the next. Returns the slots that it retired, and those it defined."""
    table.grow(plan.slot_count)
    devices, calculated = plan.devices.values(), np.array(plan.calculated_slots, np.intp)
    own = np.array(plan.own_slots, np.intp)
    unused = table.defined.copy()
    for slots in (calculated, own, *(part for device in devices for part in (device.slots, device.diagnostic_slots))):
        unused[slots] = False
    retired = np.flatnonzero(unused)
    for alias in previous.aliases:
        del table.slot_of[alias]
    table.retire(retired)
    defined: list[Slots] = []
    for device in devices:
        if (was := previous.devices.get(device.name)) is device:
            continue
        if was and (was.index, was.settings) == (device.index, device.settings):
            rows = _changed_rows(was, device)
            table.define(device.slots[rows], f"{device.name}.", device.tags[rows], device.index)
            defined.append(device.slots[rows])
        else:
            table.define(device.slots, f"{device.name}.", device.tags, device.index)
            table.define(device.diagnostic_slots, f"{device.name}.", DIAGNOSTIC_TAGS)
            defined += device.slots, device.diagnostic_slots
    if (plan.calculated, plan.calculated_slots) != (previous.calculated, previous.calculated_slots):
        table.define(calculated, "", plan.calculated)
        defined.append(calculated)
    if (plan.own_tags, plan.own_slots) != (previous.own_tags, previous.own_slots):
        table.define(own, "", plan.own_tags)
        defined.append(own)
    disabled = slots_out_of_service(plan)  # their tags wait for no value
    disabled = disabled[table.status[disabled] == status.BAD_WAITING_FOR_INITIAL_DATA]
    table.status[disabled], table.time[disabled] = status.BAD_OUT_OF_SERVICE, time.time_ns()
    for alias, name in plan.aliases.items():
        table.slot_of[alias] = table.slot_of[name]
    return retired, defined


def _changed_rows(was: Device, device: Device) -> slice:
    """All of them if others have moved, as after a reload that the publisher could not follow."""
    old, new = changed_rows(was.tags, device.tags)
    return new if np.array_equal(np.delete(was.slots, old), np.delete(device.slots, new)) else slice(None)


@contextmanager
def _failing_alone(surface: Surface) -> Iterator[None]:
    try:
        yield
    except Exception:
        log.exception("%s could not follow the reload", type(surface).__name__)


def _run(stage: Stage, parts: Sequence[Batch]) -> Batch | None:
    try:
        return stage(parts)
    except Exception:
        log.exception("%s failed on %d values", getattr(stage, "__qualname__", stage), sum(map(len, parts)))
        return None


def _deliver(sink: Sink, batch: Batch) -> None:
    try:
        sink(batch)
    except Exception as error:
        applied = error.applied if isinstance(error, PartialBatch) else 0
        log.exception("%s applied %d of %d values", getattr(sink, "__qualname__", sink), applied, len(batch))
