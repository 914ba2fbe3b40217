"""The one space of names that tags, calculated tags and aliases share."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pipeline.config.report import Line, Report, shown, suggest
from pipeline.config.tag_keys import name_fault
from pipeline.config.tag_list import MAX_TAGS, Listed
from pipeline.model.device import DIAGNOSTIC_TAGS
from pipeline.model.packed_tags import names_of
from pipeline.model.tag import Tag

_MAX_SUGGESTIONS = 20  # each searches every name


class TagLookup(Mapping[str, Tag]):
    """A mapping whose own method is `get`, since a miss is common and an exception slow."""

    def __getitem__(self, name: str) -> Tag:
        if (tag := self.get(name)) is None:
            raise KeyError(name)
        return tag


class _AllTags(TagLookup):
    """By full name and by alias. A device's list stays whole, so like devices share one index of its names."""

    def __init__(self, aliases: dict[str, str]) -> None:
        self.single: dict[str, Tag] = {}
        self.lists: dict[str, list[tuple[Listed, Report]]] = {}  # by device, of which none is a part of another
        self._aliases = aliases
        self._rows: dict[int, tuple[Listed, dict[str, int]]] = {}  # by the id of a list, once a name was sought in it

    def rows(self, listed: Listed) -> dict[str, int]:
        if id(listed) not in self._rows:
            self._rows[id(listed)] = listed, {name: row for row, name in enumerate(names_of(listed.tags))}
        return self._rows[id(listed)][1]

    def in_list(self, name: str) -> tuple[Listed, Report, int] | None:
        dot = -1
        while (dot := name.find(".", dot + 1, 1000)) >= 0:
            for listed, report in self.lists.get(name[:dot], ()):
                if (row := self.rows(listed).get(name[dot + 1 :])) is not None:
                    return listed, report, row
        return None

    def get(self, name: str, default: Any = None) -> Any:
        name = self._aliases.get(name, name)
        if tag := self.single.get(name):
            return tag
        return found[0].tags[found[2]] if (found := self.in_list(name)) else default

    def __contains__(self, name: Any) -> bool:
        return name in self.single or name in self._aliases or self.in_list(name) is not None

    def __iter__(self) -> Iterator[str]:
        for device, lists in self.lists.items():
            for listed, _ in lists:
                yield from map(f"{device}.".__add__, self.rows(listed))
        yield from self.single
        yield from self._aliases

    def __len__(self) -> int:
        in_lists = sum(len(listed.tags) for lists in self.lists.values() for listed, _ in lists)
        return in_lists + len(self.single) + len(self._aliases)


class Names:
    def __init__(self) -> None:
        self.aliases: dict[str, str] = {}
        self.tags = _AllTags(self.aliases)
        self._places: dict[str, tuple[Report, Line]] = {}  # of single tags and aliases, but not of diagnostic tags
        self._heads: set[str] = set()  # what stands before the first dot of those
        self._count = 0  # of the tags that users listed
        self._unknown_targets = 0

    def add_diagnostics(self, device: str, report: Report, line: Line) -> None:
        for tag in DIAGNOSTIC_TAGS:
            name = f"{device}.{tag.name}"
            if self._is_free(name, report, line):
                self.tags.single[name] = tag

    def add_tag(self, name: str, tag: Tag, report: Report, line: Line, device: str = "") -> bool:
        """A message leaves out `device`, so that a template's mistake reads the same for each of its devices."""
        if not self._is_free(name, report, line, device):
            return False
        if self._count >= MAX_TAGS:
            report.stop(line, f"too many tags: the limit is {MAX_TAGS:,} in a gateway")
        self._count += 1
        self.tags.single[name] = tag
        self._note(name, report, line)
        return True

    def add_tags(self, device: str, listed: Listed, report: Report, is_inherited: bool) -> Sequence[Tag]:
        """As `add_tag` for each, but at once if none is refused. Returns those that were added."""
        if listed.has_clashes or self._count + len(listed.tags) > MAX_TAGS or self._takes_any(device, listed):
            pairs, scope = zip(listed.tags, listed.lines, strict=True), device if is_inherited else ""
            return [tag for tag, line in pairs if self.add_tag(f"{device}.{tag.name}", tag, report, line, scope)]
        self._count += len(listed.tags)
        self.tags.lists.setdefault(device, []).append((listed, report))
        return listed.tags

    def add_alias(self, alias: str, target: str, report: Report, line: Line, is_tag: bool = False) -> None:
        """`is_tag`: the target is known to be one."""
        if len(self.aliases) >= MAX_TAGS:
            report.stop(line, f"too many aliases: the limit is {MAX_TAGS:,}")
        if fault := name_fault(alias, "/") or ("" if is_tag else self._target_fault(target)):
            report.add(line, f"alias {shown(alias)}: {fault}")
        elif self._is_free(alias, report, line):
            self.aliases[alias] = target
            self._note(alias, report, line)

    def line_of(self, name: str) -> Line:
        return place[1] if (place := self._place(name)) else 0

    def _note(self, name: str, report: Report, line: Line) -> None:
        self._places[name] = report, line
        if "." in name:
            self._heads.add(name.partition(".")[0])

    def _place(self, name: str) -> tuple[Report, Line] | None:
        if found := self.tags.in_list(name):
            return found[1], found[0].lines[found[2]]
        return self._places.get(name)

    def _takes_any(self, device: str, listed: Listed) -> bool:
        rows = self.tags.rows
        if any(not rows(other).keys().isdisjoint(rows(listed).keys()) for other, _ in self.tags.lists.get(device, ())):
            return True
        may = device.partition(".")[0] in self._heads
        return may and not self._places.keys().isdisjoint(map(f"{device}.".__add__, names_of(listed.tags)))

    def _target_fault(self, target: str) -> str:
        if target in self.aliases:
            return f"{shown(target)} is an alias too; name its tag, {shown(self.aliases[target])}"
        if target in self.tags:
            return ""
        self._unknown_targets += 1
        alike: list[str] = []
        if self._unknown_targets <= _MAX_SUGGESTIONS:
            device, _, tag = target.partition(".")
            alike = [name for name in self.tags if name.endswith(tag or device)][:100]
            alike += [name for name in self.tags if name.startswith(device)]
        return f"there is no tag {shown(target)}{suggest(target, alike, 'write it as device.tag')}"

    def _is_free(self, name: str, report: Report, line: Line, device: str = "") -> bool:
        if name not in self.tags:
            return True
        short = shown(name.removeprefix(f"{device}.") if device else name)
        if place := self._place(name):
            first, first_line = place
            cure = "rename one" if first.file == report.file else "rename one, or give the YAML tag no address to amend"
            report.add(line, f"duplicate name {short}, first at {first.place(first_line)}; {cure}")
        else:
            report.add(line, f"{short} is one of the device's own status tags; choose another name")
        return False
