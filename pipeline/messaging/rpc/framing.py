"""MessagePack-RPC messages out of a stream of bytes. No I/O."""

from collections.abc import Iterable, Iterator, Sized
from typing import Any, NamedTuple

import msgpack

from pipeline.commands.refusal import Refusal, malformed
from pipeline.messaging.events import MAX_DEPTH, check_depth

RESPONSE, NOTIFICATION = 1, 2
MAX_ITEMS = 200_000  # in all the arrays and maps of a message; one byte can stand for an object of sixty
_GROUP_COST = 3  # items, for the call that counts an array or a map
_FIRST_BUFFER = 4096  # bytes, in place of msgpack's megabyte


class Call(NamedTuple):
    id: int | None  # None for a notification, which gets no answer
    method: str
    parameters: list[Any]
    fault: Refusal | None = None
    memory: int = 0  # about what it takes while it is handled, with a small answer


class PackedArray(NamedTuple):
    """A result whose items were packed a few at a time."""

    length: int
    pieces: list[bytes]


class Framer:
    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._buffer = bytearray()
        self._start = 0  # of the buffer, in the stream
        # This one only skips, so nothing is built for a message until it is whole and known to be small enough.
        self._scanner = msgpack.Unpacker(max_buffer_size=0, read_size=_FIRST_BUFFER)

    @property
    def buffered(self) -> int:
        return len(self._buffer)

    def feed(self, data: bytes) -> Iterator[Call]:
        """Raises Refusal where the stream cannot go on."""
        self._buffer += data
        self._scanner.feed(data)
        while self._buffer:
            try:
                self._scanner.skip()
            except msgpack.OutOfData:
                self._check_size(len(self._buffer))
                return
            except ValueError:
                raise malformed("this is not MessagePack, or it is nested too deeply") from None
            size = self._scanner.tell() - self._start
            self._check_size(size)
            message = self._buffer[:size]
            del self._buffer[:size]
            self._start += size
            yield _call(message)

    def _check_size(self, size: int) -> None:
        if size > self._max_size:
            raise Refusal("too_large", f"a message is larger than rpc.max_size, {self._max_size} bytes")


def _call(packed: bytearray) -> Call:
    items = 0

    def counted(group: Sized) -> Sized:
        nonlocal items
        items += len(group) + _GROUP_COST
        if items > MAX_ITEMS:
            raise Refusal("too_large", f"a message holds more than {MAX_ITEMS:,} values")
        return group

    try:
        message = msgpack.unpackb(packed, list_hook=counted, object_hook=counted)
    except (ValueError, TypeError, OverflowError):
        raise malformed("text must be UTF-8, and the keys of a map must be text") from None
    call_id: int | None
    match message:
        case [0, int(call_id), str() | bytes() as method, parameters]:
            pass
        case [2, str() | bytes() as method, parameters]:
            call_id = None
        case _:
            raise malformed("a request is [0, id, method, parameters]")
    name = method if isinstance(method, str) else method.decode(errors="replace")
    try:
        if not isinstance(parameters, list):
            raise malformed("the parameters must be an array")
        if items > _GROUP_COST * MAX_DEPTH:  # or it has too few arrays and maps to be too deep
            check_depth(parameters)
    except Refusal as refusal:
        return Call(call_id, name, [], refusal)
    return Call(call_id, name, parameters, memory=2 * len(packed) + 60 * items)


def packed_items(items: Iterable[object]) -> bytes:
    return b"".join(map(msgpack.Packer().pack, items))


def response(call_id: int, result: object) -> bytes:
    if isinstance(result, PackedArray):
        packer = msgpack.Packer()
        head = packer.pack([RESPONSE, call_id, None, None])[:-1]  # nil is one byte
        return b"".join((head, packer.pack_array_header(result.length), *result.pieces))
    return bytes(msgpack.packb([RESPONSE, call_id, None, result]))


def failure(call_id: int, refusal: Refusal) -> bytes:
    return bytes(msgpack.packb([RESPONSE, call_id, [refusal.code, str(refusal)], None]))


def notification(method: str, *parameters: object) -> bytes:
    return bytes(msgpack.packb([NOTIFICATION, method, parameters]))
