"""Encoded DataValues (OPC 10000-6, 5.2.2.17) to columns, with no Python object or call for a number. No I/O.

The items of a DataChangeNotification differ in size, so where one starts depends on all before it. Every client handle
has `_MARK` as its last byte, which finds all possible starts at once. The true ones are those that follow on from the
first; a value that merely looks like a handle costs one step and changes nothing.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from asyncua import ua
from numpy.typing import NDArray

from pipeline.model import status
from pipeline.model.driver import Reading
from pipeline.model.types import ARRAY, Bits, Boxed, DataType, Slots, Statuses, Times, Types, element_type, to_bits
from workers.opcua.library import decode_variant
from workers.opcua.readings import refuse
from workers.opcua.structures import STRUCTURE
from workers.opcua.texts import Texts, localized_text, strings_at

_MARK = 0xA7
FIRST_HANDLE = _MARK << 24  # plus the row

UNIX_EPOCH = 116_444_736_000_000_000  # in ticks of 100 ns since 1601
_FARTHEST = 2**63 // 100  # ticks from 1970 that nanoseconds can hold
_HAS_VALUE, _HAS_STATUS, _HAS_SOURCE_TIME, _HAS_SERVER_TIME, _HAS_SOURCE_PICOSECONDS = 1, 2, 4, 8, 16
_HAS_DIMENSIONS = 0x40
_BYTE_STRING, _LOCALIZED_TEXT = 15, 21
_PADDING = bytes(48)

# By a DataValue's mask: the bytes that follow its Variant.
_TAIL = (np.arange(256)[:, None] >> np.arange(6) & 1) @ np.array([0, 4, 8, 8, 2, 2])
# By a Variant's encoding byte: the bytes of a scalar, and of each element after a length. Neither: it must be parsed.
_WIDTH, _ELEMENT = np.zeros((2, 256), np.intp)
for _type in DataType:
    if _type not in (DataType.UNKNOWN, DataType.STRING):
        _WIDTH[_type] = _ELEMENT[_type | ARRAY] = _type.dtype.itemsize
_ELEMENT[[DataType.STRING, _BYTE_STRING]] = 1
_PARSED = (_WIDTH == 0) & (_ELEMENT == 0) & (np.arange(256) != 0)


class Encoded:
    """A message, readable as numbers at any offset."""

    def __init__(self, body: bytes) -> None:
        self.body = body
        padded = body + _PADDING
        self.bytes = np.frombuffer(padded, np.uint8)
        self.words: NDArray[np.uint32] = np.ndarray(len(padded) - 3, "<u4", padded, strides=(1,))
        self.longs: NDArray[np.uint64] = np.ndarray(len(padded) - 7, "<u8", padded, strides=(1,))
        self.count = max(0, int.from_bytes(body[:4], "little", signed=True))


class Undated(NamedTuple):
    """The values that have no source time."""

    entries: Slots
    server_times: Times  # 0 where there is none either


def decode_notification(
    body: bytes, items: int, now: int, texts: Texts | None = None
) -> tuple[Slots, Reading, Undated | None]:
    """The row of each value, and the values in their order. Raises ValueError if the message makes no sense."""
    data = Encoded(body)
    starts = np.flatnonzero(data.bytes[7 : len(body)] == _MARK) + 8  # of the DataValues, just after their handles
    rows = (data.words[starts - 4] - np.uint32(FIRST_HANDLE)).astype(np.intp)
    if not (possible := (rows < items) & (data.bytes[starts] < 64)).all():
        starts, rows = starts[possible], rows[possible]
    masks = data.bytes[starts]
    has_value = masks & _HAS_VALUE
    codes = data.bytes[starts + 1] * has_value
    tails = starts + 1 + has_value + _WIDTH[codes]
    if len(counted := np.flatnonzero(_ELEMENT[codes])):
        tails[counted] += 4 + _ELEMENT[codes[counted]] * np.maximum(data.words[starts[counted] + 2].view(np.int32), 0)
    follows = tails + _TAIL[masks] + 4
    breaks = np.flatnonzero((follows != np.append(starts[1:], -1)) | _PARSED[codes])
    true = np.zeros(len(starts), np.bool_)
    at, left = 8, data.count
    while left:
        first = int(starts.searchsorted(at))
        if first == len(starts) or starts[first] != at:
            raise ValueError("a value for an item that does not exist")
        last = min(int(breaks[breaks.searchsorted(first)]), first + left - 1)
        if _PARSED[codes[last]]:
            tails[last] = decode_variant(body, int(starts[last]) + 1)[1]
        true[first : last + 1] = True
        at, left = int(tails[last] + _TAIL[masks[last]]) + 4, left - (last + 1 - first)
    if at > len(body) + 4:
        raise ValueError("a value that is cut short")
    if data.count != len(starts):
        starts, tails, rows = starts[true], tails[true], rows[true]
    return rows, *_columns(data, starts, tails, now, rows, texts)


def decode_results(body: bytes, now: int, rows: Slots | None = None, texts: Texts | None = None) -> Reading:
    """The values of a Read response for `rows`. They have no handles, so they are found one by one."""
    data, at, spans = Encoded(body), 4, []
    if rows is not None and data.count != len(rows):
        raise ValueError("too few or too many results")
    for _ in range(data.count):
        tail = decode_variant(body, at + 1)[1] if body[at] & _HAS_VALUE else at + 1
        spans.append((at, tail))
        at = tail + int(_TAIL[body[at]])
    if at > len(body):
        raise ValueError("a value that is cut short")
    starts, tails = np.array(spans, np.intp).reshape(-1, 2).T
    return _columns(data, starts, tails, now, np.arange(len(starts)) if rows is None else rows, texts)[0]


def _columns(
    data: Encoded, starts: Slots, tails: Slots, now: int, tag_rows: Slots, texts: Texts | None
) -> tuple[Reading, Undated | None]:
    masks = data.bytes[starts]
    codes: Types = data.bytes[starts + 1] * (masks & _HAS_VALUE)
    statuses: Statuses = np.zeros(len(starts), np.uint32)
    stamps = tails
    if np.count_nonzero(has_status := masks & _HAS_STATUS):  # Good is mostly left out
        statuses, stamps = data.words[tails] * (has_status != 0), tails + 2 * has_status
    times, plausible = _nanoseconds(data.longs[stamps])
    undated = None
    if len(entries := np.flatnonzero(~plausible | (masks & _HAS_SOURCE_TIME == 0))):
        times[entries], masks = now, masks[entries]
        before = _TAIL[masks & (_HAS_STATUS | _HAS_SOURCE_TIME | _HAS_SOURCE_PICOSECONDS)]
        server_times, plausible = _nanoseconds(data.longs[tails[entries] + before])
        undated = Undated(entries, server_times * (plausible & (masks & _HAS_SERVER_TIME != 0)))
    reading = Reading(codes, np.zeros(len(starts), np.uint64), statuses, time=times)
    fill_values(reading, data, starts + 2, tails, tag_rows, texts)
    return reading, undated


def fill_values(
    reading: Reading, data: Encoded, starts: Slots, tails: Slots, tag_rows: Slots, texts: Texts | None
) -> None:
    """`reading.types` come as a Variant's encoding bytes, and `starts` are where what follows such a byte would be.

    A structure, or an array of them, is left as the bytes of its Variant, with the type STRUCTURE.
    """
    codes = reading.types.copy()
    raw: Bits = data.longs[starts]
    for code in np.flatnonzero(np.bincount(codes)).tolist():
        rows = np.flatnonzero(codes == code)
        if code == 0:
            refuse(reading, rows, status.BAD_NO_DATA)
        elif code == DataType.DATETIME:
            moments, plausible = _nanoseconds(raw[rows])
            reading.bits[rows] = moments.view(np.uint64)
            refuse(reading, rows[~plausible], status.BAD_OUT_OF_RANGE)
        elif code == DataType.BOOL:
            reading.bits[rows] = raw[rows].astype(np.uint8) != 0
        elif _WIDTH[code]:
            reading.bits[rows] = to_bits(raw[rows].astype(f"u{_WIDTH[code]}").view(DataType(code).dtype))
        else:
            for row, tag_row, start, tail in np.array([rows, tag_rows[rows], starts[rows], tails[rows]]).T.tolist():
                decode = partial(texts.decode, tag_row) if texts else bytes.decode
                _box(reading, row, code, bytes([code]) + data.body[start:tail], decode)


def _nanoseconds(ticks: Bits) -> tuple[Times, NDArray[np.bool_]]:
    since = ticks.view(np.int64) - UNIX_EPOCH
    return since * 100, (since > -_FARTHEST) & (since < _FARTHEST)


def _box(reading: Reading, row: int, code: int, variant: bytes, decode: Callable[[bytes], str]) -> None:
    try:
        reading.types[row], reading.boxed[row] = _boxed_value(code, variant, decode)
    except NotImplementedError:
        refuse(reading, row, status.BAD_NOT_SUPPORTED)
    except ValueError:
        refuse(reading, row, status.BAD_OUT_OF_RANGE)


def _boxed_value(code: int, variant: bytes, decode: Callable[[bytes], str]) -> tuple[int, Boxed]:
    if code == DataType.STRING:
        return code, decode(variant[5:])
    if code & ~(ARRAY | _HAS_DIMENSIONS) == STRUCTURE:
        return STRUCTURE, np.frombuffer(variant, np.uint8)
    if code == _BYTE_STRING:
        return DataType.UINT8 | ARRAY, np.frombuffer(variant[5:], np.uint8)
    if code == _LOCALIZED_TEXT:
        return DataType.STRING, decode(localized_text(variant))
    if code & _HAS_DIMENSIONS and len(decode_variant(variant, 0)[0].Dimensions or ()) == 1:
        code, variant = code ^ _HAS_DIMENSIONS, bytes([code ^ _HAS_DIMENSIONS]) + variant[1:-8]
    if code == DataType.STRING | ARRAY:
        count = int.from_bytes(variant[1:5], "little", signed=True)
        return code, np.array([decode(raw) for raw in strings_at(variant, 5, count)], object)
    if not _ELEMENT[code]:
        raise NotImplementedError
    if (kind := element_type(code)) is DataType.BOOL:
        return code, np.frombuffer(variant[5:], np.uint8) != 0
    if kind is not DataType.DATETIME:
        return code, np.frombuffer(variant[5:], kind.dtype)
    moments, plausible = _nanoseconds(np.frombuffer(variant[5:], np.uint64))
    if not plausible.all():
        raise ValueError("a time that nanoseconds cannot hold")
    return code, moments


def variant_of(code: int, value: object, encoding: str = "utf-8") -> ua.Variant:
    """Raises UnicodeError if the encoding cannot hold a text."""
    kind = element_type(code)
    elements: list[Any] = value.tolist() if isinstance(value, np.ndarray) else [value]
    if kind is DataType.STRING:
        elements = [text.encode(encoding) for text in elements]
    elif kind is DataType.DATETIME:
        elements = [ua.win_epoch_to_datetime(moment // 100 + UNIX_EPOCH) for moment in elements]
    return ua.Variant(elements if code & ARRAY else elements[0], ua.VariantType(kind), is_array=bool(code & ARRAY))
