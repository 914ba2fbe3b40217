"""The calculated and memory tags, links and alarms that templates and devices carry."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar, get_args

from pydantic import Field

from pipeline.config.document import Map, locate, section
from pipeline.config.expression_text import ExpressionText
from pipeline.config.memo import Memo, NotedTags
from pipeline.config.names import Names
from pipeline.config.report import DeviceMistakes, Line, shown
from pipeline.config.sections.alarms import AlarmSettings
from pipeline.config.sections.calculated import CalculatedSettings, calculated_tags
from pipeline.config.sections.gateway import GatewaySettings
from pipeline.config.sections.links import LinkEntry, LinkSettings, status_tags
from pipeline.config.sections.memory import MemorySettings, memory_tags
from pipeline.config.sections.schedules import reset_mistakes
from pipeline.config.tag_keys import name_fault
from pipeline.config.validation import Validator, mistakes_below
from pipeline.expressions.scope import scoped, scoped_message
from pipeline.model.settings import Mistake, Settings
from pipeline.model.tag import Tag, TagSpec

S = TypeVar("S", bound=Settings)

_EXAMPLES = {
    "calculated": "power: {expression: volts * amps}",
    "memory": "order: {type: string, writable: true}",
    "links": "speed: line.speed",
    "alarms": "hot: {when: temp > 80}",
}


class _Sections(Settings):
    calculated: dict[str, CalculatedSettings] = Field(default_factory=dict)
    memory: dict[str, MemorySettings] = Field(default_factory=dict)
    links: dict[str, LinkEntry] = Field(default_factory=dict)
    alarms: dict[str, AlarmSettings] = Field(default_factory=dict)


@dataclass(frozen=True)
class _Entry:
    """As it was written, with bare names."""

    kind: str  # a key of _EXAMPLES
    name: str
    owner: str
    node: object
    digest: bytes
    line: Line
    settings: CalculatedSettings | MemorySettings | LinkSettings | AlarmSettings | None  # None if it is wrong


class DeviceLogic:
    def __init__(self, validator: Validator, names: Names, memo: Memo) -> None:
        self._memo = memo
        self._validator, self._report, self._names = validator, validator.report, names
        self._written: dict[tuple[str, str], dict[str, _Entry]] = {}  # by owner and kind
        self._entries: dict[str, list[_Entry]] = {}  # by device

    def add(self, device: str, own: Map, template: Map, template_name: str) -> list[Tag]:
        """Gives the device's calculated and memory tags, named within it."""
        entries = self._entries[device] = []
        for kind in _EXAMPLES:
            inherited = self._inherited(f"templates.{template_name}", template, kind)
            nodes = section(own, kind, self._report, _EXAMPLES[kind])
            entries += [entry for name, entry in inherited.items() if name not in nodes]
            for name, node in nodes.items():
                base = inherited.get(name)
                off = ("off",) if kind == "links" else ("off", "false")  # `false` is an expression too
                if base and isinstance(node, str) and node.lower() in off:
                    continue
                if base and isinstance(base.settings, LinkSettings):
                    node = _as_link(node).over(_as_link(base.node)) if isinstance(node, Map | str) else node
                elif base and base.settings and isinstance(node, Map) and isinstance(base.node, Map):
                    node = node.over(base.node)
                entries.append(self._entry(kind, name, f"devices.{device}", node, nodes.line_of(name)))
        tags = []
        for entry in entries:
            if entry.kind == "links":
                for tag in status_tags(f"{device}.{entry.name}"):
                    self._names.add_tag(tag.name, tag, self._report, entry.line)
            elif entry.kind != "alarms":
                # A wrong one keeps its name, so its users are not reported too.
                tag = Tag(entry.name, "", TagSpec(writable=entry.kind == "memory"))
                if isinstance(entry.settings, CalculatedSettings):
                    [tag] = calculated_tags({entry.name: entry.settings})
                elif isinstance(entry.settings, MemorySettings):
                    [tag] = memory_tags({entry.name: entry.settings})
                if self._names.add_tag(f"{device}.{entry.name}", tag, self._report, entry.line, device):
                    tags.append(tag)
        return tags

    def merged(self, settings: GatewaySettings) -> GatewaySettings:
        """Once every tag has its name: checks the entries, and adds them to the gateway's own under full names."""
        mistakes = DeviceMistakes()
        sections: dict[str, dict[str, Any]] = {kind: dict(getattr(settings, kind)) for kind in _EXAMPLES}
        for device, entries in self._entries.items():
            for entry in entries:
                if entry.settings is None:
                    continue
                name, title = f"{device}.{entry.name}", f"{entry.owner}.{entry.kind}.{entry.name}"
                mistakes.count(entry.owner, device)
                if entry.kind in ("alarms", "links") and name in sections[entry.kind]:
                    message = f"{title}: there is another {entry.kind[:-1]} of this full name"
                    mistakes.add(entry.owner, device, entry.line, message)
                in_full, found = self._checked(device, entry, entry.settings)
                if isinstance(entry.settings, CalculatedSettings):
                    found += reset_mistakes(entry.settings, settings.schedules)
                for keys, message in found:
                    where = ".".join([title, *map(str, keys)])
                    mistakes.add(entry.owner, device, locate(entry.node, keys, entry.line), f"{where}: {message}")
                sections[entry.kind].setdefault(name, in_full)
        mistakes.tell(self._report)
        return settings.model_copy(update=sections)

    def _checked(self, device: str, entry: _Entry, settings: Settings) -> tuple[Settings, list[Mistake]]:
        """With full names."""
        key = self._memo.key(device, entry.digest)
        if known := self._memo.still_right(key):
            return known.settings, []
        tags = NotedTags(self._names.tags)
        # Checked with bare names, so that a template's mistake reads the same for each of its devices.
        found = list(mistakes_below(_with_device_name(settings, device, tags), _Seen(device, tags)))
        in_full = _scoped(settings, device, tags)
        self._memo.put(key, tags.checked(in_full))
        return in_full, found

    def _inherited(self, owner: str, template: Map, kind: str) -> dict[str, _Entry]:
        if (owner, kind) not in self._written:
            nodes = section(template, kind, self._report, _EXAMPLES[kind])
            entries = {name: self._entry(kind, name, owner, node, nodes.line_of(name)) for name, node in nodes.items()}
            self._written[owner, kind] = entries
        return self._written[owner, kind]

    def _entry(self, kind: str, name: str, owner: str, node: object, line: Line) -> _Entry:
        if fault := name_fault(name) or name_fault(name, "/"):
            self._report.add(line, f"{owner}.{kind}: {shown(name)}: {fault}")
        outer, inner = Map(line), Map(line)
        outer[kind], inner[name] = inner, node
        found = self._validator.validate(_Sections, outer, line, (owner,))
        settings = getattr(found, kind).get(name) if found else None
        return _Entry(kind, name, owner, node, self._memo.key(kind, node), line, settings)


