"""Every tag's description and current value, indexed by slot.

A retired slot stays Bad until a later reload gives it to another tag, so look a slot up again after each reload. A
reload replaces the columns and dictionaries: keep the table, not its parts.
"""

import copy
from collections.abc import Sequence
from itertools import compress, filterfalse
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from pipeline.model import status
from pipeline.model.batch import Batch, boxed_rows, pick_boxed, value_of
from pipeline.model.packed_tags import packed
from pipeline.model.tag import Tag, TagSpec
from pipeline.model.types import Bits, Boxed, DataType, Mask, Objects, Slots, Statuses, Times, Types, Value

N = TypeVar("N", bound=np.generic)

NO_DEVICE = -1
_RETIRED = TagSpec()
_STRING = DataType.STRING.value  # no lower type code is boxed
_DESCRIPTIONS = ("slot_of", "names", "specs", "descriptions", "defined", "device")
_VALUES = ("types", "bits", "status", "time")


class TagTable:
    def __init__(self) -> None:
        self.slot_of: dict[str, int] = {}  # by full name (`device.tag`) and by alias
        # These two are not lists, which the collector would walk.
        self.names: Objects = np.zeros(0, object)  # full names; empty for a retired slot
        self.specs: Objects = np.zeros(0, object)  # a TagSpec each
        self.descriptions: dict[int, str] = {}  # of the slots that have one
        self.defined: Mask = np.zeros(0, np.bool_)  # False for a retired slot
        self.device = np.zeros(0, np.int32)  # `Device.index`, or NO_DEVICE for a tag that the publisher makes
        self.types: Types = np.zeros(0, np.uint8)
        self.bits: Bits = np.zeros(0, np.uint64)
        self.status: Statuses = np.zeros(0, np.uint32)
        self.time: Times = np.zeros(0, np.int64)
        self.boxed: dict[int, Boxed] = {}

    def __len__(self) -> int:
        return len(self.names)

    def own_name(self, name: str) -> str:
        """An alias becomes its tag's full name. Any other name stays as it is."""
        slot = self.slot_of.get(name)
        return name if slot is None else str(self.names[slot])

    def draft(self) -> "TagTable":
        """A copy on which a thread can work out a reload, while this one goes on taking values."""
        draft = copy.copy(self)
        for part in (*_DESCRIPTIONS, *_VALUES):
            setattr(draft, part, getattr(self, part).copy())
        return draft

    def adopt(self, draft: "TagTable", fresh: Slots) -> None:
        """Take a draft's tags. Those that were here keep their values. The draft is left with the old parts."""
        size = len(self)
        for part in _VALUES:
            column = getattr(draft, part)
            of_new_tags = column[fresh]
            column[:size] = getattr(self, part)
            column[fresh] = of_new_tags
        for part in (*_DESCRIPTIONS, *_VALUES):
            vars(self)[part], vars(draft)[part] = vars(draft)[part], vars(self)[part]

    def grow(self, size: int) -> None:
        self.names, self.specs = grown(self.names, size, ""), grown(self.specs, size, _RETIRED)
        self.defined = grown(self.defined, size)
        self.device = grown(self.device, size, NO_DEVICE)
        self.types = grown(self.types, size)
        self.bits = grown(self.bits, size)
        self.status = grown(self.status, size, status.BAD_NODE_ID_UNKNOWN)
        self.time = grown(self.time, size)

    def define(self, slots: Slots, prefix: str, tags: Sequence[Tag], device: int = NO_DEVICE) -> None:
        """Describe tags. Slots already in use keep their values."""
        tags, is_fresh = packed(tags), ~self.defined[slots]
        specs, numbers = tags.specs()
        fresh, names = slots[is_fresh], [prefix + name for name in compress(tags.names(), is_fresh.tolist())]
        self.names[fresh] = np.fromiter(names, object)
        self.slot_of.update(zip(names, fresh.tolist(), strict=True))
        self.specs[slots] = np.fromiter(specs, object)[numbers]
        for slot, description in zip(slots.tolist(), tags.descriptions(), strict=True):
            if description or slot in self.descriptions:
                self.descriptions[slot] = description
        self.defined[slots], self.device[slots] = True, device
        self.types[fresh] = np.array([spec.served_code for spec in specs], np.uint8)[numbers[is_fresh]]
        self.status[fresh], self.time[fresh] = status.BAD_WAITING_FOR_INITIAL_DATA, 0

    def retire(self, slots: Slots) -> None:
        for slot in slots.tolist():
            if self.slot_of.get(self.names[slot]) == slot:
                del self.slot_of[self.names[slot]]
            self.names[slot] = ""
            self.specs[slot] = _RETIRED
            self.descriptions.pop(slot, None)
        self.defined[slots], self.device[slots] = False, NO_DEVICE

    def apply(self, batch: Batch) -> None:
        rows = batch.where
        if self.boxed and np.maximum.reduce(types := self.types[rows], initial=0) >= _STRING:
            for slot in filterfalse(batch.boxed.__contains__, batch.slots[boxed_rows(types)].tolist()):
                self.boxed.pop(slot, None)
        self.types[rows] = batch.types
        self.bits[rows] = batch.bits
        self.status[rows] = batch.status
        self.time[rows] = batch.time
        self.boxed.update(batch.boxed)

    def read(self, slots: Slots) -> Batch:
        """A copy of the current values."""
        types = self.types[slots]
        boxed = pick_boxed(self.boxed, slots, types)
        return Batch(slots, types, self.bits[slots], self.status[slots], self.time[slots], boxed)

    def value(self, slot: int) -> Value | None:
        return value_of(self.types.item(slot), self.bits[slot], self.status.item(slot), self.boxed.get(slot))


def grown(column: NDArray[N], size: int, fill: object = 0) -> NDArray[N]:
    """A column by slot, made to follow the table."""
    if size == len(column):
        return column
    extra = np.empty(size - len(column), column.dtype)
    extra.fill(fill)
    return np.concatenate([column, extra])
