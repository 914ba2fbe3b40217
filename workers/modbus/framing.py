"""Frames requests, and picks out of the bytes that arrive the one reply that belongs to a request. No I/O."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from pymodbus.framer.base import FramerSocket

from workers.modbus.requests import EXCEPTION, Reply, Request

MAX_NOISE = 4096
LAST_TRANSACTION = 0xFFFF  # then comes 1
ACCEPT_LENGTH = "if the device always does that, set `check_length: false`"


class Garbled(Exception):
    """What arrived cannot be the reply, and nothing after it can be trusted."""


class Checks(NamedTuple):
    """What is asked of one device's replies. Its keys relax them."""

    transaction_id: bool = True
    length: bool = True
    late_replies: bool = True
    unit_id: int | None = None  # in place of the request's
    echo: bool | None = None  # None: find out

    def reply_head(self, request: Request) -> bytes:
        return request.reply_head if self.unit_id is None else bytes((self.unit_id,)) + request.reply_head[1:]


STRICT = Checks()


def wrong_unit(unit: int) -> str:
    return f"a reply came with the unit id {unit}; if the device always does that, set `reply_unit_id: {unit}`"


def surplus(count: int, request: Request) -> str:
    return f"the reply has the wrong length, {count} bytes of data in place of {request.data_size}; {ACCEPT_LENGTH}"


class Framing(ABC):
    after_echo = False  # whether the last reply came behind an echo of its request

    def __init__(self) -> None:
        self.unread = bytearray()

    @abstractmethod
    def send(self, request: Request, checks: Checks = STRICT) -> bytes:
        """The frame. From now on only a reply to it counts."""

    @abstractmethod
    def receive(self, data: bytes) -> Reply | None:
        """The reply, once it is whole."""

    @abstractmethod
    def fault(self) -> str:
        """What came in place of the reply, if anything did, and the cure."""

    def marker_before(self, request: Request, checks: Checks = STRICT) -> Request | None:
        """A read that must be answered first, if something else could be taken for the reply to this request."""
        return None

    def forget_adapter(self) -> None:  # noqa: B027
        """The adapter or converter was away, and may come back as another."""


