"""Short cuts for the columns of one poll, which mostly hold one value throughout, or consecutive slots."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.model.types import Slots


def condensed(column: NDArray[Any]) -> Any:
    """The integer that every row holds, or else the column. Arithmetic takes either."""
    if not len(column) or (first := column.item(0)) != column.item(-1):
        return column
    if column.strides == (0,):
        return first
    data = column.tobytes()  # comparing bytes takes a fraction of the time of a NumPy reduction
    return first if data.startswith(memoryview(data)[column.itemsize :]) else column


def all_are(column: NDArray[Any], value: int) -> bool:
    """For a column of integers that is not empty."""
    return isinstance(sole := condensed(column), int) and sole == value


def repeated(one: NDArray[Any], count: int) -> NDArray[Any]:
    """A column that cannot be written and takes no memory, from an array of one row."""
    column = np.ndarray(count, one.dtype, one, strides=(0,))
    column.setflags(write=False)
    return column


def as_range(slots: Slots) -> Slots | slice:
    """A slice where the slots are consecutive, since copying is several times faster than scattering."""
    count = len(slots)
    if count <= 256 or slots.item(-1) - (first := slots.item(0)) != count - 1:
        return slots
    return slots if np.count_nonzero(slots[1:] <= slots[:-1]) else slice(first, first + count)


def distinct(column: NDArray[Any]) -> NDArray[Any]:
    """Its integers in rising order, each once. They mostly are already, and then `np.unique` takes far longer."""
    if not np.count_nonzero(column[1:] <= column[:-1]):
        return column
    column = np.sort(column)
    return np.delete(column, np.flatnonzero(column[1:] == column[:-1]))
