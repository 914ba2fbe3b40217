"""asyncua's decoder, made safe for bytes that a stranger sent."""

import struct

from asyncua import ua
from asyncua.common.utils import Buffer
from asyncua.ua import ua_binary

# A Variant of a few bytes can declare this many empty elements. No tag has more than one dimension.
ua_binary.MAX_RESHAPE_ELEMENTS = 256
# Making a NodeId is slow, and these name the reference types.
_SMALL_IDS = [ua.TwoByteNodeId(number) for number in range(256)]
STRING_ID = struct.Struct("<BHi")
STRING_FORM = ua.NodeIdType.String.value
_TWO_BYTE = ua.NodeIdType.TwoByte.value


class BoundedBuffer(Buffer):  # type: ignore[misc]
    """Refuses a negative length, on which asyncua would go back and loop, and more fields than `budget`."""

    _data: bytes

    def __init__(self, data: bytes, position: int = 0, budget: int = 2**62) -> None:
        super().__init__(data, position)
        self._budget = [budget]  # shared with the copies that read nested structures

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self._size:
            raise ua.UaStatusCodeError(ua.StatusCodes.BadDecodingError)
        self._budget[0] -= 1
        if self._budget[0] < 0:
            raise ua.UaStatusCodeError(ua.StatusCodes.BadEncodingLimitsExceeded)
        self._size -= size
        start = self._cur_pos
        self._cur_pos += size
        return self._data[start : self._cur_pos]

    def copy(self, size: int = -1) -> "BoundedBuffer":
        copy = BoundedBuffer(self._data, self._cur_pos)
        copy._size = self._size if size < 0 else min(size, self._size)
        copy._budget = self._budget
        return copy

    def seek(self, position: int) -> None:
        self.rewind(position)

    def skip_node_id(self) -> None:
        form, _, size = STRING_ID.unpack_from(self._data, self._cur_pos) if self._size >= STRING_ID.size else (0, 0, 0)
        if form == STRING_FORM and size >= 0:
            self.read(STRING_ID.size + size)
        else:
            self.node_id()

    def node_id(self) -> ua.NodeId:
        if self._size >= 2 and self._data[self._cur_pos] == _TWO_BYTE:
            return _SMALL_IDS[self.read(2)[1]]
        try:
            return ua_binary.nodeid_from_binary(self)
        except ValueError:  # an unknown form
            raise ua.UaStatusCodeError(ua.StatusCodes.BadDecodingError) from None
