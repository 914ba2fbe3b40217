"""When one link writes, and what it makes of the answer. No I/O; times are of the monotonic clock.

- There is no queue. What is written is the expression's value at that moment, so an old value never follows a new one.
- A value is written once, and again only when its target has been away, or `repeat` says so.
- A refusal proves that nothing was written, so the value may be tried again. An unknown outcome proves nothing: the
  value is written again only if a later reading shows that the target does not hold it.
"""

import math
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from pipeline.config.sections.links import LinkSettings
from pipeline.expressions import Plain
from pipeline.model import status
from pipeline.model.coerce import Refused, coerce, unscale
from pipeline.model.tag import TagSpec
from pipeline.model.types import DataType, Value, element_type
from pipeline.runtime.tasks import Backoff

_ABOUT_THE_VALUE = (status.BAD_OUT_OF_RANGE, status.BAD_TYPE_MISMATCH)  # so it would only be refused again


class State(StrEnum):
    OK = "ok"
    WAITING = "waiting"
    DISABLED = "disabled"
    NO_VALUE = "no_value"
    TARGET_AWAY = "target_away"
    REFUSED = "refused"
    UNKNOWN = "unknown"


class Fitted(NamedTuple):
    value: Value  # for the write router
    raw: Value  # as the target will hold it. Values that differ only before rounding are one value


def fit(value: Plain, code: int, spec: TagSpec) -> Fitted:
    """Rounds as a calculated tag of that type does, and never clamps. Raises Refused."""
    data_type = element_type(code)
    if data_type is DataType.BOOL and isinstance(value, int):
        value = bool(value)
    elif not isinstance(value, str) and data_type not in (DataType.BOOL, DataType.STRING):
        value = float(value) if data_type.is_float else round(value)
    raw = served = coerce(value, code, spec)
    if spec.scaled and spec.type is not DataType.UNKNOWN:
        raw, data_type = unscale(served, spec.raw_code, spec), spec.type
    return Fitted(served, float(np.float32(raw)) if data_type is DataType.FLOAT32 else raw)


class Link:
    def __init__(self, settings: LinkSettings) -> None:
        self.settings = settings
        self.state, self.reason = State.WAITING, ""
        self.writes = 0
        self.due = math.inf  # when to look again, though no tag has changed
        self._sent: Value | None = None
        self._outcome: int | None = None
        self._answered = self._again = -math.inf
        self._returned = True
        self._backoff = Backoff(1.0, 60.0)

    def hold(self, state: State, reason: str) -> None:
        self.state, self.reason, self.due = state, reason, math.inf

    def lose_target(self) -> None:
        self._returned = True

    @property
    def in_doubt(self) -> bool:
        """Whether the last write got no answer. Only then does it matter what the target holds."""
        return self._outcome == status.BAD_TIMEOUT

    def wants_to_write(self, raw: Value, held: Value | None, now: float) -> bool:
        """`held` is the target's own raw value, if that is Good."""
        if self.in_doubt and held == self._sent:
            self._outcome, self._returned = status.GOOD, False
        if raw != self._sent or self._returned:
            due = -math.inf
        elif self.in_doubt and held is None:
            due = self._repeat_at()
        else:
            due = self._repeat_at() if self._outcome == status.GOOD else min(self._again, self._repeat_at())
        self.due = max(due, self._answered + self.settings.min_interval)
        if self._returned:
            self.state, self.reason = State.WAITING, ""
        elif raw == self._sent or self.state is not State.OK:
            self._tell_outcome(raw == self._sent)
        return now >= self.due

    def sending(self, raw: Value) -> None:
        if raw != self._sent or self._returned:
            self._backoff.reset()
        self._sent, self._returned, self._outcome, self.due = raw, False, None, math.inf

    def answered(self, code: int, now: float, read_within: float) -> None:
        """`read_within`: the seconds by which the target will have been read again, or its device given up."""
        self._outcome, self._answered = status.GOOD if status.is_good(code) else code, now
        self.writes += 1
        if status.is_good(code):
            self._backoff.reset()
        elif code in _ABOUT_THE_VALUE:
            self._again = math.inf
        else:
            self._again = now + self._backoff.next() + (read_within if code == status.BAD_TIMEOUT else 0)
        self._tell_outcome(is_current=True)

    def _repeat_at(self) -> float:
        return self._answered + (self.settings.repeat or math.inf)

    def _tell_outcome(self, is_current: bool) -> None:
        if self._outcome == status.GOOD:
            self.state, self.reason = State.OK if is_current else State.WAITING, ""
        elif self._outcome == status.BAD_TIMEOUT:
            self.state, self.reason = State.UNKNOWN, "the last write got no answer"
        elif self._outcome is not None:
            self.state, self.reason = State.REFUSED, f"the last write was refused with {status.name_of(self._outcome)}"


def refusal_text(refusal: Refused) -> str:
    """Without the value, or the status tag would change with each."""
    limit = "range or limits" if refusal.status == status.BAD_OUT_OF_RANGE else "type"
    return f"the value does not fit the target's {limit}"
