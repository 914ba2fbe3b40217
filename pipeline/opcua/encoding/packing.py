"""Columns of values to encoded DataValues (OPC 10000-6, 5.2.2.17), with no Python call for a number.

Rows keep their order. Rows that are all alike are copies of one record, filled in where they differ. Others are laid
out at full width, and the bytes that a row does not need are masked away. Strings and arrays are encoded one by one
and spliced in.
"""

import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
from asyncua import ua
from numpy.typing import NDArray

from pipeline.model.batch import Batch, boxed_rows
from pipeline.model.columns import as_range, condensed, repeated
from pipeline.model.status import BAD
from pipeline.model.types import ARRAY, Bits, Boxed, DataType, Mask, Slots, Statuses, Times, Types, Value, element_type
from pipeline.opcua.encoding.wire import TICKS_AT_1970, pack_text

_HAS_VALUE, _HAS_STATUS, _HAS_SOURCE, _HAS_SERVER = (np.uint8(bit) for bit in (1, 2, 4, 8))
_STAMPS = np.array([4, 8, 12, 0], np.uint8)  # by TimestampsToReturn
_FLOAT32, _DATETIME = DataType.FLOAT32.value, DataType.DATETIME.value
_LONG_RUN = 32
_VARIANT_HEAD = struct.Struct("<Bi")  # its type, and the length of its string or array
_WIDTHS = np.zeros(256, np.uint8)
_WIDTHS[:14] = (0, 1, 1, 1, 2, 2, 4, 4, 8, 8, 4, 8, 0, 8)
_WITH_VALUE = (_WIDTHS > 0) * _HAS_VALUE
_STRINGS, _DATETIMES = ARRAY | DataType.STRING.value, ARRAY | _DATETIME
_WIRE_ELEMENTS = {ARRAY | kind.value: kind.dtype.newbyteorder("<") for kind in DataType}

Packed: TypeAlias = bytes | bytearray


@dataclass(slots=True)
class DataValues:
    """Like a Batch, but a key may repeat, and `encoded` has the whole Variant of each string or array, by row."""

    keys: Slots
    types: Types
    bits: Bits
    status: Statuses
    time: Times  # 0 where there is none
    server_time: Times
    encoded: NDArray[np.object_] | None = None  # b"" in other rows
    _where: Slots | slice | None = field(default=None, init=False)
    _encoded_bytes: int | None = field(default=None, init=False)

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def where(self) -> Slots | slice:
        """The keys, as the fastest index."""
        if self._where is None:
            self._where = as_range(self.keys)
        return self._where

    @property
    def encoded_bytes(self) -> int:
        if self._encoded_bytes is None:
            self._encoded_bytes = 0 if self.encoded is None else sum(map(len, self.encoded[boxed_rows(self.types)]))
        return self._encoded_bytes

    def rekey(self, keys: Slots, where: Slots | slice | None = None) -> None:
        self.keys, self._where = keys, where

    @classmethod
    def blank(cls, keys: Sequence[int], code: int) -> "DataValues":
        """Good rows of one type, to be filled in."""
        count = len(keys)
        return cls(
            np.array(keys, np.intp),
            np.full(count, code, np.uint8),
            np.zeros(count, np.uint64),
            np.zeros(count, np.uint32),
            np.zeros(count, np.int64),
            np.full(count, time.time_ns()),
            no_variants(count),
        )

    @classmethod
    def of(cls, batch: Batch) -> "DataValues":
        now = repeated(np.array([time.time_ns()]), len(batch))
        values = cls(batch.slots, batch.types, batch.bits, batch.status, batch.time, now)
        if batch.boxed:
            values.encoded = no_variants(len(batch))
            rows = (boxed_rows(batch.types) & (batch.status < BAD)).nonzero()[0]
            boxed = zip(batch.types[rows].tolist(), map(batch.boxed.get, batch.slots[rows].tolist()), strict=True)
            variants = [b"" if value is None else encode_boxed(code, value) for code, value in boxed]
            values.encoded[rows] = np.fromiter(variants, object, len(rows))
            values._encoded_bytes = sum(map(len, variants))
        return values

    @classmethod
    def join(cls, parts: Sequence["DataValues"]) -> "DataValues":
        if len(parts) == 1:
            return parts[0]
        joined = cls(*map(np.concatenate, zip(*(part._columns() for part in parts), strict=True)))
        if any(part.encoded is not None for part in parts):
            joined.encoded = np.concatenate(
                [no_variants(len(part)) if part.encoded is None else part.encoded for part in parts]
            )
            joined._encoded_bytes = sum(part.encoded_bytes for part in parts)
        return joined

    def take(self, rows: Slots | Mask | slice) -> "DataValues":
        taken = DataValues(*[column[rows] for column in self._columns()])
        taken.encoded = None if self.encoded is None else self.encoded[rows]
        return taken

    def encoded_sizes(self) -> NDArray[np.intp]:
        if self.encoded is None:
            return np.zeros(len(self), np.intp)
        sizes = np.zeros(len(self), np.intp)
        boxed = boxed_rows(self.types)
        sizes[boxed] = list(map(len, self.encoded[boxed]))
        return sizes

    def _columns(self) -> tuple[NDArray[Any], ...]:
        return self.keys, self.types, self.bits, self.status, self.time, self.server_time


