"""Checks a value against a tag before it is written, and turns it back into what the device holds."""

import math
from functools import cache

import numpy as np

from pipeline.model import status
from pipeline.model.tag import TagSpec
from pipeline.model.types import ARRAY, DataType, Value, element_type


class Refused(Exception):
    def __init__(self, code: int, words: str = "") -> None:
        super().__init__(status.name_of(code))
        self.words = words  # the device's own reason, if it gave one
        self.status = code


def coerce(value: object, code: int, spec: TagSpec) -> Value:
    """`value` as the served type `code`, if that type and the tag's limits hold it. Raises Refused."""
    data_type = element_type(code)
    if data_type is DataType.UNKNOWN:
        raise Refused(status.BAD_WAITING_FOR_INITIAL_DATA)
    if not code & ARRAY:
        return _coerce_scalar(value, data_type, spec)
    elements = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(elements, list | tuple):
        raise Refused(status.BAD_TYPE_MISMATCH)
    if not elements or (spec.count and len(elements) != spec.count):
        raise Refused(status.BAD_OUT_OF_RANGE)
    return np.array([_coerce_scalar(element, data_type, spec) for element in elements], data_type.dtype)


def unscale(value: Value, raw_code: int, spec: TagSpec) -> Value:
    """The raw value that reads back nearest to a scaled one. Raises Refused if the device's type cannot hold it."""
    data_type = element_type(raw_code)
    if not data_type.is_number:
        raise Refused(status.BAD_TYPE_MISMATCH)
    times, over = scale_factors(spec.scale)
    with np.errstate(over="ignore"):
        raw = (np.asarray(value, np.float64) - spec.offset) * over / times
    if data_type.is_whole:
        raw = np.rint(raw)
        _check_limits_survive_rounding(raw * spec.scale + spec.offset, spec)
    return coerce(raw.tolist(), raw_code, _NO_LIMITS)


_NO_LIMITS = TagSpec()


def _check_limits_survive_rounding(served: np.typing.NDArray[np.float64], spec: TagSpec) -> None:
    slack = abs(spec.scale) * 1e-6  # 0.1 * 3 is not quite 0.3
    too_low = spec.min is not None and served.min() < spec.min - slack
    if too_low or (spec.max is not None and served.max() > spec.max + slack):
        raise Refused(status.BAD_OUT_OF_RANGE)


def _coerce_scalar(value: object, data_type: DataType, spec: TagSpec) -> bool | int | float | str:
    if (number := _number(data_type)) is None:
        if data_type is DataType.STRING and isinstance(value, str):
            _check_text(value, spec)
            return value
        if data_type is DataType.BOOL and isinstance(value, bool):
            return value
        raise Refused(status.BAD_TYPE_MISMATCH)
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        raise Refused(status.BAD_TYPE_MISMATCH)
    low, high, is_float = number
    # NaN fails every comparison.
    if not low <= value <= high or not _within_limits(value, data_type, spec):
        raise Refused(status.BAD_OUT_OF_RANGE)
    if is_float:
        return float(value)
    if value != math.floor(value):
        raise Refused(status.BAD_TYPE_MISMATCH)
    return int(value)


def _within_limits(value: float, data_type: DataType, spec: TagSpec) -> bool:
    if spec.min is None and spec.max is None:
        return True
    low = -math.inf if spec.min is None else spec.min
    high = math.inf if spec.max is None else spec.max
    if low <= value <= high:
        return True
    # A client that writes the limit 0.1 as a Float sends a little more than 0.1.
    with np.errstate(over="ignore"):
        return data_type is DataType.FLOAT32 and bool(np.float32(low) <= np.float32(value) <= np.float32(high))


def _check_text(text: str, spec: TagSpec) -> None:
    try:
        size = len(text.encode(spec.encoding))
    except UnicodeEncodeError:
        raise Refused(status.BAD_OUT_OF_RANGE) from None
    if "\0" in text or (spec.length and size > spec.length):
        raise Refused(status.BAD_OUT_OF_RANGE)


@cache
def _number(data_type: DataType) -> tuple[float, float, bool] | None:
    """A number's least and greatest value, and whether it is a float."""
    if data_type in (DataType.STRING, DataType.BOOL):
        return None
    if data_type.is_float:
        largest = float(np.finfo(data_type.dtype).max)
        return -largest, largest, True
    limits = np.iinfo(data_type.dtype)
    return limits.min, limits.max, False


def scale_factors(scale: float) -> tuple[float, float]:
    """A scale as a multiplier and a divisor, since 3 / 10 is 0.3 and 3 * 0.1 is not."""
    divisor = 1 / scale
    return (1.0, float(round(divisor))) if 1 < abs(divisor) < 2**53 and 1 / round(divisor) == scale else (scale, 1.0)
