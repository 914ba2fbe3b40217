"""Turns a byte image of device memory into a reading, and a value back into bytes. No I/O."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.model import status
from pipeline.model.driver import Reading
from pipeline.model.tag import ByteOrder
from pipeline.model.types import ARRAY, Bits, Boxed, DataType, Slots, Statuses, Value, from_bits

Decode = Callable[[bytes], Boxed | int]
_Raws = NDArray[np.void]  # the bytes of some fields
_DecodeAll = Callable[[list[int], _Raws], None]  # takes their rows too

_WIDEST = {"f": DataType.FLOAT64, "i": DataType.INT64, "u": DataType.UINT64, "b": DataType.UINT64}


class Field(NamedTuple):
    """Where one tag lies in the image."""

    offset: int
    type: DataType
    order: ByteOrder = "ABCD"  # ABCD is big-endian and DCBA little-endian
    count: int = 0  # type: ignore[assignment]  # elements of an array; 0 for a scalar
    bit: int = 0  # of a bool: counts from the lowest bit of the byte at `offset`; an array runs on through the next
    # For strings and other special forms: `decode` gets `size` bytes, and raises ValueError if they make no sense.
    size: int = 0
    decode: Decode | None = None


class Image:
    """Replies are copied into `data`, and refusals noted in `status`, by row. Then `reading` decodes it all."""

    def __init__(self, size: int, fields: Sequence[Field]) -> None:
        self.data = bytearray(size)
        self.status: Statuses = np.zeros(len(fields), np.uint32)
        self._bytes = np.frombuffer(self.data, np.uint8)
        types = np.array([field.type | (ARRAY if field.count else 0) for field in fields], np.uint8)
        self._reading = Reading(types, np.zeros(len(fields), np.uint64), self.status.copy())
        self._undecodable: set[int] = set()
        decoders: dict[int, Decode] = {}
        by_size: dict[int, list[int]] = {}
        alike: dict[tuple[DataType, ByteOrder, int], list[int]] = {}
        for row, field in enumerate(fields):
            if field.decode or (field.count and field.type is DataType.BOOL):
                size, decoders[row] = (field.size, field.decode) if field.decode else _bools_decoder(field)
                by_size.setdefault(size, []).append(row)
            else:
                alike.setdefault((field.type, field.order, field.count), []).append(row)
        each = partial(_decode_each, decoders, self._reading, self._undecodable)
        self._watches = [_Watch(fields, rows, size, self.data, each) for size, rows in by_size.items()]
        for (kind, order, count), rows in alike.items():
            if count:
                decode = partial(_decode_arrays, kind, order, self._reading.boxed)
                self._watches.append(_Watch(fields, rows, kind.dtype.itemsize * count, self.data, decode))
        self._gathers = [
            _Gather(fields, rows, self._bytes, self._reading.bits) for (_, _, count), rows in alike.items() if not count
        ]

    @np.errstate(invalid="ignore")  # a signalling NaN is a value like any other
    def reading(self) -> Reading:
        reading = self._reading
        for gather in self._gathers:
            gather.fill()
        for watch in self._watches:
            watch.look()
        reading.status[:] = self.status
        for row in self._undecodable:
            reading.status[row] = self.status[row] or status.BAD_TYPE_MISMATCH
        return reading


class _Watch:
    """Finds those of some fields of one size whose bytes have changed, with no Python step for one that has not."""

    def __init__(
        self, fields: Sequence[Field], rows: list[int], size: int, data: bytearray, decode: _DecodeAll
    ) -> None:
        self._rows, self._decode = np.array(rows, np.intp), decode
        self._offsets = np.array([fields[row].offset for row in rows], np.intp)
        self._at_each_byte: _Raws = np.ndarray(len(data) - size + 1, f"V{size}", data, strides=(1,))
        self._seen: _Raws | None = None

    def look(self) -> None:
        raws = self._at_each_byte[self._offsets]
        seen, self._seen = self._seen, None  # if a decoder breaks, all are decoded afresh
        if seen is None:
            self._decode(self._rows.tolist(), raws)
        elif raws.tobytes() != seen.tobytes():
            changed = raws != seen
            self._decode(self._rows[changed].tolist(), raws[changed])
        self._seen = raws


def _decode_each(
    decoders: dict[int, Decode], reading: Reading, undecodable: set[int], rows: list[int], raws: _Raws
) -> None:
    for row, raw in zip(rows, raws.tolist(), strict=True):
        try:
            value = decoders[row](raw)
        except ValueError:
            undecodable.add(row)
            continue
        undecodable.discard(row)
        if isinstance(value, int):
            reading.bits[row] = value % 2**64
        else:
            reading.boxed[row] = value


def _decode_arrays(kind: DataType, order: ByteOrder, boxed: dict[int, Boxed], rows: list[int], raws: _Raws) -> None:
    table = decode_numbers(kind, order, raws.tobytes()).reshape(len(rows), -1)
    boxed.update(zip(rows, map(np.ndarray.copy, table), strict=True))  # a view would keep the other rows alive


class _Gather:
    """Picks all scalars of one type and byte order out of the image."""

    def __init__(self, fields: Sequence[Field], rows: list[int], image: NDArray[np.uint8], bits: Bits) -> None:
        first = fields[rows[0]]
        offsets = np.array([fields[row].offset for row in rows], np.intp)
        self._wide = from_bits(bits, _WIDEST[first.type.dtype.kind])  # a view
        self._rows: Slots | slice = slice(None) if len(rows) == len(fields) else np.array(rows, np.intp)
        self._image = image
        self._masks: NDArray[np.uint8] | None = None
        self._view: NDArray[Any] | None = None
        if first.type is DataType.BOOL:
            places = np.array([fields[row].bit for row in rows], np.intp)
            self._index = offsets + places // 8
            self._masks = (1 << places % 8).astype(np.uint8)
            return
        size = first.type.dtype.itemsize
        self._dtype = first.type.dtype.newbyteorder(">")
        if first.order in ("ABCD", "DCBA") and not np.count_nonzero(offsets[1:] - offsets[:-1] - size):
            dtype = self._dtype if first.order == "ABCD" else first.type.dtype.newbyteorder("<")
            self._view = image[first.offset : first.offset + size * len(rows)].view(dtype)
        else:
            self._index = (offsets[:, None] + _permutation(size, first.order)).ravel()

    def fill(self) -> None:
        self._wide[self._rows] = self._values()

    def _values(self) -> NDArray[Any]:
        if self._view is not None:
            return self._view
        picked = self._image.take(self._index)
        return picked.view(self._dtype) if self._masks is None else (picked & self._masks).astype(np.bool_)


@cache
def _permutation(size: int, order: ByteOrder) -> Slots:
    """Swaps between an order and big-endian, either way."""
    if size == 1:
        return np.zeros(1, np.intp)
    words = np.arange(size).reshape(-1, 2)
    return words[:: -1 if order in ("CDAB", "DCBA") else 1, :: -1 if order in ("BADC", "DCBA") else 1].ravel()


def _bools_decoder(field: Field) -> tuple[int, Decode]:
    return (field.bit + field.count + 7) // 8, partial(_decode_bools, field.bit, field.count)


def _decode_bools(first: int, count: int, raw: bytes) -> NDArray[np.bool_]:
    return np.unpackbits(np.frombuffer(raw, np.uint8), bitorder="little")[first : first + count].astype(np.bool_)


def _reorder(raw: bytes, size: int, order: ByteOrder) -> bytes:
    if order == "ABCD":
        return raw
    return np.frombuffer(raw, np.uint8).reshape(-1, size)[:, _permutation(size, order)].tobytes()


def decode_numbers(data_type: DataType, order: ByteOrder, raw: bytes) -> NDArray[Any]:
    dtype = data_type.dtype
    return np.frombuffer(_reorder(raw, dtype.itemsize, order), dtype.newbyteorder(">")).astype(dtype)


def decode_text(raw: bytes, encoding: str) -> str:
    """Up to the first NUL, since what follows it may be junk. In UTF-16 a NUL is two bytes wide."""
    nul = _nul(encoding)
    end = raw.find(nul)
    while end > 0 and end % len(nul):
        end = raw.find(nul, end + 1)
    return (raw if end < 0 else raw[:end]).decode(encoding)


@cache
def _nul(encoding: str) -> bytes:
    return bytes(len("\0\0".encode(encoding)) - len("\0".encode(encoding)))


def encode_numbers(data_type: DataType, order: ByteOrder, value: Value) -> bytes:
    """A number or an array of them, as the device holds it."""
    dtype = _big_endian(data_type)
    return _reorder(np.asarray(value, dtype).tobytes(), dtype.itemsize, order)


@cache
def _big_endian(data_type: DataType) -> np.dtype[Any]:
    return data_type.dtype.newbyteorder(">")