def no_variants(count: int) -> NDArray[np.object_]:
    """An `encoded` column to be filled in."""
    column = np.empty(count, object)
    column.fill(b"")  # `np.full` would convert it for each row
    return column


def pack_values(batch: Batch, timestamps: int) -> bytes:
    """The DataValues in row order, back to back. `timestamps` is a TimestampsToReturn."""
    return bytes(pack(DataValues.of(batch), np.full(len(batch), timestamps, np.uint8)))


def pack(values: DataValues, timestamps: NDArray[np.uint8], handles: NDArray[np.uint32] | None = None) -> Packed:
    """With client handles the result is MonitoredItemNotifications."""
    if not (count := len(values)):
        return b""
    # Each of these is one number if all rows agree.
    status, source = condensed(values.status), condensed(values.time)
    types = condensed(values.types) * (status < BAD)
    widths = _WIDTHS.take(types)
    masks = _STAMPS.take(condensed(timestamps)) | _WITH_VALUE.take(types) | (status != 0) * _HAS_STATUS
    if np.count_nonzero(values.time) < count:
        masks = masks & ~((source == 0) * _HAS_SOURCE)
    spliced = _spliced_rows(values)
    alike = not isinstance(masks, np.ndarray) and not len(spliced)

    layout = _layout(handles is not None, *((int(masks), int(widths)) if alike else (15, 8)))
    fields = {"handle": handles, "mask": masks, "type": types, "status": status}
    names = layout.names or ()
    if "value" in names:
        fields["value"] = _wire_bits(values.bits, types)
    if "source" in names:
        fields["source"] = _ticks(source)
    if "server" in names:
        fields["server"] = _ticks(condensed(values.server_time))
    data = _records(layout, [fields[name] for name in names], count)
    if alike:
        return data

    shapes = np.broadcast_to(masks * np.uint8(9) + widths, count)
    needed, sizes = _needed_bytes(handles is not None)
    if len(spliced):
        np.frombuffer(data, layout)["mask"][spliced] |= _HAS_VALUE
    packed = np.frombuffer(data, np.uint8)[needed.take(shapes, axis=0).ravel()].tobytes()
    if not len(spliced) or values.encoded is None:
        return packed
    sizes = sizes.take(shapes)
    starts = sizes.cumsum()[spliced] - sizes[spliced]
    cuts = [0, *(starts + (1 if handles is None else 5)).tolist(), len(packed)]
    parts = [b""] * (2 * len(spliced) + 1)
    parts[::2] = [packed[start:end] for start, end in pairwise(cuts)]
    parts[1::2] = values.encoded[spliced].tolist()
    return b"".join(parts)


