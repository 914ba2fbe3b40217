"""What one write stores. All times but those in batches and events are microseconds since 1970."""

import time
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter

import numpy as np

from pipeline.model.batch import Batch
from pipeline.model.records import AlarmEvent
from pipeline.model.types import Mask, Objects, Slots


def now() -> int:
    return time.time_ns() // 1000


def with_history(specs: Objects) -> Mask:
    return np.fromiter(map(attrgetter("history"), specs), np.bool_, len(specs))


@dataclass(eq=False)
class KeptTags:
    """The tags of one plan, by slot. Those with history are picked on first use, which is off the event loop."""

    names: Objects
    specs: Objects

    @cached_property
    def slots(self) -> Slots:
        return np.flatnonzero(with_history(self.specs) & self.names.astype(np.bool_))


@dataclass(eq=False)
class Chunk:
    """A run of records under one plan, in which the times of each tag rise."""

    tags: KeptTags
    batches: list[Batch] = field(default_factory=list)
    events: list[AlarmEvent] = field(default_factory=list)
    began: int = field(default_factory=now)  # when its first record came, by the gateway's clock
    ended: int = 0  # and when it was closed
    lost_from: int | None = None  # no value is known to have held past this time, so all get a mark before the batches
    leapt: bool = False  # the gateway's clock was set just before it
    final: bool = False  # the gateway stops, and has marked that
    weight: int = 0  # its memory, in values

    def __len__(self) -> int:
        return sum(map(len, self.batches)) + len(self.events)
