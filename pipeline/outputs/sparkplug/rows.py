"""Changes of metrics, as columns. Unlike a batch, they may hold a metric many times, and they outlive a tag list."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pipeline.model.batch import Batch, boxed_rows
from pipeline.model.types import Bits, Mask, Objects, Slots, Statuses, Times, Types

Ids: TypeAlias = NDArray[np.int32]  # of metrics, from a `Catalog`; -1 for a tag that is none
MILLISECOND = 10**6  # in nanoseconds


@dataclass(slots=True)
class Rows:
    ids: Ids
    types: Types
    bits: Bits
    status: Statuses
    time: Times  # in milliseconds since 1970
    boxed: Objects | None = None  # strings and arrays, by row

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def none(cls) -> "Rows":
        return cls.of([Batch.null(np.zeros(0, np.intp), np.zeros(0, np.uint8), 0, 0)], np.zeros(0, np.int32))

    @classmethod
    def of(cls, batches: Sequence[Batch], id_of_slot: Ids) -> "Rows":
        """Those changes that are of metrics."""
        whole = Batch.join(batches)
        types, bits, codes = _own(whole.types), _own(whole.bits), _own(whole.status)
        rows = cls(id_of_slot.take(whole.slots), types, bits, codes, whole.time // MILLISECOND)
        if any(batch.boxed for batch in batches):
            rows.boxed, start = np.full(len(rows), None, object), 0
            for batch in batches:
                for row in np.flatnonzero(boxed_rows(batch.types)).tolist():
                    rows.boxed[start + row] = batch.boxed.get(int(batch.slots[row]))
                start += len(batch)
        return rows.where(rows.ids >= 0)

    @classmethod
    def join(cls, parts: Sequence["Rows"]) -> "Rows":
        if len(parts) == 1:
            return parts[0]
        rows = cls(*map(np.concatenate, zip(*[part.columns for part in parts], strict=True)))
        if any(part.boxed is not None for part in parts):
            rows.boxed = np.concatenate([np.full(len(it), None) if it.boxed is None else it.boxed for it in parts])
        return rows

    @property
    def columns(self) -> tuple[Ids, Types, Bits, Statuses, Times]:
        return self.ids, self.types, self.bits, self.status, self.time

    @property
    def size(self) -> int:
        """About how many bytes of memory they take."""
        size = 1000 + sum(column.nbytes for column in self.columns)
        if self.boxed is not None:
            values = self.boxed[boxed_rows(self.types)]
            size += self.boxed.nbytes + sum(100 + getattr(it, "nbytes", 0) + len(it) for it in values if it is not None)
        return size

    def take(self, rows: Slots | Mask | slice) -> "Rows":
        boxed = None if self.boxed is None else self.boxed[rows]
        return Rows(self.ids[rows], self.types[rows], self.bits[rows], self.status[rows], self.time[rows], boxed)

    def where(self, keep: Mask) -> "Rows":
        return self if keep.all() else self.take(keep)


def _own(column: NDArray[Any]) -> NDArray[Any]:
    """Rows may be kept for long, and a view would keep its whole frame."""
    return column if column.base is None else column.copy()
