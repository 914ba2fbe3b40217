"""Batches as replies and as MessagePack columns, and values back from either. No I/O."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import repeat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.formats.decimals import singles_as_meant
from pipeline.formats.pieces import cut
from pipeline.model.batch import Batch, boxed_rows
from pipeline.model.types import ARRAY, DataType, Slots, element_type

TURN_BYTES = 2**19  # of `built_sizes`, which are converted in about one turn of the event loop

_EPOCH = datetime.fromtimestamp(0, UTC)
_ROW_BYTES, _ELEMENT_BYTES, _CHARACTER_BYTES = 250, 40, 2  # as Python objects, and once more as they are sent
_BYTES_BY_LENGTH = np.where(np.arange(256) & ARRAY, _ELEMENT_BYTES, _CHARACTER_BYTES)  # by type code
_FEW_ROWS, _FEW_ELEMENTS = 256, 4096  # under half of TURN_BYTES together
_STRINGS = ARRAY | DataType.STRING.value


def built_sizes(batch: Batch) -> Slots:
    """About how much memory each row takes while a reply is built."""
    sizes = np.full(len(batch), _ROW_BYTES, np.intp)
    if batch.boxed:
        rows = boxed_rows(batch.types).nonzero()[0]
        values, types = list(map(batch.boxed.get, batch.slots[rows].tolist(), repeat(""))), batch.types[rows]
        sizes[rows] += np.fromiter(map(len, values), np.intp) * _BYTES_BY_LENGTH[types]
        for at in (types == _STRINGS).nonzero()[0].tolist():
            sizes[rows[at]] += _CHARACTER_BYTES * sum(map(len, values[at]))
    return sizes


def is_small(batch: Batch) -> bool:
    """Whether a reply is too small to count or to cut. It is far quicker to tell than `built_sizes`."""
    if len(batch) > _FEW_ROWS or not batch.boxed:
        return len(batch) <= _FEW_ROWS
    most_elements = len(batch) * max(map(len, batch.boxed.values()))  # a read may name one tag many times
    return most_elements <= _FEW_ELEMENTS and _STRINGS not in batch.types.tobytes()


def reply_pieces(batch: Batch, most_bytes: int) -> Iterable[slice]:
    return [slice(None)] if is_small(batch) else cut(built_sizes(batch), most_bytes)


def native_values(batch: Batch) -> list[Any]:
    """For MessagePack, which holds NaN and 64-bit integers as they are."""
    return batch.values(_native)


def from_plain(value: object, code: int) -> object:
    """Undoes the text forms of 64-bit integers and datetimes. Anything else is left for the write router to judge."""
    if isinstance(value, list) and code & ARRAY:
        return [from_plain(element, element_type(code)) for element in value]
    if isinstance(value, str) and code in (DataType.INT64, DataType.UINT64) and re.fullmatch(r"-?[0-9]{1,20}", value):
        return int(value)
    if isinstance(value, str) and code == DataType.DATETIME:
        with suppress(ValueError):
            return nanoseconds(value)
    return value


def nanoseconds(text: str) -> int:
    """Of an RFC 3339 time. Raises ValueError, also where the zone is missing."""
    moment = datetime.fromisoformat(text)
    if moment.tzinfo is None:
        raise ValueError("the time has no zone")
    return (moment - _EPOCH) // timedelta(microseconds=1) * 1000


def _native(values: NDArray[Any], code: int) -> NDArray[Any]:
    return singles_as_meant(values) if code & ~ARRAY == DataType.FLOAT32 else values
