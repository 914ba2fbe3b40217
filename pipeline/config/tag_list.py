"""Tags as one file lists them, and then as a driver completes them for one device."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from typing import Any, NamedTuple, TypeAlias

from pipeline.config.document import Map
from pipeline.config.report import Line, Report, shown
from pipeline.config.tag_keys import Fault, contradictions, name_fault, parse_fields
from pipeline.model.amendments import NOT_NUMBERS, Amendment, Amendments
from pipeline.model.device import DIAGNOSTIC_TAGS
from pipeline.model.driver import Driver
from pipeline.model.settings import DeviceSettings
from pipeline.model.tag import NEVER, Tag, TagSpec
from pipeline.model.types import DataType

MAX_TAGS = 1_000_000  # in a gateway; and as many aliases

Pairs: TypeAlias = tuple[tuple[str, str], ...]


class Written(NamedTuple):
    """A tag's keys as its own row or entry has them."""

    spec: TagSpec
    given: frozenset[str]
    faults: list[Fault]  # of single keys. Whether they agree shows only once they are amended.


class Listed(NamedTuple):
    """The tags of one list, as they are for a device."""

    tags: Sequence[Tag]
    lines: Sequence[Line]
    has_clashes: bool  # whether a name is there twice, or is that of a diagnostic tag
    used: frozenset[int]  # which of the amendments have matched
    warnings: list[tuple[Line, str]]


class SpecPool:
    """Parses and checks each distinct spec of a driver's tags once, and makes like tags share the instance."""

    def __init__(self, driver: Driver[Any]) -> None:
        self.driver = driver
        self._parsed: dict[tuple[Pairs, str], Written] = {}
        self._shared: dict[TagSpec, tuple[TagSpec, list[Fault]]] = {}
        self._by_identity: dict[int, tuple[TagSpec, list[Fault]]] = {}  # hashing a spec is slow

    def written(self, pairs: Pairs, decimal_mark: str) -> Written:
        parsed = self._parsed.get((pairs, decimal_mark))
        if parsed is None:
            given, faults = parse_fields(pairs, self.driver.type_names, decimal_mark)
            spec = self.share(TagSpec(**given))[0]
            parsed = self._parsed[pairs, decimal_mark] = Written(spec, frozenset(given), faults)
        return parsed

    def parse(self, pairs: Pairs, decimal_mark: str) -> tuple[TagSpec, list[Fault]]:
        spec, _, faults = self.written(pairs, decimal_mark)
        return spec, faults + self.share(spec)[1]

    def share(self, spec: TagSpec) -> tuple[TagSpec, list[Fault]]:
        shared = self._by_identity.get(id(spec)) or self._shared.get(spec)
        if shared is None:
            shared = self._shared[spec] = self._by_identity[id(spec)] = spec, contradictions(spec)
        return shared


def is_amendment(node: object) -> bool:
    return isinstance(node, Map) and "address" not in node and bool(node)


def inline_pairs(node: dict[str, Any]) -> tuple[dict[str, str], list[Fault]]:
    texts, faults = dict(node), []
    for key, value in node.items():
        if isinstance(value, str):
            continue
        if key == "invalid" and isinstance(value, list) and all(isinstance(item, str) for item in value):
            texts[key] = f"[{' '.join(value)}]"
        else:
            texts[key] = ""
            if value is not None:
                faults.append(Fault(key, f"{key} needs one value; put text in quotes"))
    return texts, faults


class TagList:
    """A wrong tag is reported and stays in the list, so that what refers to it is not reported too."""

    def __init__(self, pool: SpecPool, report: Report) -> None:
        self.report = report
        self.is_whole = True  # False if its file could not be read to the end
        self._pool = pool
        self._tags: list[Tag] = []
        self._lines: list[Line] = []
        self._given: list[frozenset[str]] = []
        self._nodes = Map()  # where tags come from YAML, to find the line of a key
        self._untyped: set[int] = set()  # rows that the driver could only misjudge
        self.warnings: list[tuple[Line, str]] = []

    def add(self, name: str, address: str, description: str, pairs: Pairs, line: Line, decimal_mark: str = ".") -> None:
        if len(self._tags) >= MAX_TAGS:
            self.report.stop(line, f"too many tags: the limit is {MAX_TAGS:,}")
        spec, given, faults = self._pool.written(pairs, decimal_mark)
        if fault := name_fault(name):
            faults = [*faults, Fault("", fault)]
        if not address:
            faults = [*faults, Fault("address", "the address is missing; add it")]
        if faults:
            self._complain(name, line, faults)
            if any(fault.key in ("address", "type", "length") for fault in faults):
                self._untyped.add(len(self._tags))
        self._tags.append(Tag(name, address, spec, description))
        self._lines.append(line)
        self._given.append(given)

    def add_inline(self, nodes: Map) -> None:
        self._nodes = nodes
        for name, node in nodes.items():
            if not is_amendment(node):
                line = nodes.line_of(name)
                texts, faults = inline_pairs(node if isinstance(node, dict) else {"address": node})
                if faults:
                    self._complain(name, line, faults)
                address, description = texts.pop("address", "").strip(), texts.pop("description", "")
                self.add(name, address, description, tuple(texts.items()), line)

    def completed(self, amender: "Amender") -> Listed:
        tags, complete = [], amender.completed
        used_before, amender.used = amender.used, set()
        for row, (tag, given) in enumerate(zip(self._tags, self._given, strict=True)):
            if row in self._untyped:
                amender.matching(tag.name)
                tags.append(tag)
                continue
            checked, faults = complete(tag, given)
            if faults:
                self._complain(tag.name, self._lines[row], faults)
            tags.append(checked)
        used, amender.used = frozenset(amender.used), amender.used | used_before
        names = {tag.name for tag in (*tags, *DIAGNOSTIC_TAGS)}
        return Listed(tags, self._lines, len(names) < len(tags) + len(DIAGNOSTIC_TAGS), used, self.warnings)

    def _complain(self, name: str, line: Line, faults: list[Fault]) -> None:
        for key, message in faults:
            node = self._nodes.get(name)
            at = node.line_of(key) if isinstance(node, Map) and key in node else line
            self.report.add(at, f"tag {shown(name)}: {message}")


