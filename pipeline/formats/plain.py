"""Values as JSON can hold them.

`plain_value` has the rules. The functions for whole columns pass ordinary numbers by, and ask it about the rest.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import to_json

from pipeline.formats.decimals import as_meant, singles_as_meant
from pipeline.model.batch import Batch
from pipeline.model.types import DataType, Slots, Times, Value, element_type, from_bits, is_boxed

_EXACT = 2**53  # JavaScript rounds integers past this
_FEW = 32  # values, which are quicker one by one


def iso_time(nanoseconds: int) -> str:
    return f"{np.datetime64(nanoseconds // 1000, 'us')}Z"


def iso_times(microseconds: Times) -> list[str]:
    return list(np.datetime_as_string(microseconds.astype("M8[us]"), timezone="UTC").tolist())


def plain_value(value: Value | None, code: int) -> object:
    """NaN, the infinities, datetimes and integers past 2**53 become strings. A Float has its shortest digits."""
    if isinstance(value, np.ndarray):
        return plain_column(value, code)
    if isinstance(value, float):
        if not math.isfinite(value):
            return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
        return as_meant(value) if element_type(code) is DataType.FLOAT32 else value
    if isinstance(value, int) and element_type(code) is DataType.DATETIME:
        return iso_time(value)
    return str(value) if isinstance(value, int) and abs(value) >= _EXACT else value


def plain_column(values: NDArray[Any], code: int) -> list[Any]:
    kind = element_type(code)
    if len(values) < _FEW or kind is DataType.DATETIME:
        return [plain_value(value, code) for value in values.tolist()]
    items: list[Any] = (singles_as_meant(values) if kind is DataType.FLOAT32 else values).tolist()
    if kind.is_float or kind in (DataType.INT64, DataType.UINT64):
        usual = np.isfinite(values) if kind.is_float else np.abs(values.astype(np.float64)) < _EXACT / 2
        for row in np.flatnonzero(~usual).tolist():
            items[row] = plain_value(items[row], code)
    return items


def json_texts(batch: Batch) -> tuple[list[bytes], Slots]:
    """The JSON of each row's value, and its length."""
    groups = batch.by_type()
    if len(groups) == 1 and isinstance(groups[0][1], slice):
        return _texts_of(batch, *groups[0])
    texts, sizes = np.full(len(batch), b"null", object), np.full(len(batch), len(b"null"), np.intp)
    for code, rows in groups:
        some, sizes[rows] = _texts_of(batch, code, rows)
        texts[rows] = np.fromiter(some, object, len(some))
    return list(texts.tolist()), sizes


def _texts_of(batch: Batch, code: int, rows: Slots | slice) -> tuple[list[bytes], Slots]:
    if is_boxed(code):
        texts = [to_json(plain_value(batch.boxed.get(slot), code)) for slot in batch.slots[rows].tolist()]
        return texts, np.fromiter(map(len, texts), np.intp, len(texts))
    listed = to_json(plain_column(from_bits(batch.bits[rows], DataType(code)), code))[1:-1]
    commas = np.flatnonzero(np.frombuffer(b",%b," % listed, np.uint8) == ord(","))
    return listed.split(b","), commas[1:] - commas[:-1] - 1
