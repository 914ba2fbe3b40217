"""What frames hold. No I/O.

A value frame is the columns of a batch, widest first so that each is aligned, then its strings and arrays:

    time i64[1 or n] | bits u64[n] | slots u32[n] | status u32[n] | types u8[n] | sizes u32[boxed] | their bytes

Control frames are rare and stay between our own processes, so they are pickled.
"""

import json
import pickle
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pipeline.model.batch import Batch, boxed_rows
from pipeline.model.status import BAD, BAD_TYPE_MISMATCH
from pipeline.model.types import ARRAY, DataType, Slots, Value
from pipeline.runtime.tracing import SpanId

BYTES_PER_VALUE = 17
_NO_VALUE = 0xFFFF_FFFF
_TEXT, _TEXTS = DataType.STRING.value, DataType.STRING.value | ARRAY
_NUMBERS = {kind | ARRAY: kind.dtype for kind in DataType if not kind.dtype.hasobject}  # the other arrays


class Kind(IntEnum):
    VALUES = 1  # all with one source time
    TIMED_VALUES = 2
    CONTROL = 3


class LinkState(NamedTuple):
    token: int  # differs for every connection; 0 while the device is down
    reason: str
    time: int
    silent_for: float = 0.0  # seconds before `time` in which a device that is down already told nothing


class Gap(NamedTuple):
    """Values were missed for good, so the publisher must ask for all of them again."""

    new_worker: bool  # else one device's stream
    counted: bool = True  # false for the first start, when there was nothing to miss


class ValuesLost(NamedTuple):
    """Changes that a full ring refused and that will never come. It goes before any newer value of these tags."""

    slots: NDArray[np.uint32]
    since: int  # the source time of the earliest
    count: int  # type: ignore[assignment]  # of changes; where the slots take several messages, the first has it all


class TagCause(NamedTuple):
    """Why a device's tags are Bad, in its driver's words. It holds until the next for these tags, or a lost link."""

    slots: NDArray[np.uint32]
    words: str  # empty where the driver has no more to say


class WriteCommand(NamedTuple):
    request: int
    token: int  # of the connection that it is meant for; it is refused on any other
    deadline: float  # time.monotonic, which all processes share
    items: list[tuple[int, int, Value]]  # slot, type code, value
    trace: SpanId | None


class CancelWrites(NamedTuple):
    """Drop what is still unsent of a WriteCommand, which is answered as usual. Send it under the same device."""

    request: int


class WriteResult(NamedTuple):
    request: int
    statuses: list[int]


Control: TypeAlias = LinkState | Gap | ValuesLost | TagCause | WriteCommand | CancelWrites | WriteResult


def encode_control(message: Control) -> list[bytes]:
    return [pickle.dumps(message, pickle.HIGHEST_PROTOCOL)]


def decode_control(payload: bytes) -> Control:
    message: Control = pickle.loads(payload)
    return message


def encode_values(batch: Batch) -> tuple[Kind, list[bytes | memoryview]]:
    times = batch.time
    one_time = times.strides == (0,) or not np.count_nonzero(times != times[0])
    columns = (times[:1] if one_time else times, batch.bits, batch.slots.astype(np.uint32), batch.status, batch.types)
    parts: list[bytes | memoryview] = [np.ascontiguousarray(column).data.cast("B") for column in columns]
    if batch.boxed:
        _, slots, codes = _boxed_entries(batch)
        bodies = list(map(_pack, map(batch.boxed.get, slots), codes))
        parts.append(np.array([_NO_VALUE if body is None else len(body) for body in bodies], np.uint32).tobytes())
        parts.append(b"".join(filter(None, bodies)))
    return Kind.VALUES if one_time else Kind.TIMED_VALUES, parts


def decode_values(kind: int, count: int, payload: bytes) -> Batch:
    """Raises ValueError if the columns are cut short. One bad string or array only becomes a null."""
    timed = count if kind == Kind.TIMED_VALUES else 1
    at = 8 * timed
    times: NDArray[np.int64] = np.frombuffer(payload, np.int64, timed)
    batch = Batch(
        np.frombuffer(payload, np.uint32, count, at + 8 * count).astype(np.intp),
        np.frombuffer(payload, np.uint8, count, at + 16 * count),
        np.frombuffer(payload, np.uint64, count, at),
        np.frombuffer(payload, np.uint32, count, at + 12 * count),
        times if timed == count else np.ndarray(count, np.int64, payload, strides=(0,)),
    )
    if np.maximum.reduce(batch.types) >= DataType.STRING.value:
        _unpack_boxed(batch, payload, at + BYTES_PER_VALUE * count)
    return batch


def _boxed_entries(batch: Batch) -> tuple[Slots, list[int], list[int]]:
    """Their rows, slots and type codes."""
    rows: Slots = (boxed_rows(batch.types) & (batch.status < BAD)).nonzero()[0]
    return rows, batch.slots[rows].tolist(), batch.types[rows].tolist()


def _pack(value: Any, code: int) -> bytes | None:
    try:
        if code == _TEXT:
            return str.encode(value)
        if code == _TEXTS:
            return json.dumps(list(value)).encode()
        return value.tobytes() if value.dtype == _NUMBERS[code] and value.ndim == 1 else None
    except (AttributeError, KeyError, TypeError, ValueError):
        return None


def _unpack_boxed(batch: Batch, payload: bytes, at: int) -> None:
    rows, slots, codes = _boxed_entries(batch)
    sizes = np.frombuffer(payload, np.uint32, len(rows), at).tolist() if at < len(payload) else [_NO_VALUE] * len(rows)
    at += 4 * len(rows)
    boxed, undecodable = batch.boxed, []
    for row, slot, code, size in zip(rows.tolist(), slots, codes, sizes, strict=True):
        if size == _NO_VALUE:
            undecodable.append(row)
            continue
        body = payload[at : at + size]
        at += size
        try:
            if code == _TEXT:
                boxed[slot] = body.decode()
            elif code == _TEXTS:
                boxed[slot] = np.array(json.loads(body), object)
            else:
                boxed[slot] = np.frombuffer(body, _NUMBERS[code])
        except (KeyError, ValueError):
            undecodable.append(row)
    if undecodable:
        batch.status, batch.bits, batch.types = batch.status.copy(), batch.bits.copy(), batch.types.copy()
        batch.status[undecodable], batch.bits[undecodable] = BAD_TYPE_MISMATCH, 0
        batch.types[batch.types % ARRAY > DataType.DATETIME] = DataType.UNKNOWN
