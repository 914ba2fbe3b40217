"""The Write service. Only a tag's whole Value can be written, with exactly the tag's type."""

import math
import struct
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from asyncua import ua
from asyncua.ua.ua_binary import Primitives

from pipeline.model.types import ARRAY, DataType, element_type
from pipeline.opcua.address_space.space import TAG, Space
from pipeline.opcua.asyncua_adapter.decoding import STRING_FORM, STRING_ID
from pipeline.opcua.encoding.ranges import parse_range
from pipeline.opcua.encoding.wire import (
    EMPTY,
    INT32,
    TAG_NAMESPACE,
    TICKS_AT_1970,
    Node,
    as_node,
    name_of,
    read_count,
)
from pipeline.opcua.sessions import Request
from pipeline.publisher.deadline import Origin
from pipeline.publisher.writes import MAX_WRITES, WriteRouter, audit_writes
from pipeline.runtime.turns import Steps

MAX_ELEMENTS = 100_000  # of all the arrays in one request

_Codes = ua.StatusCodes
_HAS_VALUE, _HAS_STATUS = 1, 2
_STAMP_SIZES = {4: 8, 8: 8, 16: 2, 32: 2}  # by bit of a DataValue's mask
_SCALARS = {code: struct.Struct(f"<{form}") for code, form in enumerate("?bBhHiIqQfd", DataType.BOOL)}
_BYTE_STRING = ua.VariantType.ByteString.value
_HAS_DIMENSIONS = 0x40
_VALUE = ua.AttributeIds.Value.value
_WHOLE_VALUE = tuple(struct.pack("<Ii", _VALUE, no_range) for no_range in (-1, 0))
_MASK_AND_CODE, _UINT32 = struct.Struct("BB"), struct.Struct("<I")
_STEP = 200


class _Write(NamedTuple):
    node: Node
    attribute: int
    index_range: str
    code: int  # the variant's encoding byte
    value: object
    status: int


@dataclass
class _Mismatch:
    """No tag takes this, so the router refuses it, after the checks that come first."""

    code: int
    value: object

    def __repr__(self) -> str:
        kind = self.code & ~ARRAY & ~_HAS_DIMENSIONS
        return f"{self.value!r} as {ua.VariantType(kind).name if kind <= ua.VariantType.DiagnosticInfo.value else kind}"


def write(space: Space, router: WriteRouter, request: Request) -> Steps[Awaitable[None]]:
    sent = min(request.sent, request.received)
    origin = router.origin(sent, sent + (request.timeout_hint or math.inf), request.channel.hung_up)
    decoder = _Decoder(request)
    writes = []
    for row in range(read_count(request.body, MAX_WRITES)):
        writes.append(decoder.next())
        if row % _STEP == _STEP - 1:
            yield
    yield from space.ready_to_find(request.session.identity, (each.node for each in writes))
    return _carry_out(space, router, request, origin, writes)


async def _carry_out(space: Space, router: WriteRouter, request: Request, origin: Origin, writes: list[_Write]) -> None:
    send = partial(_send, space, router, request, origin)
    results = await router.in_pieces(request.session.write_turn, writes, attrgetter("node"), send)
    request.reply(struct.pack(f"<i{len(results)}I", len(results), *results), EMPTY)


async def _send(
    space: Space, router: WriteRouter, request: Request, origin: Origin, writes: Sequence[_Write]
) -> list[int]:
    session, table = request.session, space.table
    results, rows, items, refused = [0] * len(writes), [], [], {}
    for row, each in enumerate(writes):
        name = name_of(each.node)
        if refusal := _Codes.BadSessionClosed if session.closed else _refusal(space, request, each):
            results[row], refused[row] = refusal, (name, each.value)
        else:
            fits = each.code == table.types.item(table.slot_of[name])
            rows.append(row)
            items.append((name, each.value if fits else _Mismatch(each.code, each.value)))
    audit_writes(session.identity, list(refused.values()), [results[row] for row in refused])
    for row, code in zip(rows, await router.write(session.identity, items, origin), strict=True):
        results[row] = code
    return results


