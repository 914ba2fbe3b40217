"""The nested data types of a PLC program."""

from collections.abc import Iterable
from itertools import product
from math import prod
from typing import NamedTuple

MAX_NESTING = 32


class Leaf(NamedTuple):
    keys: dict[str, str]  # tag keys
    size: int = 0  # bytes, where they matter; 0 for a bit
    refusal: str = ""  # why it cannot be imported

    @property
    def is_text(self) -> bool:
        return self.keys.get("type") in ("string", "wstring")


class Member(NamedTuple):
    name: str
    type: "Leaf | Struct"
    dimensions: tuple[range, ...] = ()
    description: str = ""
    line: int = 0
    may_write: bool = True

    @property
    def is_row(self) -> bool:
        """Whether its last dimension becomes one array tag. Structures and strings are listed one by one."""
        return bool(self.dimensions) and isinstance(self.type, Leaf) and not self.type.is_text

    @property
    def listed(self) -> tuple[range, ...]:
        return self.dimensions[:-1] if self.is_row else self.dimensions

    @property
    def tag_count(self) -> int:
        each = self.type.tag_count if isinstance(self.type, Struct) else 1
        return each * prod(map(len, self.listed)) if self.dimensions else each

    def keys(self) -> dict[str, str]:
        assert isinstance(self.type, Leaf)
        keys = self.type.keys
        return {**keys, "type": f"{keys['type']}[{len(self.dimensions[-1])}]"} if self.is_row else keys

    def indexes(self) -> Iterable[str]:
        """For each listed element, its indexes joined by commas. One empty text if there is no list."""
        return (",".join(map(str, index)) for index in product(*self.listed)) if self.dimensions else ("",)


class Struct:
    def __init__(self, members: Iterable[Member]) -> None:
        self.members = list(members)
        self.tag_count: int = max(1, sum(member.tag_count for member in self.members))  # an empty one still takes work
        inner = (member.type.depth for member in self.members if isinstance(member.type, Struct))
        self.depth: int = 1 + max(inner, default=0)


def indexed(name: str, indexes: str) -> str:
    return f"{name}[{indexes}]" if indexes else name
