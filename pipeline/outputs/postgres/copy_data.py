"""Samples in the binary format of COPY, for the columns `tag_id, time, status, value, text`. No I/O."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from pipeline.model.types import Mask, Slots
from pipeline.outputs.database.samples import Samples, storable

_HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
_TRAILER = b"\xff\xff"
_NULL = -1  # as a field's length
_EPOCH = 946_684_800 * 10**6  # PostgreSQL counts microseconds from 2000
_ROWS_AT_ONCE = 2600  # just under the 128 KiB that psycopg sends in one piece

# A row is its number of fields, and then each field's length and bytes.
_KEY = [("fields", ">i2"), ("a", ">i4"), ("tag", ">i4"), ("b", ">i4"), ("time", ">i8"), ("c", ">i4"), ("status", ">i8")]
_BLANK_NUMBER = np.array((5, 4, 0, 8, 0, 8, 0, 8, 0, _NULL), [*_KEY, ("d", ">i4"), ("value", ">f8"), ("e", ">i4")])
_BLANK_NULL = np.array((5, 4, 0, 8, 0, 8, 0, _NULL, _NULL), [*_KEY, ("d", ">i4"), ("e", ">i4")])


def copy_data(samples: Samples, ids: NDArray[np.int32]) -> Iterator[bytes | memoryview]:
    """`ids` is by slot. A part holds only until the next is taken."""
    has_text = np.zeros(len(samples), np.bool_)
    has_text[list(samples.texts)] = True
    yield _HEADER
    for blank, chosen in ((_BLANK_NUMBER, samples.has_number), (_BLANK_NULL, ~samples.has_number)):
        for table, _ in _tables(blank, samples, chosen & ~has_text, ids):
            yield table.view(np.uint8).data
        for table, rows in _tables(blank, samples, chosen & has_text, ids):
            texts = [storable(samples.texts[row]).encode() for row in np.r_[rows].tolist()]
            table["e"] = list(map(len, texts))
            yield b"".join(chain.from_iterable(zip(table.view(f"V{blank.itemsize}").tolist(), texts, strict=True)))
    yield _TRAILER


def _tables(
    blank: NDArray[np.void], samples: Samples, chosen: Mask, ids: NDArray[np.int32]
) -> Iterator[tuple[NDArray[np.void], Slots | slice]]:
    """The chosen rows, up to their texts. One small table serves for them all, since it stays in the CPU's cache."""
    count = int(np.count_nonzero(chosen))
    places = None if count == len(samples) else np.flatnonzero(chosen)
    space = np.frombuffer(bytearray(blank.tobytes()) * min(count, _ROWS_AT_ONCE), blank.dtype)
    for start in range(0, count, _ROWS_AT_ONCE):
        run = slice(start, min(start + _ROWS_AT_ONCE, count))
        rows, table = run if places is None else places[run], space[: count - start]
        table["tag"], table["status"] = ids.take(samples.slots[rows]), samples.status[rows]
        table["time"] = samples.time[rows] // 1000 - _EPOCH
        if blank is _BLANK_NUMBER:
            table["value"] = samples.number[rows]
        yield table, rows
