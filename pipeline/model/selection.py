"""Which tags a list of patterns picks, and under which name."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from pipeline.model.access import any_of, matcher, pattern_regex
from pipeline.model.device import DIAGNOSTIC_TAGS
from pipeline.model.records import TagList
from pipeline.model.types import Mask, Objects

_NO_DIAGNOSTIC = "".join(rf"(?<!\.{re.escape(tag.name)})" for tag in DIAGNOSTIC_TAGS)  # at the end of a name
_STEP = 10_000  # names; one long call would keep the interpreter from the publisher's loop


def is_wild(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern


def name_test(*patterns: str) -> Callable[[str], object]:
    """Whether any matches. A device's status tags pass only a pattern that has `_status` in it."""
    regexes: dict[bool, list[str]] = {False: [], True: []}
    for pattern in patterns:
        regexes[is_wild(pattern) and "_status" not in pattern].append(pattern_regex(pattern))
    guarded = "|".join(regexes[True])  # together, since the guard is most of what there is to compile
    return any_of([*regexes[False], f"(?:{guarded}){_NO_DIAGNOSTIC}"] if guarded else regexes[False])


def select(tags: TagList, patterns: Sequence[str], exclude: Sequence[str] = ()) -> Objects:
    """By slot, the name or alias that matched, or empty.

    The first pattern that matches decides, and within it a tag's own name comes before its aliases. A tag is left out
    if any of its names is excluded.
    """
    own = np.flatnonzero(named(tags.names))
    aliases = np.fromiter(tags.aliases, object), np.fromiter(tags.aliases.values(), np.intp)
    columns = (tags.names[own], own), aliases
    chosen, free = np.full(len(tags), "", object), np.ones(len(tags), np.bool_)
    slot_of: dict[str, int] = {}
    for pattern in patterns:
        if is_wild(pattern):
            for names, slots in columns:
                rows = np.flatnonzero(free[slots])
                rows = rows[_passing(name_test(pattern), names[rows])]
                taken, firsts = np.unique(slots[rows], return_index=True)
                chosen[taken], free[taken] = names[rows[firsts]], False
        else:
            slot_of = slot_of or dict(zip(tags.names[own].tolist(), own.tolist(), strict=True), **tags.aliases)
            if (slot := slot_of.get(pattern)) is not None and free[slot]:
                chosen[slot], free[slot] = pattern, False
    for names, slots in columns if exclude else ():
        rows = np.flatnonzero(~free[slots])
        excluded = slots[rows[_passing(matcher(*exclude), names[rows])]]
        chosen[excluded], free[excluded] = "", True
    return chosen


def pick(patterns: Iterable[str], known: Mapping[str, str]) -> dict[str, str]:
    """The entries of `known`, which has each tag under each of its names, that are asked for.

    An exact name is always taken. A wild pattern adds only the tags that are not taken yet.
    Raises KeyError with a pattern that matches nothing.
    """
    chosen: dict[str, str] = {}
    taken: set[str] = set()
    for pattern in patterns:
        if not is_wild(pattern):
            chosen[pattern] = known[pattern]
            taken.add(known[pattern])
            continue
        matches = name_test(pattern)
        if not (found := [name for name in known if matches(name)]):
            raise KeyError(pattern)
        for name in found:
            if known[name] not in taken:
                chosen[name] = known[name]
                taken.add(known[name])
    return chosen


def _passing(test: Callable[[str], object], names: Objects) -> Mask:
    passed = np.zeros(len(names), np.bool_)
    for start in range(0, len(names), _STEP):
        passed[start : start + _STEP] = np.fromiter(map(test, names[start : start + _STEP].tolist()), np.bool_)
    return passed


def named(names: Objects) -> Mask:
    return names.astype(np.bool_)
