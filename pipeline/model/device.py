"""A device as compiled from the config."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from pipeline.model.amendments import Amendments
from pipeline.model.packed_tags import packed
from pipeline.model.settings import DeviceSettings
from pipeline.model.tag import Tag, TagSpec
from pipeline.model.types import DataType, Slots

T = TypeVar("T")

MAX_DEVICES = 10_000
MAX_DEVICE_INDEX = 65_000  # indexes are not reused, so reloads use up more than MAX_DEVICES

DIAGNOSTIC_TAGS = (
    Tag("_status.connected", "", TagSpec(DataType.BOOL), "True while the device answers"),
    Tag("_status.last_error", "", TagSpec(DataType.STRING), "Why the device was last lost"),
    Tag("_status.cycle_time", "", TagSpec(DataType.FLOAT64, unit="ms"), "How long the last poll took"),
)


def _unplaced() -> Slots:
    return np.zeros(0, np.intp)


@dataclass(frozen=True, eq=False)
class Device:
    name: str
    driver: str
    worker: str  # empty while it is out of service, so that no process talks to it
    settings: DeviceSettings
    tags: Sequence[Tag]
    amendments: Amendments | None = field(default=None, kw_only=True)  # for the tags that it has yet to discover
    # Filled in by placement.
    index: int = 0  # names the device in frames and counters
    slots: Slots = field(default_factory=_unplaced)  # one for each of `tags`
    diagnostic_slots: Slots = field(default_factory=_unplaced)  # one for each of DIAGNOSTIC_TAGS

    @property
    def enabled(self) -> bool:
        return bool(self.worker)

    def disabled(self) -> "Device":
        return replace(self, worker="")

    def period_of(self, tag: Tag) -> float:
        return tag.spec.poll or self.settings.poll

    def rows_by_period(self) -> dict[float, list[int]]:
        """The scan groups: which of `tags` are read at each rate."""
        specs, numbers = packed(self.tags).specs()
        of_spec = [spec.poll or self.settings.poll for spec in specs]
        periods = np.array(of_spec)[numbers]
        return {period: np.flatnonzero(periods == period).tolist() for period in sorted(set(of_spec))}


def news(known: Mapping[str, T], wanted: Mapping[str, T]) -> dict[str, T | None]:
    """What a reload sends of devices or other entries: None for each that has not changed."""
    return {name: None if (old := known.get(name)) is one or old == one else one for name, one in wanted.items()}


def with_news(known: Mapping[str, T], told: Mapping[str, T | None]) -> dict[str, T]:
    return {name: one or known[name] for name, one in told.items()}