def _refusal(space: Space, request: Request, write: _Write) -> int:
    """What only OPC UA can get wrong. Rights, ranges and the rest are the router's."""
    is_plain = write.attribute == _VALUE and not write.index_range and not write.status
    if is_plain and write.node in space.table.slot_of:
        return 0
    identity = request.session.identity
    if isinstance(found := space.find(identity, write.node), int):
        return found
    if found.kind != TAG or write.attribute != _VALUE:
        node_id = space.node_id(write.node) if isinstance(write.node, str) else write.node
        lacks = space.read(identity, node_id, write.attribute).StatusCode == ua.StatusCode(_Codes.BadAttributeIdInvalid)
        return int(_Codes.BadAttributeIdInvalid if lacks else _Codes.BadNotWritable)
    if write.status:
        return int(_Codes.BadWriteNotSupported)
    try:
        part = parse_range(write.index_range)
    except ua.UaStatusCodeError as error:
        return int(error.code)
    # To write a part we would have to send the other elements as last polled, over what the device has now.
    count = space.table.specs[found.slot].count
    return 0 if (part.start, part.stop) == (0, count) else _Codes.BadWriteNotSupported


class _Decoder:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._reader = request.body
        self._elements = 0

    def next(self) -> _Write:
        return self._plain_number() or self._any()

    def _plain_number(self) -> _Write | None:
        """The usual write, of a number to a tag's Value, in a few steps."""
        data, at = self._request.data, self._reader.cur_pos
        form, namespace, size = STRING_ID.unpack_from(data, at)
        if form != STRING_FORM or namespace != TAG_NAMESPACE or size < 0:
            return None
        end = at + STRING_ID.size + size
        if not data.startswith(_WHOLE_VALUE, end) or len(data) < end + 10:
            return None
        mask, code = _MASK_AND_CODE.unpack_from(data, end + 8)
        if not (mask & _HAS_VALUE and (scalar := _SCALARS.get(code))):
            return None
        value = scalar.unpack_from(data, end + 10)[0]
        self._reader.seek(end + 10 + scalar.size)
        name = data[end - size : end].decode("utf-8", "surrogateescape")
        return _Write(name, _VALUE, "", code, value, self._status(mask))

    def _any(self) -> _Write:
        reader = self._reader
        node = as_node(reader.node_id())
        attribute, index_range = Primitives.UInt32.unpack(reader), Primitives.String.unpack(reader)
        mask = reader.read(1)[0]
        code, value = self._variant() if mask & _HAS_VALUE else (0, None)
        return _Write(node, attribute, index_range or "", code, value, self._status(mask))

    def _status(self, mask: int) -> int:
        """Reads all that follows a value."""
        status: int = _UINT32.unpack(self._reader.read(4))[0] if mask & _HAS_STATUS else 0
        if mask > _HAS_VALUE | _HAS_STATUS:  # many clients always add a time; the tag's time comes from the next poll
            self._reader.read(sum(size for bit, size in _STAMP_SIZES.items() if mask & bit))
        return status

    def _variant(self) -> tuple[int, object]:
        reader = self._reader
        start = reader.cur_pos
        code = reader.read(1)[0]
        if scalar := _SCALARS.get(code):
            return code, scalar.unpack(reader.read(scalar.size))[0]
        if code == _BYTE_STRING:  # the spec lets it stand for an array of Byte
            return DataType.UINT8 | ARRAY, self._array(DataType.UINT8, self._length())
        if not DataType.BOOL <= code & ~ARRAY & ~_HAS_DIMENSIONS <= DataType.DATETIME or code >> 6 == 1:
            reader.seek(start)
            return code, self._request.decode(ua.LiteralOperand).Value.Value  # a structure of just one Variant
        kind = element_type(code & ~_HAS_DIMENSIONS)
        if not code & ARRAY:
            return code, self._array(kind, 1)[0]
        elements = self._array(kind, self._length())
        if code & _HAS_DIMENSIONS and self._array(DataType.INT32, self._length()) == [len(elements)]:
            code &= ~_HAS_DIMENSIONS
        return code, elements

    def _length(self) -> int:
        length: int = max(INT32.unpack(self._reader.read(4))[0], 0)
        self._elements += length
        if self._elements > MAX_ELEMENTS:
            raise ua.UaStatusCodeError(_Codes.BadEncodingLimitsExceeded)
        return length

    def _array(self, kind: DataType, length: int) -> list[object]:
        if kind is DataType.STRING:
            return [Primitives.String.unpack(self._reader) or "" for _ in range(length)]
        numbers = np.frombuffer(self._reader.read(length * kind.dtype.itemsize), kind.dtype.newbyteorder("<")).tolist()
        return [(ticks - TICKS_AT_1970) * 100 for ticks in numbers] if kind is DataType.DATETIME else list(numbers)
