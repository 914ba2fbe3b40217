"""The record of who did what."""

import logging
import math
import time
from collections.abc import Iterable
from itertools import islice

log = logging.getLogger("ringway.audit")
log.setLevel(logging.INFO)  # whatever the level of the other logs

_DENIALS_EVERY = 60.0  # seconds


def audit(action: str, user: str, via: str, outcome: str, **details: object) -> None:
    """Log a write, a login, a call or a refusal. Pass no secret."""
    log.info("%s", action, extra={"fields": {"user": user, "via": via, "outcome": outcome, **details}})


class Denials:
    """One who keeps asking is logged once a minute, with the count of all that was refused since."""

    def __init__(self) -> None:
        # By the arguments of `audit`: when it was last logged, and how many since.
        self._counts: dict[tuple[str, str, str, str], tuple[float, int]] = {}

    def note(
        self, action: str, user: str, via: str, outcome: str, count: int, tags: Iterable[str], **details: object
    ) -> None:
        key, now = (action, user, via, outcome), time.monotonic()
        logged, untold = self._counts.get(key, (-math.inf, 0))
        if now < logged + _DENIALS_EVERY:
            self._counts[key] = logged, untold + count
        else:
            self._counts[key] = now, 0
            shown = [tag[:300] for tag in islice(tags, 20)]
            audit(action, user, via, outcome, **details, count=untold + count, tags=shown)

    def flush(self, **details: object) -> None:
        """Log those that no line has counted yet."""
        counts, self._counts = self._counts, {}
        for (action, user, via, outcome), (_, untold) in counts.items():
            if untold:
                audit(action, user, via, outcome, **details, count=untold)
