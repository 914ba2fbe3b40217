"""Writes metrics, a column at a time.

Each field is laid out for all rows at its greatest width, and the bytes that a row does not need are then dropped.
What has no fixed width (a name, a string, an array, properties) is spliced into the rows that have it.
"""

import struct
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pipeline.model.status import BAD, UNCERTAIN
from pipeline.model.types import ARRAY, Bits, Boxed, DataType, Mask, Slots, element_type, from_bits, is_boxed
from pipeline.outputs.sparkplug import protobuf
from pipeline.outputs.sparkplug.protobuf import DATATYPES, VALUE_FIELDS, MetricField, PayloadField, counted, key, whole
from pipeline.outputs.sparkplug.rows import MILLISECOND, Rows

Property: TypeAlias = tuple[bytes, bytes]  # a key and its value, as fields of a PropertySet
_Byte: TypeAlias = int | NDArray[Any]  # for all rows, or for each

QUALITY_BAD, QUALITY_STALE = 0, 500
BD_SEQ, REBIRTH = "bdSeq", "Node Control/Rebirth"

_DATATYPE_OF = np.array([DATATYPES.get(code, 0) for code in range(256)], np.uint8)
_METRIC = key(PayloadField.METRICS, protobuf.COUNTED)
_ALIAS, _TIMESTAMP, _DATATYPE = (
    key(field, protobuf.VARINT) for field in (MetricField.ALIAS, MetricField.TIMESTAMP, MetricField.DATATYPE)
)
_HISTORICAL, _NULL = whole(MetricField.IS_HISTORICAL, 1), whole(MetricField.IS_NULL, 1)
_PROPERTY_VALUE_OFFSET = 7  # a PropertyValue's value fields are a Metric's, less this


class _Columns:
    def __init__(self, count: int) -> None:
        self._count = count
        self._bytes: list[_Byte] = [*_METRIC, 0]  # the size follows, and is always under 128
        self._needed: dict[int, Mask] = {}  # for the columns that only some rows have

    def add(self, columns: Sequence[_Byte], rows: Mask | None = None) -> None:
        for column in columns:
            if rows is not None:
                self._needed[len(self._bytes)] = rows
            self._bytes.append(column)

    def add_varints(self, numbers: Bits, rows: Mask | None = None) -> None:
        numbers = numbers if rows is None else numbers * rows
        least, most = int(numbers.min()), int(numbers.max())
        while least != most and most > 0x7F:
            low, least, most = numbers.astype(np.uint8), least >> 7, most >> 7
            numbers = numbers if least == most else numbers >> np.uint64(7)
            more = None if least else numbers != 0
            self.add([low | 0x80 if more is None else low | more.view(np.uint8) << 7], rows)
            rows = rows if more is None else more
        self.add(protobuf.varint(most) if least == most else [numbers], rows)

    def join(self) -> tuple[bytes, Slots]:
        count, width = self._count, len(self._bytes)
        self._bytes[1] = width - 2
        blank = bytearray(column if isinstance(column, int) else 0 for column in self._bytes)
        table = np.frombuffer(blank * count, np.uint8).reshape(count, width)
        for at, column in enumerate(self._bytes):
            if not isinstance(column, int):
                table[:, at] = column
        sizes = np.full(count, width - len(self._needed), np.uint8)
        for rows in self._needed.values():
            sizes += rows
        if not len(short := np.flatnonzero(sizes != width)):
            return table.tobytes(), np.arange(0, (count + 1) * width, width)
        # Dropping bytes is slow, and often only the first metrics, whose aliases are small, have any to drop.
        end = short[-1] + 1
        needed, offsets = np.ones((end, width), np.bool_), np.zeros(count + 1, np.intp)
        for at, rows in self._needed.items():
            needed[:, at] = rows[:end]
        table[:end, 1] = sizes[:end] - 2
        np.cumsum(sizes, dtype=np.intp, out=offsets[1:])
        return b"".join([table[:end][needed].data, table[end:].ravel().data]), offsets


def metrics(
    rows: Rows,
    aliases: Bits | None,
    names: Sequence[str] | None = None,
    properties: Sequence[Sequence[Property]] | None = None,
    historical: bool = False,
) -> tuple[bytes, Slots]:
    """A payload's `metrics` fields, and the offset of each and of the end. There is a row, and every row has a type."""
    columns = _Columns(len(rows))
    if aliases is not None:
        columns.add(_ALIAS)
        columns.add_varints(aliases)
    columns.add(_TIMESTAMP)
    columns.add_varints(np.maximum(rows.time, 0).view(np.uint64))
    all_good = int(rows.status.max()) < UNCERTAIN
    types = rows.types if all_good else np.where(rows.status < BAD, rows.types, 0)
    codes = [int(types[0])] if types.min() == types.max() else np.flatnonzero(np.bincount(types)).tolist()
    columns.add([*_DATATYPE, DATATYPES[codes[0]] if all_good and len(codes) == 1 else _DATATYPE_OF[rows.types]])
    columns.add(_HISTORICAL if historical else b"")
    extras: dict[int, bytes] = {}
    for code in codes:
        chosen = None if len(codes) == 1 else types == code
        if not code:
            columns.add(_NULL, chosen)
        elif not is_boxed(code):
            _add_values(columns, rows.bits if chosen is None else rows.bits * chosen, DataType(code), chosen)
        else:
            for row in np.flatnonzero(types == code).tolist():
                extras[row] = _boxed_value(None if rows.boxed is None else rows.boxed[row], code)
    if properties is not None or not all_good:
        described = np.flatnonzero(rows.status >= UNCERTAIN) if properties is None else np.arange(len(rows))
        for row, code in zip(described.tolist(), rows.status[described].tolist(), strict=True):
            extras[row] = extras.get(row, b"") + _property_set(code, *(properties[row] if properties else ()))
    for row, name in enumerate(names or ()):
        extras[row] = protobuf.text(MetricField.NAME, name) + extras.get(row, b"")
    return _spliced(*columns.join(), extras)


