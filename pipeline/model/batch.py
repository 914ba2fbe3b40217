"""Changed values as columns.

- A slot appears at most once in a batch.
- Where the status is Bad the value is null: its bits are 0 and it has nothing in `boxed`.
- Nobody changes a batch's arrays, so a sink may keep them.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pipeline.model.columns import as_range, condensed
from pipeline.model.status import BAD
from pipeline.model.types import (
    ARRAY,
    Bits,
    Boxed,
    DataType,
    Mask,
    Slots,
    Statuses,
    Times,
    Types,
    Value,
    from_bits,
    is_boxed,
    scalar_of,
)

_STRING, _DATETIME = DataType.STRING.value, DataType.DATETIME.value


@dataclass(slots=True)
class Batch:
    slots: Slots
    types: Types
    bits: Bits
    status: Statuses
    time: Times  # source time, in nanoseconds since 1970
    boxed: dict[int, Boxed] = field(default_factory=dict)  # strings and arrays, by slot
    _where: Slots | slice | None = field(default=None, init=False, repr=False, compare=False)

    def __len__(self) -> int:
        return len(self.slots)

    @property
    def where(self) -> Slots | slice:
        """The slots, as the fastest index."""
        if self._where is None:
            self._where = as_range(self.slots)
        return self._where

    @classmethod
    def null(cls, slots: Slots, types: Types, status: int, when: int | None = None) -> Self:
        count = len(slots)
        times = np.full(count, time.time_ns() if when is None else when, np.int64)
        return cls(slots, types, np.zeros(count, np.uint64), np.full(count, status, np.uint32), times)

    @classmethod
    def join(cls, batches: Sequence[Self]) -> Self:
        """One batch from several that share no slot."""
        if len(batches) == 1:
            return batches[0]
        return cls(
            np.concatenate([batch.slots for batch in batches]),
            np.concatenate([batch.types for batch in batches]),
            np.concatenate([batch.bits for batch in batches]),
            np.concatenate([batch.status for batch in batches]),
            np.concatenate([batch.time for batch in batches]),
            {slot: value for batch in batches for slot, value in batch.boxed.items()},
        )

    def take(self, rows: Slots | Mask | slice) -> "Batch":
        if isinstance(rows, slice) and rows.indices(len(self.slots)) == (0, len(self.slots), 1):
            return self
        slots = self.slots[rows]
        types = self.types[rows]
        boxed = pick_boxed(self.boxed, slots, types)
        return Batch(slots, types, self.bits[rows], self.status[rows], self.time[rows], boxed)

    def by_type(self) -> list[tuple[int, Slots | slice]]:
        """The rows that have a value."""
        types = np.where(self.status < BAD, self.types, 0) if np.count_nonzero(self.status) else self.types
        if isinstance(sole := condensed(types), int):
            return [(sole, slice(None))] if sole else []
        return [(code, (types == code).nonzero()[0]) for code in np.bincount(types).nonzero()[0].tolist() if code]

    def values(self, convert: Callable[[NDArray[Any], int], NDArray[Any]] | None = None) -> list[Any]:
        """What `value` gives for each row. With `convert`, numbers pass through it, and arrays become lists."""
        values = np.empty(len(self), object)  # of None
        for code, rows in self.by_type():
            if is_boxed(code):
                boxed: Iterator[Any] = map(self.boxed.get, self.slots[rows].tolist())
                if convert and code & ARRAY:
                    boxed = (convert(each, code).tolist() if isinstance(each, np.ndarray) else each for each in boxed)
                values[rows] = np.fromiter(boxed, object)
            else:
                numbers = from_bits(self.bits[rows], DataType(code))
                numbers = convert(numbers, code) if convert else numbers
                if isinstance(rows, slice):  # all of them
                    return list(numbers.tolist())
                values[rows] = numbers
        return list(values.tolist())

    def value(self, row: int) -> Value | None:
        """One value as a Python object. Not for the hot path."""
        return value_of(
            self.types.item(row), self.bits[row], self.status.item(row), self.boxed.get(self.slots.item(row))
        )


def value_of(code: int, bits: np.uint64, status: int, boxed: Boxed | None) -> Value | None:
    if status >= BAD or not code:
        return None
    return boxed if code == DataType.STRING or code > DataType.DATETIME else scalar_of(bits, code)


def boxed_rows(types: Types) -> Mask:
    rows: Mask = (types == _STRING) | (types > _DATETIME)
    return rows


def pick_boxed(boxed: dict[int, Boxed], keys: Slots, types: Types) -> dict[int, Boxed]:
    if not boxed:
        return {}
    return {key: boxed[key] for key in keys[boxed_rows(types)].tolist() if key in boxed}
