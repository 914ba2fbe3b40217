"""Data types, and how a value is kept in 64 bits.

- A type code is the OPC UA built-in type id, with `ARRAY` added for an array, as in a Variant's encoding byte.
- Integers and bools are widened to 64 bits, floats to float64, and a datetime is nanoseconds since 1970 (UTC).
- Strings and arrays do not fit. They travel beside the columns, as `str` and as one-dimensional NumPy arrays.
"""

import struct
from enum import IntEnum
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Slots: TypeAlias = NDArray[np.intp]
Types: TypeAlias = NDArray[np.uint8]
Bits: TypeAlias = NDArray[np.uint64]
Statuses: TypeAlias = NDArray[np.uint32]
Times: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]
Objects: TypeAlias = NDArray[np.object_]
Boxed: TypeAlias = str | NDArray[Any]
Value: TypeAlias = bool | int | float | Boxed

ARRAY = 0x80


class DataType(IntEnum):
    UNKNOWN = 0  # the device tells the type with the first value
    BOOL = 1
    INT8 = 2
    UINT8 = 3
    INT16 = 4
    UINT16 = 5
    INT32 = 6
    UINT32 = 7
    INT64 = 8
    UINT64 = 9
    FLOAT32 = 10
    FLOAT64 = 11
    STRING = 12
    DATETIME = 13

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type of an array of these. Strings are held as objects."""
        return _DTYPES[self]

    @property
    def is_float(self) -> bool:
        return self in (DataType.FLOAT32, DataType.FLOAT64)

    @property
    def is_whole(self) -> bool:
        return DataType.INT8 <= self <= DataType.UINT64

    @property
    def is_number(self) -> bool:
        return DataType.INT8 <= self <= DataType.FLOAT64


_DTYPES = [np.dtype(code) for code in ("O", "?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8", "O", "i8")]
_WIDE: dict[str, np.dtype[Any]] = {"b": np.dtype("u8"), "u": np.dtype("u8"), "i": np.dtype("i8"), "f": np.dtype("f8")}
_SCALARS = [struct.Struct({"i": "q", "f": "d"}.get(dtype.kind, "Q")) for dtype in _DTYPES]  # the same, for one value


@cache  # a call of an enum is slow, and this is asked for each value that is written or shown
def element_type(code: int) -> DataType:
    return DataType(code & (ARRAY - 1))


def type_name(code: int) -> str:
    return element_type(code).name.lower() + ("[]" if code & ARRAY else "")


def is_boxed(code: int) -> bool:
    return code == DataType.STRING or code >= ARRAY


def same_boxed(new: Boxed | None, old: Boxed | None) -> bool:
    """Numbers are compared bit by bit, so a steady NaN is the same."""
    if not isinstance(new, np.ndarray) or not isinstance(old, np.ndarray):
        return type(new) is type(old) and bool(new == old)
    if new.shape != old.shape or new.dtype != old.dtype:
        return False
    return bool((new == old).all()) if new.dtype.hasobject else new.tobytes() == old.tobytes()


def to_bits(values: NDArray[Any]) -> Bits:
    """Widen numbers of any NumPy type and byte order."""
    with np.errstate(invalid="ignore"):  # a signalling NaN is a value like any other
        return values.astype(_WIDE[values.dtype.kind]).view(np.uint64)


def from_bits(bits: Bits, data_type: DataType) -> NDArray[Any]:
    dtype = data_type.dtype
    return bits.view(_WIDE[dtype.kind]).astype(dtype, copy=False)


def to_floats(bits: Bits, types: Types) -> NDArray[np.float64]:
    """Scalars of mixed types as float64. Integers past 2**53 are rounded."""
    floats = (types == DataType.FLOAT32.value) | (types == DataType.FLOAT64.value)
    if floats.all():
        return bits.view(np.float64)
    integers = np.where(types == DataType.UINT64.value, bits, bits.view(np.int64))
    return np.where(floats, bits.view(np.float64), integers)


def scalar_of(bits: np.uint64, code: int) -> bool | int | float:
    if code == DataType.BOOL:
        return bool(bits)
    value: int | float = _SCALARS[code].unpack(bits.data)[0]
    return value
