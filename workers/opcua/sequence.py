"""Publish and Republish responses (OPC 10000-4, 5.14), with their values left encoded. No I/O."""

import struct
from typing import NamedTuple

from asyncua import ua

from workers.opcua.columns import UNIX_EPOCH
from workers.opcua.library import decode_node_id, end_of_extension_object

_NUMBERS = 2**32 - 1  # sequence numbers skip 0
_DATA_CHANGE = ua.NodeId(ua.ObjectIds.DataChangeNotification_Encoding_DefaultBinary)
_STATUS_CHANGE = ua.NodeId(ua.ObjectIds.StatusChangeNotification_Encoding_DefaultBinary)


class Message(NamedTuple):
    number: int  # a keep-alive has the number of the next message
    changes: list[bytes]
    ended: bool  # the subscription has timed out, or gone to another session
    keep_alive: bool
    published: float  # in seconds since 1970, by the server's clock

    def dated(self, otherwise: float) -> "Message":
        """node-opcua leaves the time of publishing out."""
        return self if self.published > 0 else self._replace(published=otherwise)


class Published(NamedTuple):
    subscription: int
    available: tuple[int, ...]  # the numbers that the server still holds
    more: bool
    message: Message


def following(number: int) -> int:
    return number % _NUMBERS + 1


def is_before(number: int, other: int) -> bool:
    return 0 < (other - number) % _NUMBERS < 2**31


def parse_published(body: bytes) -> Published:
    subscription, count = struct.unpack_from("<Ii", body)
    available = struct.unpack_from(f"<{max(count, 0)}I", body, 8)
    at = 8 + 4 * len(available)
    return Published(subscription, available, bool(body[at]), parse_message(body, at + 1))


def parse_message(body: bytes, at: int = 0) -> Message:
    number, ticks, count = struct.unpack_from("<Iqi", body, at)
    changes, ended, at = [], False, at + 16
    for left in range(count, 0, -1):
        start, (kind, at) = at, decode_node_id(body, at)
        size = struct.unpack_from("<i", body, at + 1)[0] if body[at] else -4
        if body[at] and size < 0:  # Siemens panels leave it at -1; the values themselves show where they end
            size = (len(body) if left == 1 else end_of_extension_object(body, start)) - at - 5
        if kind == _DATA_CHANGE:
            changes.append(body[at + 5 : at + 5 + size])
        ended |= kind == _STATUS_CHANGE
        at += 5 + size
    return Message(number, changes, ended, count <= 0, (ticks - UNIX_EPOCH) / 1e7)
