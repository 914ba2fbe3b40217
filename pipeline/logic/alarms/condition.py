"""The states of one alarm, and what operators can do to them. No I/O and no clock."""

import os
from dataclasses import dataclass, fields
from enum import StrEnum
from operator import attrgetter
from typing import Any

from pipeline.config.sections.alarms import AlarmSettings
from pipeline.model import status
from pipeline.model.access import Identity, Role
from pipeline.model.records import AlarmEvent
from pipeline.model.status import BAD_OUT_OF_RANGE

FAULT = BAD_OUT_OF_RANGE  # the quality of an alarm whose expression has no value, as with a NaN
MAX_COMMENT = 4096  # characters
# The changes that only an operator makes. A shelf also ends by itself.
BY_OPERATORS = ("acknowledged", "confirmed", "commented", "shelved", "disabled", "enabled")
_LIMIT_NAMES = {-2: "low_low", -1: "low", 1: "high", 2: "high_high"}


class Shelving(StrEnum):
    UNSHELVED = "unshelved"
    TIMED = "timed"
    ONE_SHOT = "one_shot"


class Refusal(Exception):
    """Its text is the name of an OPC UA status code."""


def may(identity: Identity, role: Role, tags: list[str]) -> bool:
    """An alarm tells of every tag that it watches or quotes, so it takes the right to all of them."""
    unlimited = not (identity.patterns or identity.write_patterns)
    return identity.role >= role and (unlimited or all(identity.may(role, name) for name in tags))


@dataclass(slots=True, eq=False)
class Condition:
    name: str
    kind: str  # "scripted", "limit" or "cnc"
    settings: AlarmSettings
    tags: list[str]  # full names; the first is the source
    # The rest is what a restart keeps.
    level: int = 0  # of the cause, from -2 (low_low) to 2 (high_high); followed even while disabled
    enabled: bool = True
    acknowledged: bool = True
    confirmed: bool = True
    shelving: str = Shelving.UNSHELVED
    shelved_until: int | None = None  # times are nanoseconds since 1970
    severity: int = 1
    last_severity: int = 1
    message: str = ""
    quality: int = status.BAD_WAITING_FOR_INITIAL_DATA
    comment: str = ""
    user: str = ""
    change: str = ""
    time: int = 0
    raised_time: int | None = None
    # The first half is new each time the alarm is raised, so that nobody acknowledges what they have not seen.
    event_id: str = ""

    @property
    def active(self) -> bool:
        return self.enabled and self.level != 0

    @property
    def retain(self) -> bool:
        """Whether it belongs in an operator's list."""
        return self.active or not self.acknowledged or (self.settings.confirm and not self.confirmed)

    @property
    def at_rest(self) -> bool:
        return not self.retain and self.enabled and self.shelving == Shelving.UNSHELVED

    def saved(self) -> dict[str, Any]:
        return dict(zip(SAVED, _saved_values(self), strict=True))

    def event(self) -> AlarmEvent:
        active, settings = self.active, self.settings
        event = {
            "alarm": self.name,
            "kind": self.kind,
            "source": self.tags[0],
            "tags": self.tags,
            **self.saved(),
            "shelving": str(self.shelving),  # or each process that is sent it imports this module
            "active": active,
            "retain": self.retain,
            "limit": _LIMIT_NAMES[self.level] if active and self.kind == "limit" else None,
            "limits": settings.limits,
            "max_shelve": settings.max_shelve,
        }
        del event["level"]
        return event

    def stamp(self, change: str, time: int) -> None:
        """Make the present state a new event."""
        raised = change == "raised"
        self.change, self.time = change, time
        self.raised_time = time if raised else self.raised_time
        fresh = os.urandom(16).hex()
        self.event_id = self.event_id[:16] + fresh[16:] if self.event_id and not raised else fresh

    def move(self, level: int, message: str) -> str | None:
        """Follow the cause. Returns the change to tell of, if any."""
        before, self.level = self.level, level
        if level:
            self.message = message
            self.grade()
        if level == before or not self.enabled:
            return None
        if not level:
            if self.shelving == Shelving.ONE_SHOT:
                self.unshelve()
            return "cleared"
        if level * before > 0 and abs(level) < abs(before):
            return "eased"
        self.acknowledged, self.confirmed = False, True
        return "raised"

    def acknowledge(self, event_id: str, comment: str | None) -> str:
        self._check(event_id, comment)
        _refuse_if(self.acknowledged, "BadConditionBranchAlreadyAcked")
        self.acknowledged, self.confirmed = True, False
        self.comment = comment or self.comment
        return "acknowledged"

    def confirm(self, event_id: str, comment: str | None) -> str:
        self._check(event_id, comment)
        _refuse_if(self.confirmed, "BadConditionBranchAlreadyConfirmed")
        self.confirmed = True
        self.comment = comment or self.comment
        return "confirmed"

    def add_comment(self, event_id: str, comment: str | None) -> str:
        self._check(event_id, comment)
        self.comment = comment or ""
        return "commented"

    def disable(self) -> str:
        _refuse_if(not self.enabled, "BadConditionAlreadyDisabled")
        self.enabled, self.acknowledged, self.confirmed = False, True, True
        return "disabled"

    def enable(self) -> str:
        _refuse_if(self.enabled, "BadConditionAlreadyEnabled")
        self.enabled = True
        level, self.level = self.level, 0
        return self.move(level, self.message) or "enabled"

    def shelve(self, now: int, seconds: float | None = None) -> str:
        """With no time, until the alarm next clears."""
        shelving = Shelving.ONE_SHOT if seconds is None else Shelving.TIMED
        seconds = self.settings.max_shelve if seconds is None else seconds
        _refuse_if(not self.enabled, "BadConditionDisabled")
        _refuse_if(self.shelving == shelving, "BadConditionAlreadyShelved")
        _refuse_if(not 0 < seconds <= self.settings.max_shelve, "BadShelvingTimeOutOfRange")
        self.shelving, self.shelved_until = shelving, now + int(seconds * 1e9)
        return "shelved"

    def unshelve(self) -> str:
        _refuse_if(self.shelving == Shelving.UNSHELVED, "BadConditionNotShelved")
        self.shelving, self.shelved_until = Shelving.UNSHELVED, None
        return "unshelved"

    def grade(self) -> None:
        severity = (abs(self.level) == 2 and self.settings.outer_severity) or self.settings.severity
        if severity != self.severity:
            self.last_severity, self.severity = self.severity, severity

    def _check(self, event_id: str, comment: str | None) -> None:
        _refuse_if(not self.enabled, "BadConditionDisabled")
        _refuse_if(len(event_id) != 32 or event_id[:16] != self.event_id[:16], "BadEventIdUnknown")
        _refuse_if(len(comment or "") > MAX_COMMENT, "BadInvalidArgument")


SAVED = [field.name for field in fields(Condition)][4:]
_saved_values = attrgetter(*SAVED)


def _refuse_if(wrong: bool, code: str) -> None:
    if wrong:
        raise Refusal(code)