class TcpFraming(Framing):
    """Replies with another transaction id are late, and are thrown away."""

    def __init__(self) -> None:
        super().__init__()
        self._transaction = 0
        self._head = b""
        self._size = 0
        self._request: Request | None = None
        self._checks = STRICT
        self._stranger_at = 0  # our transaction id when a reply came that would have fitted but for its own

    def send(self, request: Request, checks: Checks = STRICT) -> bytes:
        self._checks = checks
        self.expect(request, self._transaction % LAST_TRANSACTION + 1)
        return self._head[:2] + request.tcp_tail

    def expect(self, request: Request, transaction: int) -> None:
        """This request has left with this id. From now on only a reply to it counts."""
        self._request, self._transaction = request, transaction
        self._head = transaction.to_bytes(2) + request.tcp_reply_head
        self._size = len(self._head) + request.data_size

    def receive(self, data: bytes) -> Reply | None:
        if len(data) == self._size and data.startswith(self._head) and not self.unread:
            return data[len(self._head) :]
        self.unread += data
        if self._request is None:
            self.unread.clear()
            return None
        return self._by_length(self._request) if self._checks.length else self._by_content(self._request)

    def whole_frames(self, data: bytes) -> Iterator[bytes]:
        """In place of `receive`, while several requests are under way."""
        unread = self.unread
        unread += data
        while len(unread) >= 6:
            size = 6 + int.from_bytes(unread[2:6])
            if not FramerSocket.MIN_SIZE < size <= FramerSocket.MAX_SIZE:
                raise Garbled(f"{unread[:8].hex(' ')} starts no Modbus TCP reply")
            if len(unread) < size:
                return
            frame = bytes(unread[:size])
            del unread[:size]
            yield frame

    def fault(self) -> str:
        unread = self.unread
        if len(unread) > 6 and self._request:
            said, came = int.from_bytes(unread[4:6]), len(unread) - 6
            if came == self._size - 6:
                return f"the reply has the wrong length in its header, {said} in place of {came}; {ACCEPT_LENGTH}"
        if unread:
            return "the reply was cut short"
        if self._stranger_at == self._transaction:  # with no numbers, or each try would be a new line in the log
            return (
                "a reply came with the wrong transaction id; if it was late, raise `timeout`, and if the device never "
                "returns the id, set `check_transaction_id: false`"
            )
        return ""

    def _by_length(self, request: Request) -> Reply | None:
        unread, reply = self.unread, None
        while len(unread) >= 6:
            size = 6 + int.from_bytes(unread[2:6])  # a protocol id other than 0 makes it huge
            if not FramerSocket.MIN_SIZE <= size <= FramerSocket.MAX_SIZE:
                raise Garbled(self._misfit(request, reply))
            ours = reply is None and self._is_ours(unread)
            if ours and len(unread) >= 8 and unread[7] == request.function | EXCEPTION:
                size = 9 if size != 9 and len(unread) == 9 else max(size, 9)  # no value hangs on this length
            if len(unread) < size:
                break
            frame = bytes(unread[:size])
            del unread[:size]
            if ours:
                reply = self.reply_in(frame, request)
            elif frame[7] & ~EXCEPTION == request.function:
                self._stranger_at = self._transaction
        if reply is not None and 0 < len(unread) < 6:
            raise Garbled(self._misfit(request, reply))
        return reply

    def _by_content(self, request: Request) -> Reply | None:
        """Finds the header, and takes the size from the function. What is before and after it is thrown away."""
        unread = self.unread
        del unread[:-MAX_NOISE]
        for at in range(len(unread) - 8):
            frame = unread[at:]
            if frame[2:5] != b"\0\0\0" or frame[7] & ~EXCEPTION != request.function or not self._is_ours(frame):
                continue
            size = 9 if frame[7] & EXCEPTION else self._size if request.writes else 9 + frame[8]
            if len(frame) < size:
                return None
            unread.clear()
            return self.reply_in(bytes(frame[:size]), request)
        return None

    def _is_ours(self, frame: bytearray) -> bool:
        return frame[:2] == self._head[:2] or not self._checks.transaction_id

    def reply_in(self, frame: bytes, request: Request) -> Reply:
        head, body = self._checks.reply_head(request), frame[6:]
        if body[0] != head[0]:
            raise Garbled(wrong_unit(body[0]))
        if body[1] == request.function | EXCEPTION:
            return body[2]
        if head.startswith(body[: len(head)]):
            if len(body) == len(head) + request.data_size:
                return body[len(head) :]
            said, due = len(body), len(head) + request.data_size
            raise Garbled(f"it has the wrong length, {said} in place of {due}, or a pad byte; {ACCEPT_LENGTH}")
        if not request.writes and body.startswith(head[:2]) and len(body) > 2:
            if body[2] < request.data_size:
                raise Garbled(
                    f"it has {body[2]} bytes of data in place of {request.data_size}; try a lower `max_block`"
                )
            if self._checks.length:
                raise Garbled(surplus(body[2], request))
            return body[3 : 3 + request.data_size]
        raise Garbled(f"it starts with {body[:8].hex(' ')} in place of {head.hex(' ')}")

    def _misfit(self, request: Request, reply: Reply | None) -> str:
        unread = self.unread
        if reply is not None:
            return f"the pad bytes {unread[:8].hex(' ')} follow it; {ACCEPT_LENGTH}"
        if (at := unread.find(self._head[:4])) > 0:
            return f"the pad bytes {unread[:at][:8].hex(' ')} come before it; {ACCEPT_LENGTH}"
        if at == 0 and not unread[4]:
            return f"it has the wrong length in its header, {unread[5]}; {ACCEPT_LENGTH}"
        cure = "ascii" if unread.startswith(b":") else "rtu"
        return f"{unread[:8].hex(' ')} is not Modbus TCP; a serial converter may need `framing: {cure}`"
