"""Carries a child's log records and spans to the supervisor over faster-fifo.

Its mutex is not robust: a child killed inside `put` leaves the queue locked for ever. So each start of a child gets a
fresh queue, which the supervisor reads on a thread of its own that nothing waits for.
"""

import ctypes
import logging
import pickle
import queue
import threading
from collections.abc import Callable
from typing import Any

import faster_fifo

from pipeline.ring.memory import create_segment, map_segment

_STATE = 4096
_CAPACITY = 4 * 2**20
_LONGEST_MESSAGE = 16_000


class RecordQueue:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._closed = False
        memory = map_segment(fd)
        # The library can only share its own memory through multiprocessing, so we point it at our segment.
        self._queue = faster_fifo.Queue(1, dumps=pickle.dumps)
        self._queue.queue_obj_buffer = (ctypes.c_ubyte * _STATE).from_buffer(memory)
        self._queue.shared_memory = (ctypes.c_ubyte * _CAPACITY).from_buffer(memory, _STATE)
        self._queue.max_bytes_to_read = 2**16

    @classmethod
    def create(cls) -> "RecordQueue":
        records, fresh = cls(create_segment("records", _STATE + _CAPACITY)), faster_fifo.Queue(_CAPACITY)
        ctypes.memmove(records._queue.queue_obj_buffer, fresh.queue_obj_buffer, len(fresh.queue_obj_buffer))
        return records

    def put(self, kind: str, record: object) -> bool:
        try:
            self._queue.put((kind, record), block=False)
        except queue.Full:
            return False
        return True

    def follow(self, receive: Callable[[str, Any], None]) -> None:
        """Call `receive` on a new thread with each record, until the queue is closed and empty."""
        threading.Thread(target=self._read, args=(receive,), name="records", daemon=True).start()

    def close(self) -> None:
        self._closed = True

    @property
    def empty(self) -> bool:
        return bool(self._queue.empty())  # takes no lock

    def _read(self, receive: Callable[[str, Any], None]) -> None:
        while not (self._closed and self.empty):
            try:
                records = self._queue.get_many(timeout=10.0)
            except queue.Empty:
                continue
            for kind, record in records:
                receive(kind, record)


class RecordHandler(logging.Handler):
    """Sends records as the arguments of `logging.makeLogRecord`. It never waits, and owns up to what it lost."""

    def __init__(self, records: RecordQueue) -> None:
        super().__init__()
        self._records = records
        self._lost = 0

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if self._lost and self._send(__name__, logging.ERROR, f"{self._lost} log records were lost", {}):
                self._lost = 0
            fields = getattr(record, "fields", {})
            self._lost += not self._send(record.name, record.levelno, self.format(record), fields, record.created)
        except Exception:
            self.handleError(record)

    def _send(self, name: str, level: int, message: str, fields: object, created: float | None = None) -> bool:
        record = {"name": name, "levelno": level, "levelname": logging.getLevelName(level), "fields": fields}
        record |= {"msg": message[:_LONGEST_MESSAGE]} | ({"created": created} if created else {})
        return self._records.put("log", record)
