"""The parts of requests and responses that hold many items, read and written without a dataclass for each."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from asyncua import ua
from asyncua.ua.ua_binary import extensionobject_from_binary, nodeid_from_binary
from numpy.typing import NDArray

from pipeline.model.types import Mask, Statuses
from pipeline.opcua.asyncua_adapter import decoding
from pipeline.opcua.asyncua_adapter.decoding import STRING_FORM, STRING_ID
from pipeline.opcua.encoding.packing import Packed
from pipeline.opcua.encoding.wire import EMPTY, INT32

NO_OBJECT = b"\0\0\0"  # a null ExtensionObject
_MAX_FILTER_FIELDS = 20_000  # that asyncua's slow decoder may read in one go
_FILTER_BYTES_A_TURN = 5000
_VALUE = ua.AttributeIds.Value.value
_PLAIN_VALUE = struct.Struct("<IiHi")  # attribute, and the lengths of the index range and the data encoding
_PARAMETERS = np.dtype(
    [("lead", "<u4"), ("handle", "<u4"), ("interval", "<f8"), ("filter", "V3"), ("queue", "<u4"), ("discard", "u1")]
)
_RESULT = [("interval", "<f8"), ("queue", "<u4"), ("filter", "V3")]
CREATE_RESULT = np.dtype([("status", "<u4"), ("id", "<u4"), *_RESULT])
MODIFY_RESULT = np.dtype([("status", "<u4"), *_RESULT])


@dataclass(slots=True, eq=False)
class Target:
    """A ReadValueId."""

    node_id: ua.NodeId
    attribute: int
    index_range: str
    encoding: str


@dataclass(slots=True)
class Requested:
    """MonitoredItemCreateRequests or MonitoredItemModifyRequests."""

    targets: list[str | Target]  # a name stands for the whole value of that node of the tag namespace
    parameters: NDArray[Any]  # `lead` is the monitoring mode, or the id of the item to modify
    filters: list[bytes]  # each different one, still encoded
    filter_of: NDArray[np.intp]


class ItemReader:
    def __init__(self, data: bytes) -> None:
        self._data, self._at = data, 0

    def unpack(self, form: str) -> tuple[Any, ...]:
        return struct.unpack(form, self.take(struct.calcsize(form)))

    def count(self) -> int:
        return max(0, int(self.unpack("<i")[0]))

    def integers(self) -> NDArray[np.uint32]:
        return np.frombuffer(self.take(4 * self.count()), "<u4")

    def items(self, count: int, namespace: int | None = None) -> Requested:
        """Requests to create items or, with no namespace, to modify them. Fewer, if many filters differ."""
        try:
            return self._items(count, namespace)
        except (struct.error, ValueError, ua.UaError) as error:
            raise ua.UaStatusCodeError(ua.StatusCodes.BadDecodingError) from error

    def _items(self, count: int, namespace: int | None) -> Requested:
        data, at = self._data, self._at
        targets: list[str | Target] = []
        fixed, filters, filter_of = [], {NO_OBJECT: 0}, np.zeros(count, np.intp)
        filter_bytes = 0
        read_id, read_rest = STRING_ID.unpack_from, _PLAIN_VALUE.unpack_from
        for number in range(count):
            if namespace is not None:
                form, space, length = read_id(data, at)
                if plain := form == STRING_FORM and space == namespace and length > 0:
                    end = at + 7 + length
                    attribute, range_length, _, encoding_length = read_rest(data, end)
                    plain = range_length <= 0 and encoding_length <= 0
                if plain:
                    name = data[at + 7 : end].decode("utf-8", "surrogateescape")
                    targets.append(name if attribute == _VALUE else Target(ua.NodeId(name, space), attribute, "", ""))
                    at = end + 14
                else:
                    self._at = at
                    targets.append(self._target())
                    at = self._at
            if data[at + 16 : at + 19] == NO_OBJECT:
                fixed.append(data[at : (at := at + 24)])
                continue
            end = self._skip_object(start := at + 16)
            encoded = data[start:end]
            filter_bytes += 0 if encoded in filters else len(encoded)
            filter_of[number] = filters.setdefault(encoded, len(filters))
            fixed.append(data[at:start] + NO_OBJECT + data[end : end + 5])
            at = end + 5
            if filter_bytes > _FILTER_BYTES_A_TURN:
                break
        self._at = at
        parameters = np.frombuffer(b"".join(fixed), _PARAMETERS, len(fixed))
        return Requested(targets, parameters, list(filters), filter_of[: len(fixed)])

    def _target(self) -> Target:
        node_id = self._node_id()
        (attribute,), index_range = self.unpack("<I"), self._text()
        self.take(2)
        return Target(node_id, attribute, index_range, self._text())

    def _node_id(self) -> ua.NodeId:
        buffer = decoding.BoundedBuffer(self._data, self._at)
        node_id: ua.NodeId = nodeid_from_binary(buffer)
        self._at = buffer.cur_pos
        return node_id

    def _skip_object(self, at: int) -> int:
        if self._data[at : at + 1] == b"\1" and self._data[at + 4 : at + 5] == b"\1":  # as nearly all are written
            return at + 9 + max(0, int(INT32.unpack_from(self._data, at + 5)[0]))
        self._at = at
        self._node_id()
        if self.take(1) != b"\0":
            self.take(self.count())
        return self._at

    def _text(self) -> str:
        return self.take(self.count()).decode(errors="replace")

    def take(self, size: int) -> bytes:
        if self._at + size > len(self._data):
            raise ua.UaStatusCodeError(ua.StatusCodes.BadDecodingError)
        self._at += size
        return self._data[self._at - size : self._at]


def decode_filter(encoded: bytes) -> Any:
    """None for no filter, and False for one that cannot be decoded."""
    if encoded == NO_OBJECT:
        return None
    try:
        decoded = extensionobject_from_binary(decoding.BoundedBuffer(encoded, budget=_MAX_FILTER_FIELDS))
    except Exception:  # asyncua raises whatever bad bytes happen to cause
        return False
    return None if isinstance(decoded, ua.ExtensionObject) and decoded.TypeId.is_null() else decoded


def integers(values: Sequence[int] | Statuses) -> bytes:
    if isinstance(values, np.ndarray):
        return INT32.pack(len(values)) + values.astype("<u4", copy=False).tobytes()
    return struct.pack(f"<i{len(values)}I", len(values), *values)


def results(codes: Sequence[int] | Statuses) -> bytes:
    """Status codes, and no diagnostics."""
    return integers(codes) + EMPTY


def item_statuses(found: Mask) -> Statuses:
    return ~found * np.uint32(ua.StatusCodes.BadMonitoredItemIdInvalid)


def item_results(records: NDArray[Any], filter_results: dict[int, bytes]) -> bytes:
    if not filter_results:
        return records.tobytes()
    return b"".join(record.tobytes()[:-3] + filter_results.get(at, NO_OBJECT) for at, record in enumerate(records))


def notification(type_id: int, *body: Packed) -> list[Packed]:
    """An ExtensionObject, in parts."""
    return [struct.pack("<BBHBi", 1, 0, type_id, 1, sum(map(len, body))), *body]