def _as_link(node: object) -> Map:
    """In its long form, so that a device can change one key and keep the template's others."""
    if isinstance(node, Map):
        return node
    link = Map()
    link["expression"] = node
    return link


class _Seen(Mapping[str, Tag]):
    """The tags as a device's expressions see them: its own first."""

    def __init__(self, device: str, tags: Mapping[str, Tag]) -> None:
        self._device, self._tags = device, tags

    def __getitem__(self, name: str) -> Tag:
        return self._tags.get(f"{self._device}.{name}") or self._tags[name]

    def __iter__(self) -> Iterator[str]:
        return (name.removeprefix(f"{self._device}.") for name in self._tags)

    def __len__(self) -> int:
        return len(self._tags)


def _with_device_name(settings: S, device: str, tags: Mapping[str, Tag]) -> S:
    if isinstance(settings, AlarmSettings) and f"{device}.device" not in tags:
        return settings.model_copy(update={"message": scoped_message(settings.message, device, ())})
    return settings


def _scoped(settings: S, device: str, tags: Mapping[str, Tag]) -> S:
    changes: dict[str, object] = {}
    for key, value in settings:
        if isinstance(value, Settings):
            changes[key] = _scoped(value, device, tags)
        elif isinstance(value, str) and key in _expression_keys(type(settings)):
            changes[key] = scoped(value, device, tags)
    if isinstance(settings, AlarmSettings):
        changes["message"] = scoped_message(settings.message, device, tags)
    return settings.model_copy(update=changes)


@cache
def _expression_keys(model: type[Settings]) -> set[str]:
    mark = get_args(ExpressionText)[1]
    return {
        key
        for key, field in model.model_fields.items()
        if mark in field.metadata or any(mark in get_args(member) for member in get_args(field.annotation))
    }
