"""Modbus TCP reads that follow each other with no turn of a coroutine: each leaves as the one before it is answered.

A run knows only the reply that is exactly right and comes in one piece. Anything else ends it, and so does its last
reply. The line then deals with that as with the reply to any single request. No I/O.
"""

import struct
from collections.abc import Iterator, Sequence
from time import monotonic, time_ns

from pipeline.model.driver import Scan
from workers.modbus.framing import LAST_TRANSACTION
from workers.modbus.requests import Request

_HEAD = 9  # bytes of a read's reply before its data
_STEP = struct.Struct("10s7sH")  # the request and the reply's head, each after the transaction id; the reply's size


class Script:
    """The reads of a pass. What a run needs lies in one piece, since the processor's cache is cold at each poll."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = requests
        self.steps = b"".join(
            _STEP.pack(request.tcp_tail, request.tcp_reply_head, _HEAD + request.data_size) for request in requests
        )


class Run:
    """Starts at the read `first` of a script, and goes on until `scan.run_until` at the latest."""

    __slots__ = ("_first", "_head", "_scan", "_script", "_size", "_steps", "replies", "sent_at", "times", "transaction")

    def __init__(self, script: Script, first: int, scan: Scan) -> None:
        self._script, self._first, self._scan = script, first, scan
        self.replies: list[bytes] = []
        self.times: list[int] = []  # the `time_ns` of each reply

    @property
    def request(self) -> Request:
        """The one that is under way."""
        return self._script.requests[self._first + len(self.replies)]

    def begin(self, transaction: int) -> None:
        """The first read has left with this id."""
        steps = memoryview(self._script.steps)[self._first * _STEP.size :]
        self._steps: Iterator[tuple[bytes, bytes, int]] = _STEP.iter_unpack(steps)
        _, head, self._size = next(self._steps)
        self.transaction, self._head = transaction, transaction.to_bytes(2) + head

    def next_frame(self, data: bytes) -> bytes | None:
        """Takes the data as a reply, and gives the frame to send at once. After None, the run is over."""
        now = monotonic()
        if len(data) == self._size and data.startswith(self._head) and now < self._scan.run_until:
            for tail, head, self._size in self._steps:  # noqa: B020
                self.replies.append(data[_HEAD:])
                self.times.append(time_ns())
                self.sent_at = now
                self.transaction = number = self.transaction % LAST_TRANSACTION + 1
                transaction = number.to_bytes(2)
                self._head = transaction + head
                return transaction + tail
        return None