class Amender:
    """Completes the tags of one device. What defaults and amendments get wrong is told once, at their lines.

    `settings` is None if they are wrong. Addresses are then judged by the defaults, as far as those go.
    """

    def __init__(self, pool: SpecPool, settings: DeviceSettings | None, amendments: Amendments, report: Report) -> None:
        self._pool, self._amendments, self._report = pool, amendments, report
        self._amends = bool(amendments)
        self._settings = settings
        self._judged_by = settings or pool.driver.settings.model_construct()
        self._judged_keys: dict[str, Any] | None = None
        if settings and (keys := settings.judge_tags_by) is not None:
            self._judged_keys = {key: getattr(settings, key) for key in keys}
            self._judged_by = settings.model_construct(**self._judged_keys)
        self._specs: dict[object, TagSpec] = {}
        self.used: set[int] = set()
        self._blamed: set[int] = set()

    def basis(self, with_lines: bool) -> str:
        """Devices with an equal basis get equal tags from a list. Empty if that cannot be told."""
        if self._judged_keys is None:
            return ""
        amendments = (*self._amendments.defaults, *self._amendments.changes)
        said = amendments if with_lines else [(one.pattern, one.fields, one.description) for one in amendments]
        return repr((self._judged_keys, len(self._amendments.defaults), said))

    def unused(self) -> list[Amendment]:
        return [change for at, change in enumerate(self._amendments.changes) if at not in self.used]

    def matching(self, name: str) -> tuple[int, ...]:
        found = self._amendments.matching(name) if self._amendments.changes else ()
        self.used.update(found)
        return found

    def completed(self, tag: Tag, given: frozenset[str]) -> tuple[Tag, list[Fault]]:
        """With the faults that are the tag's own."""
        if not self._amends:
            return self._checked(tag)
        matching = self.matching(tag.name)
        kind = None
        if "type" not in given and not any("type" in self._amendments.changes[at].fields for at in matching):
            implied = self._checked(tag)[0].spec.type  # as of a coil, among defaults that are for numbers
            kind = implied if implied in NOT_NUMBERS else None
        checked, faults = self._checked(self._amended(tag, given, matching, kind))
        if not faults:
            return checked, []
        own_faults = self._checked(tag)[1]
        sources = [*self._amendments.defaults, *(self._amendments.changes[at] for at in matching)]
        for fault in faults:
            source = self._amendments.source(fault.key, given, matching)
            if source is None and sources and not own_faults:
                source = sources[-1]
            if source and fault not in own_faults:
                self._blame(source, tag, fault)
                return checked, []
        return checked, faults

    def found(self, tags: Iterable[Tag]) -> Iterator[Tag]:
        """Amends tags that a driver made itself. One that the amendments do not suit stays as it was."""
        if not self._amends:
            yield from tags
            return
        plain, given = TagSpec(), {}
        for tag in tags:
            if tag.spec not in given:
                keys = (field.name for field in fields(plain))
                given[tag.spec] = frozenset(key for key in keys if getattr(tag.spec, key) != getattr(plain, key))
            matching = self.matching(tag.name)
            amended = self._amended(tag, given[tag.spec] | {"type"}, matching)
            checked, faults = self._checked(amended) if amended != tag else (tag, [])
            if faults:
                last = self._amendments.changes[matching[-1]] if matching else self._amendments.defaults[-1]
                self._blame(self._amendments.source(faults[0].key, given[tag.spec], matching) or last, tag, faults[0])
            yield tag if faults else checked

    def _blame(self, source: Amendment, tag: Tag, fault: Fault) -> None:
        if id(source) not in self._blamed:
            self._blamed.add(id(source))
            title = f"{source.owner}.tags.{source.pattern}" if source.pattern else f"{source.owner}.defaults"
            example = "" if source.pattern == tag.name else f"for the tag {shown(tag.name)}: "
            self._report.add(source.line, f"{title}: {example}{fault.message}")

    def _amended(self, tag: Tag, given: frozenset[str], matching: tuple[int, ...], kind: DataType | None = None) -> Tag:
        key = tag.spec, given, matching, kind
        if (spec := self._specs.get(key)) is None:
            spec = self._specs[key] = self._pool.share(self._amendments.spec(*key))[0]
        return Tag(tag.name, tag.address, spec, self._amendments.description(tag, matching))

    def _checked(self, tag: Tag) -> tuple[Tag, list[Fault]]:
        faults = self._pool.share(tag.spec)[1]
        if faults and any(fault.key == "length" for fault in faults):
            return tag, faults
        try:
            checked = self._pool.driver.check_tag(self._judged_by, tag)
        except ValueError as error:
            return tag, [*faults, Fault("address", str(error))]
        except AttributeError:
            if self._settings:
                raise
            checked = tag
        if checked.spec is not tag.spec:
            spec, faults = self._pool.share(checked.spec)
            checked = Tag(checked.name, checked.address, spec, checked.description)
        if checked.spec.poll == NEVER and checked.spec.type is DataType.UNKNOWN:
            faults = [*faults, Fault("poll", "a tag that is never read needs its `type`")]
        return checked, faults
