"""Which scan group makes the next request, and whether all of them fit. No I/O.

The fastest group that is due goes first. But a group that has waited for its share of its own period gets one request
in between, so that under overload all slow down and none stops.
"""

import math
from collections.abc import Sequence

from pipeline.model.settings import duration_text
from workers.engine.group import Group

EARLY = 0.001  # timers have a resolution of a millisecond
_LONGEST_WAIT = 1.0
_HEADROOM = 1.1  # for writes, and for replies that are slower than usual


def next_due(due: float, period: float, now: float) -> tuple[float, int]:
    """The next tick on the grid of `due`, so that polls do not drift, and how many ticks are skipped."""
    missed = max(0, int((now - due) / period))
    return due + (missed + 1) * period, missed


def choose(groups: Sequence[Group], now: float) -> Group | None:
    """`groups` has the fastest first."""
    if len(groups) == 1:
        return groups[0] if groups[0].due - now <= EARLY else None
    due = [group for group in groups if group.due - now <= EARLY]
    if len(due) < 2:
        return due[0] if due else None
    most_urgent = min(due, key=_end_of_patience)
    return most_urgent if _end_of_patience(most_urgent) <= now else due[0]


def chosen_until(groups: Sequence[Group], chosen: Group) -> float:
    """The earliest time at which `choose` may turn from this group to another."""
    others = (group for group in groups if group is not chosen)
    return min(group.due - EARLY if group.period < chosen.period else _end_of_patience(group) for group in others)


def _end_of_patience(group: Group) -> float:
    return max(group.due, group.served_at) + min(group.period / max(group.size, group.made), _LONGEST_WAIT)


def overload(groups: Sequence[Group]) -> str:
    """Empty if the groups fit. Each is judged by the quickest of its last passes, so that a lost reply is no cause."""
    load = sum(min(group.busy_times, default=0.0) / group.period for group in groups)
    if load <= 1:
        return ""
    rates = ", ".join(
        f"{duration_text(_rounded_up(group.period * load * _HEADROOM))} in place of {duration_text(group.period)}"
        for group in groups
    )
    return f"its polls need {load:.0%} of the time, so they come late. They would fit with a `poll` of {rates}"


def _rounded_up(seconds: float) -> float:
    """To two digits."""
    step = 10.0 ** (math.floor(math.log10(seconds)) - 1)
    return math.ceil(seconds / step) * step