def encode_boxed(code: int, value: Boxed) -> bytes:
    """A string or an array as a Variant."""
    if isinstance(value, str):
        text = value.encode(errors="replace")
        return _VARIANT_HEAD.pack(code, len(text)) + text
    if code == _STRINGS:
        body = b"".join(map(pack_text, value))
    else:
        body = np.asarray(_ticks(value) if code == _DATETIMES else value, _WIRE_ELEMENTS[code]).tobytes()
    return _VARIANT_HEAD.pack(code, len(value)) + body


def variant_of(code: int, value: Value | None) -> ua.Variant:
    """One value for asyncua. Not for the hot path."""
    if value is None:
        return ua.Variant()
    kind = element_type(code)
    elements = value.tolist() if isinstance(value, np.ndarray) else [value]
    if kind is DataType.DATETIME:
        elements = [datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=int(ns) // 1000) for ns in elements]
    return ua.Variant(elements if code & ARRAY else elements[0], ua.VariantType(kind.value))


def _spliced_rows(values: DataValues) -> Slots | tuple[()]:
    if values.encoded is None:
        return ()
    rows = boxed_rows(values.types).nonzero()[0]
    return rows[values.encoded[rows].nonzero()[0]]


def _records(layout: np.dtype[Any], fields: list[Any], count: int) -> bytearray:
    """Each field is a column, or one number for all records."""
    shared = tuple([0 if isinstance(each, np.ndarray) else each for each in fields])
    data = bytearray(np.array(shared, layout).tobytes()) * count
    records = np.frombuffer(data, layout)
    for name, each in zip(layout.names or (), fields, strict=True):
        if isinstance(each, np.ndarray):
            records[name] = each
    return data


def _ticks(nanoseconds: Any) -> Any:
    """Of a column or a number. Dividing is slow, and one reply's values share a time, so a run is converted once."""
    if not isinstance(nanoseconds, int) and (count := len(nanoseconds)) > _LONG_RUN:
        steps = np.empty(count + 1, np.bool_)
        steps[0] = steps[-1] = True
        np.not_equal(nanoseconds[1:], nanoseconds[:-1], steps[1:-1])
        if len(edges := steps.nonzero()[0]) * _LONG_RUN < count:
            return (nanoseconds[edges[:-1]] // 100 + TICKS_AT_1970).repeat(edges[1:] - edges[:-1])
    return nanoseconds // 100 + TICKS_AT_1970


def _wire_bits(bits: Bits, types: Types | int) -> NDArray[Any]:
    """Numbers whose low bytes are the encoded values."""
    if np.count_nonzero(singles := types == _FLOAT32):
        with np.errstate(all="ignore"):
            narrow = bits.view(np.float64).astype(np.float32).view(np.uint32)
        if isinstance(types, int):
            return narrow
        bits = np.where(singles, narrow, bits)
    if np.count_nonzero(dates := types == _DATETIME):
        bits = np.where(dates, _ticks(bits.view(np.int64)).view(np.uint64), bits)
    return bits


@cache
def _layout(with_handle: bool, mask: int, width: int) -> np.dtype[Any]:
    fields = [("handle", "<u4")] * with_handle + [("mask", "u1")]
    fields += [("type", "u1"), ("value", f"<u{width}")] * (width > 0)
    optional = ((_HAS_STATUS, "status", "<u4"), (_HAS_SOURCE, "source", "<i8"), (_HAS_SERVER, "server", "<i8"))
    return np.dtype(fields + [(name, form) for bit, name, form in optional if mask & bit])


@cache
def _needed_bytes(with_handle: bool) -> tuple[Mask, NDArray[np.intp]]:
    """Which bytes of the widest layout are sent, and how many, by 9 × encoding mask + width of the value."""
    masks, widths = np.divmod(np.arange(16 * 9)[:, None], 9)
    always = np.ones((len(masks), 5 if with_handle else 1), np.bool_)
    bit_of_byte = np.repeat([_HAS_STATUS, _HAS_SOURCE, _HAS_SERVER], [4, 8, 8])
    needed = np.concatenate([always, widths > 0, np.arange(8) < widths, masks & bit_of_byte > 0], axis=1)
    return needed, needed.sum(axis=1)
