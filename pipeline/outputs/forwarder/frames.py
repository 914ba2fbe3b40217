"""What crosses to and from the forwarder process. No I/O.

A message of any size crosses as one frame or several, so the ring can be small. Values are in the form in which workers
send them, and carry a part of their layout's id: a new forwarder takes up the ring where the last one stopped.
"""

from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from pipeline.config.sections.spool import SpoolSettings
from pipeline.model.access import Identity
from pipeline.model.output import OutputSettings
from pipeline.ring.ring import Frame, RingPair

_STREAM_BYTES, _WRITES_BYTES = 2**21, 2**20
_PIECE = 2**18
_NOT_FIRST, _NOT_LAST = 0x100, 0x200
LAYOUT_BITS = 0xFFFF_FFFF


class Setup(NamedTuple):
    """What the supervisor tells the forwarder."""

    gateway: str
    state_dir: Path
    spool: SpoolSettings
    outputs: Mapping[str, OutputSettings]


class Kind(IntEnum):
    VALUES = 1  # these two as in `pipeline.ring.frames`
    TIMED_VALUES = 2
    LAYOUT = 3
    MESSAGE = 4  # pickled: a gap, a list of alarm events, or one of those below


class Opened(NamedTuple):
    """All that a forwarder needs follows: the layout, the current values and the alarms. `Caught` ends it."""

    new_publisher: bool
    on_request: bool  # nothing was lost here, so values that the forwarder already has are no news


class Caught(NamedTuple):
    pass


class Closed(NamedTuple):
    """The publisher has stopped, or has no output left."""


class Write(NamedTuple):
    request: int
    identity: Identity
    writes: Sequence[tuple[str, object]]
    asked: float


class Written(NamedTuple):
    request: int
    statuses: list[int]


class Piece(NamedTuple):
    """The arguments of `Producer.push`."""

    kind: int
    layout: int
    parts: Sequence[bytes | memoryview]
    values: int


def create_rings() -> RingPair:
    """The forwarder takes the place of a worker, but values and commands go the other way."""
    return RingPair.create(_STREAM_BYTES, _WRITES_BYTES)


def pieces(kind: int, layout: int, parts: Sequence[bytes | memoryview], values: int) -> Iterator[Piece]:
    if sum(map(len, parts)) <= _PIECE:
        yield Piece(kind, layout, parts, values)
        return
    whole = memoryview(b"".join(parts))
    for start in range(0, len(whole), _PIECE):
        is_last = start + _PIECE >= len(whole)
        flags = _NOT_FIRST * bool(start) | _NOT_LAST * (not is_last)
        yield Piece(kind | flags, layout, [whole[start : start + _PIECE]], values * is_last)


class Joiner:
    """Drops a message whose first or last pieces a dead process took with it."""

    def __init__(self) -> None:
        self._begun: list[bytes] = []

    def join(self, frame: Frame) -> Frame | None:
        if not frame.kind & _NOT_FIRST:
            self._begun = []
        elif not self._begun:
            return None
        if frame.kind & _NOT_LAST:
            self._begun.append(frame.payload)
            return None
        if not self._begun:
            return frame
        payload, self._begun = b"".join([*self._begun, frame.payload]), []
        return frame._replace(kind=frame.kind & ~_NOT_FIRST, payload=payload)
