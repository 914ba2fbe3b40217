"""CIP requests and replies, as Rockwell's Logix 5000 Data Access manual (1756-PM020) lays them out. No I/O."""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeVar

from pipeline.model import status
from pipeline.model.driver import LinkError, NoReply

T = TypeVar("T")

READ, WRITE, MODIFY, READ_FRAGMENT, WRITE_FRAGMENT, MULTIPLE = 0x4C, 0x4D, 0x4E, 0x52, 0x53, 0x0A
REPLY = 0x80
OK, BAD_PATH, NO_SUCH_PATH, PARTIAL, UNSUPPORTED, READ_ONLY, DENIED, BUSY = 0, 4, 5, 6, 8, 0x0E, 0x0F, 0x10
NO_SUCH_OBJECT, EMBEDDED_ERROR, GENERAL_ERROR = 0x16, 0x1E, 0xFF
PAST_THE_END, WRONG_TYPE = 0x2105, 0x2107  # further codes of GENERAL_ERROR

# Attributes 1, 2, 3, 4 and 10 of object 0xAC change with every download and every edit of the tags.
ASK_MARKER = bytes.fromhex("0302 20ac 2401 0500 0100 0200 0300 0400 0a00")
ASK_IDENTITY = bytes.fromhex("0102 2001 2401")
_ROUTER = bytes.fromhex("2002 2401")
_PACKET_OVERHEAD = 8
MALFORMED = "the controller sent a malformed reply"


class Reply(NamedTuple):
    code: int
    detail: int
    data: bytes

    @property
    def misses(self) -> bool:
        """Whether the request named something that the project does not have."""
        return self.code in (BAD_PATH, NO_SUCH_PATH, NO_SUCH_OBJECT) or self.detail in (PAST_THE_END, WRONG_TYPE)

    def status(self, denied: int) -> int:
        if self.code == OK:
            return status.GOOD
        if self.code in (READ_ONLY, DENIED):
            return denied
        if self.detail == WRONG_TYPE:
            return status.BAD_TYPE_MISMATCH
        if self.misses:
            return status.BAD_CONFIGURATION_ERROR
        return status.BAD_NOT_SUPPORTED if self.code == UNSUPPORTED else status.BAD_DEVICE_FAILURE


def name_segment(name: str) -> bytes:
    return b"\x91" + bytes([len(name)]) + name.encode() + bytes(len(name) % 2)


def _logical_segment(kind: int, number: int) -> bytes:
    if number <= 0xFF:
        return bytes([kind, number])
    return struct.pack("<HH", kind + 1, number) if number <= 0xFFFF else struct.pack("<HI", kind + 2, number)


def index_segment(index: int) -> bytes:
    return _logical_segment(0x28, index)


def symbol_segment(instance: int) -> bytes:
    return b"\x20\x6b" + _logical_segment(0x24, instance)


def request(service: int, path: bytes, data: bytes) -> bytes:
    return bytes([service, len(path) // 2]) + path + data


def reply_head(service: int) -> bytes:
    """How a successful reply starts."""
    return bytes([service | REPLY, 0, 0, 0])


def parse_reply(raw: bytes, service: int) -> Reply:
    if len(raw) < 4 or raw[0] != service | REPLY or len(raw) < (start := 4 + 2 * raw[3]):
        raise NoReply(MALFORMED)
    return Reply(raw[2], int.from_bytes(raw[4 : min(start, 6)], "little"), raw[start:])


def join(parts: Sequence[bytes]) -> bytes:
    """The body of a Multiple Service Packet: a count, an offset for each part, and the parts."""
    offsets = accumulate(map(len, parts[:-1]), initial=2 + 2 * len(parts))
    return struct.pack(f"<{1 + len(parts)}H", len(parts), *offsets) + b"".join(parts)


def split(body: bytes) -> list[bytes]:
    count = int.from_bytes(body[:2], "little")
    if len(body) < 2 + 2 * count:
        raise NoReply(MALFORMED)
    return [body[start:end] for start, end in pairwise([*struct.unpack_from(f"<{count}H", body, 2), len(body)])]


def pack(requests: Sequence[bytes]) -> bytes:
    return requests[0] if len(requests) == 1 else request(MULTIPLE, _ROUTER, join(requests))


def refuses_packing(raw: bytes) -> bool:
    return raw[:3] == bytes([MULTIPLE | REPLY, 0, UNSUPPORTED])


def refuses_packet(raw: bytes) -> bool:
    """Whether a packet of several requests got one refusal for all, other than that of a download."""
    return raw[:2] == bytes([MULTIPLE | REPLY, 0]) and raw[2:3] not in bytes([OK, PARTIAL, EMBEDDED_ERROR, BUSY])


def unpack(raw: bytes, count: int) -> list[bytes]:
    """The replies to `pack` of so many requests."""
    if count == 1:
        return [raw]
    reply = parse_reply(raw, MULTIPLE)
    if reply.code not in (OK, PARTIAL, EMBEDDED_ERROR):
        raise LinkError(f"the controller refuses requests (CIP status 0x{reply.code:02X}); a download may be under way")
    if len(replies := split(reply.data)) != count:
        raise NoReply(MALFORMED)
    return replies


def largest_part(room: int) -> int:
    return room - _PACKET_OVERHEAD - 2


def fill_packets(
    items: Iterable[T], sizes: Callable[[T], tuple[int, int]], room: int, packs: bool
) -> Iterator[list[T]]:
    """Runs of items whose requests fit one packet, as do their replies. One that is too big stands alone."""
    packet: list[T] = []
    sent = received = _PACKET_OVERHEAD
    for item in items:
        asks, answers = sizes(item)
        if packet and (not packs or max(sent + asks, received + answers) + 2 > room):
            yield packet
            packet, sent, received = [], _PACKET_OVERHEAD, _PACKET_OVERHEAD
        packet.append(item)
        sent, received = sent + asks + 2, received + answers + 2
    if packet:
        yield packet
