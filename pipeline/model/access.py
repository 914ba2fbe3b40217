"""Who is asking, and what they may do."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache


class Role(IntEnum):
    NONE = 0
    READ = 1
    WRITE = 2
    ADMIN = 3


@dataclass(frozen=True)
class Identity:
    name: str
    role: Role
    via: str  # the surface, for the audit log
    patterns: tuple[str, ...] = ()  # if any, only tags whose full name matches one of them exist for this user
    write_patterns: tuple[str, ...] = ()  # if any, the user changes only those of them that match one of these

    def may(self, role: Role, full_name: str) -> bool:
        """Pass a tag's own name, never an alias, so that both have the same rights."""
        if role > Role.READ and self.write_patterns and not matcher(*self.write_patterns)(full_name):
            return False
        return self.role >= role and (not self.patterns or bool(matcher(*self.patterns)(full_name)))

    @property
    def write_limits(self) -> tuple[tuple[str, ...], ...]:
        """Sets of patterns. A tag must match in each for the user to write it."""
        return tuple(patterns for patterns in (self.patterns, self.write_patterns) if patterns)


@lru_cache(maxsize=256)
def matcher(*patterns: str) -> Callable[[str], object]:
    """Tests a name against all at once. `*` and `?` are wildcards, and brackets are not: names hold them."""
    return any_of(map(pattern_regex, patterns))


def pattern_regex(pattern: str) -> str:
    return fnmatch.translate(pattern.replace("[", "[[]"))


def any_of(regexes: Iterable[str]) -> Callable[[str], object]:
    return re.compile("|".join(regexes) or "(?!)").match
