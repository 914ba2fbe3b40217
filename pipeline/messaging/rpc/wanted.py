"""Which tags a subscription asks for, by name, by alias and by pattern. No I/O."""

from collections.abc import Callable, Mapping

from pipeline.messaging.dirty_tags import tag_filter
from pipeline.model.access import Identity, Role
from pipeline.model.table import TagTable


class Wanted:
    def __init__(
        self, table: TagTable, identity: Identity, patterns: list[str], names: list[str], own_names: list[str]
    ) -> None:
        """`own_names` are those of the tags behind `names`."""
        self.has_patterns = bool(patterns)
        self._table, self._identity, self._names = table, identity, names
        self._passes = tag_filter(patterns, own_names)

    @property
    def test(self) -> Callable[[str], object]:
        """Of a tag's name or an alias."""
        return self._passes_with_rights if self._identity.patterns else self._passes

    def is_misled_by(self, moved: Mapping[str, str]) -> bool:
        """Whether it took a tag for the sake of one of these aliases. Each comes with the tag that it has left."""
        if not moved.keys().isdisjoint(self._names):
            return True
        left = (moved[alias] for alias in filter(self._passes, moved)) if self.has_patterns else ()
        return any(not self._passes(name) and self._identity.may(Role.READ, name) for name in left)

    def _passes_with_rights(self, name: str) -> object:
        return self._passes(name) and self._identity.may(Role.READ, self._table.own_name(name))


def moved_aliases(before: Mapping[str, str], after: Mapping[str, str], table: TagTable) -> dict[str, str]:
    """With the tag that each has left. One that went with its tag is none of them, since that tag turns Bad."""
    changed = () if before == after else before.items() - after.items()
    return {alias: name for alias, name in changed if alias in table.slot_of or name in table.slot_of}