def _add_values(columns: _Columns, bits: Bits, data_type: DataType, rows: Mask | None) -> None:
    field = VALUE_FIELDS[data_type]
    if data_type.is_float:
        with np.errstate(invalid="ignore", over="ignore"):
            packed = _little_endian(from_bits(bits, data_type)).view(np.uint8).reshape(len(bits), -1)
        wire_type = protobuf.FIXED32 if data_type is DataType.FLOAT32 else protobuf.FIXED64
        columns.add([*key(field, wire_type), *packed.T], rows)
        return
    if data_type is DataType.DATETIME:
        bits = (bits.view(np.int64) // MILLISECOND).view(np.uint64)
    columns.add(key(field, protobuf.VARINT), rows)
    columns.add_varints(bits & np.uint64(2**32 - 1) if field is MetricField.INT_VALUE else bits, rows)


def _little_endian(values: NDArray[Any]) -> NDArray[Any]:
    return np.ascontiguousarray(values, values.dtype.newbyteorder("<"))


def _boxed_value(value: Boxed | None, code: int) -> bytes:
    if value is None:
        return _NULL
    if isinstance(value, str):
        return protobuf.text(MetricField.STRING_VALUE, value)
    assert code & ARRAY
    match data_type := element_type(code):
        case DataType.BOOL:
            packed = struct.pack("<I", len(value)) + np.packbits(value.astype(np.bool_)).tobytes()
        case DataType.STRING:  # a NUL ends an element, so one within it would shift all that follow
            packed = "".join(each.replace("\0", "\ufffd") + "\0" for each in value).encode(errors="replace")
        case DataType.DATETIME:
            packed = _little_endian(value // MILLISECOND).tobytes()
        case _:
            packed = _little_endian(value.astype(data_type.dtype, copy=False)).tobytes()
    return counted(MetricField.BYTES_VALUE, packed)


def _spliced(data: bytes, offsets: Slots, extras: Mapping[int, bytes]) -> tuple[bytes, Slots]:
    if not extras:
        return data, offsets
    rows = np.array(sorted(extras))
    parts: list[bytes] = []
    done, growth = 0, np.zeros(len(offsets), np.intp)
    for row, start, end in zip(rows.tolist(), offsets[rows].tolist(), offsets[rows + 1].tolist(), strict=True):
        body = data[start + 2 : end] + extras[row]
        metric = _METRIC + protobuf.varint(len(body)) + body
        parts += data[done:start], metric
        growth[row + 1], done = len(metric) - (end - start), end
    return b"".join([*parts, data[done:]]), offsets + np.cumsum(growth)


def property_of(name: str, data_type: DataType, value: str | float) -> Property:
    field = VALUE_FIELDS[data_type] - _PROPERTY_VALUE_OFFSET
    if isinstance(value, str):
        packed = protobuf.text(field, value)
    elif data_type is DataType.FLOAT64:
        packed = key(field, protobuf.FIXED64) + struct.pack("<d", value)
    else:
        packed = whole(field, int(value))
    return protobuf.text(1, name), counted(2, whole(1, DATATYPES[data_type]) + packed)


@lru_cache(maxsize=1024)
def _property_set(status: int, *properties: Property) -> bytes:
    if status >= UNCERTAIN:
        quality = property_of("Quality", DataType.INT32, QUALITY_BAD if status >= BAD else QUALITY_STALE)
        properties += quality, property_of("StatusCode", DataType.INT64, status)
    keys_then_values = b"".join(part for parts in zip(*properties, strict=True) for part in parts)
    return counted(MetricField.PROPERTIES, keys_then_values) if properties else b""


def control_metric(name: str, data_type: DataType, value: int, now: int) -> bytes:
    """One of the node's own, which have no alias."""
    head = protobuf.text(MetricField.NAME, name) + whole(MetricField.TIMESTAMP, now)
    body = head + whole(MetricField.DATATYPE, DATATYPES[data_type]) + whole(VALUE_FIELDS[data_type], value)
    return counted(PayloadField.METRICS, body)


def payload(now: int, encoded_metrics: bytes | memoryview, seq: int | None) -> bytes:
    end = b"" if seq is None else whole(PayloadField.SEQ, seq)
    return b"".join((whole(PayloadField.TIMESTAMP, now), encoded_metrics, end))
