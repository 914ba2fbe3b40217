"""The record of who did what."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

log = logging.getLogger("ringway.audit")
log.setLevel(logging.INFO)  # whatever the level of the other logs

_DENIALS_EVERY = 60.0  # seconds
_NAMED = 20  # tags in a line of denials

_Key = tuple[str, str, str, str]  # action, user, via and outcome


def audit(action: str, user: str, via: str, outcome: str, **details: object) -> None:
    """Log a write, a login, a call or a refusal. Pass no secret."""
    log.info("%s", action, extra={"fields": {"user": user, "via": via, "outcome": outcome, **details}})


@dataclass
class _Untold:
    """The refusals since the last line."""

    since: float = -math.inf
    count: int = 0
    tags: dict[str, None] = field(default_factory=dict)


class Denials:
    """One who keeps asking is logged once a minute, with the count of all that was refused since."""

    def __init__(self) -> None:
        self._untold: dict[_Key, _Untold] = defaultdict(_Untold)

    def note(
        self, action: str, user: str, via: str, outcome: str, count: int, tags: Iterable[str], **details: object
    ) -> None:
        untold = self._untold[key := (action, user, via, outcome)]
        untold.count += count
        untold.tags |= {tag[:300]: None for tag in islice(tags, _NAMED - len(untold.tags))}
        if time.monotonic() >= untold.since + _DENIALS_EVERY:
            self._tell(key, details)

    def flush(self, **details: object) -> None:
        """Log those that no line has counted yet."""
        for key in [key for key, untold in self._untold.items() if untold.count]:
            self._tell(key, details)

    def _tell(self, key: _Key, details: dict[str, object]) -> None:
        untold, self._untold[key] = self._untold[key], _Untold(time.monotonic())
        action, user, via, outcome = key
        audit(action, user, via, outcome, **details, count=untold.count, tags=list(untold.tags))
