"""Stored values as columns, and their compressed form.

A block is the zlib of: each byte of ROW for all rows in turn, then a MessagePack list of the strings and arrays.
Times are differences and values are XORs against the row before, so that most of those bytes are zero.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import msgpack
import numpy as np
from numpy.typing import NDArray

from pipeline.model.batch import Batch, boxed_rows
from pipeline.model.status import BAD
from pipeline.model.types import Boxed, DataType, Mask, Slots, element_type

# Times are microseconds since 1970: what a client reads, it can then ask for exactly.
ROW = np.dtype([("series", "<u4"), ("type", "u1"), ("status", "<u4"), ("time", "<i8"), ("bits", "<u8")])
_WHOLE_ROW = np.dtype(f"V{ROW.itemsize}")  # NumPy copies these at once, and a ROW field by field


@dataclass(slots=True)
class Samples:
    rows: NDArray[np.void]
    boxed: NDArray[np.object_]  # beside each row: its string or array, or None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Slots | Mask | slice) -> "Samples":
        return Samples(self.rows.view(_WHOLE_ROW)[which].view(ROW), self.boxed[which])

    @property
    def time(self) -> NDArray[np.int64]:
        return self.rows["time"]

    @classmethod
    def blank(cls, times: Sequence[int] | NDArray[np.int64] = (), status: int = 0) -> Self:
        rows = np.zeros(len(times), ROW)
        rows["time"], rows["status"] = times, status
        return cls(rows, np.empty(len(rows), object))

    @classmethod
    def of(cls, batch: Batch, series: NDArray[np.uint32]) -> Self:
        samples = cls.blank(batch.time // 1000)
        rows = samples.rows
        rows["series"], rows["type"], rows["status"], rows["bits"] = series, batch.types, batch.status, batch.bits
        if batch.boxed:
            for row in _boxed(rows).tolist():
                samples.boxed[row] = batch.boxed[batch.slots[row]]
        return samples

    @classmethod
    def of_many(cls, batches: Sequence[Batch], series: NDArray[np.uint32]) -> Self:
        """`series` is by slot."""
        samples = cls.blank(np.concatenate([batch.time for batch in batches]) // 1000 if batches else ())
        if batches:
            rows = samples.rows
            rows["series"] = series[slots := np.concatenate([batch.slots for batch in batches])]
            rows["type"] = np.concatenate([batch.types for batch in batches])
            rows["status"] = np.concatenate([batch.status for batch in batches])
            rows["bits"] = np.concatenate([batch.bits for batch in batches])
            if any(batch.boxed for batch in batches):
                places = _boxed(rows)
                owners = np.cumsum([len(batch) for batch in batches]).searchsorted(places, side="right")
                for row, owner in zip(places.tolist(), owners.tolist(), strict=True):
                    samples.boxed[row] = batches[owner].boxed[slots[row]]
        return samples

    @classmethod
    def join(cls, parts: Sequence["Samples"]) -> "Samples":
        if not parts:
            return cls.blank()
        rows = np.concatenate([part.rows.view(_WHOLE_ROW) for part in parts]).view(ROW)
        return cls(rows, np.concatenate([part.boxed for part in parts]))

    def sorted(self, by: str) -> "Samples":
        return self[np.argsort(self.rows[by], kind="stable")]

    def batch(self) -> Batch:
        """Each row as a slot of its own."""
        types, bits, status = (self.rows[name].copy() for name in ("type", "bits", "status"))
        boxed = {row: self.boxed[row] for row in _boxed(self.rows).tolist()}
        return Batch(np.arange(len(self)), types, bits, status, self.time * 1000, boxed)

    def encode(self) -> bytes:
        rows = self.rows.copy()
        rows["time"][1:] -= self.rows["time"][:-1]
        rows["bits"][1:] ^= self.rows["bits"][:-1]
        texts = [_plain(self.boxed[row], rows["type"][row]) for row in _boxed(rows).tolist()]
        planes = rows.view(np.uint8).reshape(-1, ROW.itemsize).T.tobytes()
        return zlib.compress(planes + msgpack.packb(texts, unicode_errors="replace"), 3)

    @staticmethod
    def decode(block: bytes, count: int) -> "Samples":
        return OpenBlock(block, count).samples(np.arange(count))


class OpenBlock:
    """A block that is decompressed. Its strings and arrays become objects only when they are asked for."""

    def __init__(self, block: bytes, count: int) -> None:
        data, size = zlib.decompress(block), count * ROW.itemsize
        self.size = len(data) + 1000  # about its bytes in memory
        self._rows = np.frombuffer(data, np.uint8, size).reshape(ROW.itemsize, count).T.copy().view(_WHOLE_ROW).ravel()
        rows = self._rows.view(ROW)
        rows["time"] = np.cumsum(rows["time"])
        rows["bits"] = np.bitwise_xor.accumulate(rows["bits"])
        self._series, self._boxed_rows, self._packed = rows["series"], _boxed(rows), data[size:]

    def of_series(self, series: int) -> Samples:
        return self.samples((self._series == series).nonzero()[0])

    def samples(self, which: Slots) -> Samples:
        rows, boxed = self._rows.take(which).view(ROW), np.empty(len(which), object)
        if len(self._boxed_rows) and len(places := _boxed(rows)):
            values, numbers = msgpack.unpackb(self._packed), self._boxed_rows.searchsorted(which[places])
            for row, number, code in zip(places.tolist(), numbers.tolist(), rows["type"][places].tolist(), strict=True):
                boxed[row] = _revived(values[number], code)
        return Samples(rows, boxed)


def _boxed(rows: NDArray[np.void]) -> Slots:
    return np.flatnonzero(boxed_rows(rows["type"]) & (rows["status"] < BAD))


def _plain(value: Boxed, code: int) -> object:
    if isinstance(value, str):
        return value
    kind = element_type(int(code))
    return value.tolist() if kind is DataType.STRING else value.astype(kind.dtype.newbyteorder("<")).tobytes()


def _revived(value: Any, code: int) -> Boxed:
    if isinstance(value, bytes):
        return np.frombuffer(value, element_type(int(code)).dtype.newbyteorder("<"))
    return value if isinstance(value, str) else np.array(value, object)
