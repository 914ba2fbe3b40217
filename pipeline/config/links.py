"""Checks links against the gateway's tags: their targets, their types, and that no value comes back to its source."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from pipeline.config.names import Names
from pipeline.config.report import Line, Report, shown, suggest
from pipeline.config.sections.gateway import GatewaySettings
from pipeline.config.sections.links import MAX_LINKS, status_tags
from pipeline.expressions import ExpressionError, Kind, kind_of_code, parse, tag_of
from pipeline.model.device import Device
from pipeline.model.tag import Tag, TagSpec
from pipeline.model.types import element_type

_MAX_SUGGESTIONS = 20  # each searches every name
_Mistake = tuple[str, str]  # a link's target, and the message


def check_links(settings: GatewaySettings, names: Names, devices: Mapping[str, Device], report: Report) -> None:
    """A line is told of once, since a template's link stands there for each of its devices."""
    found: dict[Line, str] = {}
    for target, message in _mistakes(settings, names, devices):
        found.setdefault(names.line_of(status_tags(names.aliases.get(target, target))[0].name), message)
    for line, message in found.items():
        report.add(line, message)


def _mistakes(settings: GatewaySettings, names: Names, devices: Mapping[str, Device]) -> Iterator[_Mistake]:
    if len(settings.links) > MAX_LINKS:
        yield next(reversed(settings.links)), f"too many links: the limit is {MAX_LINKS:,}"
        return
    wrong = 0
    for target, link in settings.links.items():
        try:
            expression = parse(link.expression)
            used = (target, *expression.names)
            mirrored = {name: tag for name in used if name not in names.tags and (tag := _mirrored(name, devices))}
            tags = ChainMap(mirrored, names.tags)  # type: ignore[arg-type]  # nothing is written to it
            if target not in tags:
                hint = suggest(target, names.tags) if wrong < _MAX_SUGGESTIONS else ""
                raise ExpressionError(f"there is no tag {shown(target)}{hint}")
            if names.aliases.get(target, target) in settings.calculated:
                raise ExpressionError("a calculated tag cannot be written; make it a memory tag")
            if not tags[target].spec.writable:
                cure = "`mirror_writable: true` on its device" if target in mirrored else "`writable: true`"
                raise ExpressionError(f"the target is not writable; it needs {cure}")
            _check_fit(expression.check(tags), tags[target].spec)
        except ExpressionError as error:
            wrong += 1
            yield target, f"link {shown(target)}: {error}"
    if settings.links:
        yield from _loops(settings, names, devices)


def _check_fit(kind: Kind, target: TagSpec) -> None:
    held = kind_of_code(target.served_code)
    if held is Kind.ARRAY:
        raise ExpressionError("a link cannot write an array; make a tag of the element")
    if held is not Kind.ANY and not kind.can_be_stored_as(element_type(target.served_code)):
        raise ExpressionError(f"this gives {kind.value}, but the target holds {held.value}")


def _device_of(name: str, devices: Mapping[str, Device]) -> Device | None:
    while name := name.rpartition(".")[0]:
        if name in devices:
            return devices[name]
    return None


def _mirrored(name: str, devices: Mapping[str, Device]) -> Tag | None:
    """A stand-in for a tag that its device may tell of once it is connected."""
    if (device := _device_of(name, devices)) and device.settings.discovers:
        return Tag(name, "", TagSpec(writable=getattr(device.settings, "mirror_writable", True)))
    return None


def _loops(settings: GatewaySettings, names: Names, devices: Mapping[str, Device]) -> Iterator[_Mistake]:
    first_at: dict[tuple[str, str], str] = {}

    def place(name: str) -> str:
        """One name for a tag, its aliases, and the other tags at its address."""
        name = tag_of(name, names.tags)
        name = names.aliases.get(name, name)
        if name in settings.calculated or name not in names.tags or not (address := names.tags[name].address):
            return name
        device = None if name in settings.memory else _device_of(name, devices)
        return first_at.setdefault((device.name, address), name) if device else name

    linked: dict[str, str] = {}
    for target in settings.links:
        if (first := linked.setdefault(place(target), target)) != target:
            yield target, f"link {shown(target)}: the link {shown(first)} writes there too; keep one"
    needs = {name: [place(used) for used in one.names] for name, one in settings.calculated.items()}
    for written, target in linked.items():
        needs[written] = [place(used) for used in parse(settings.links[target].expression).names]
        needs.update({tag.name: [written] for tag in status_tags(names.aliases.get(target, target))})
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        loop = error.args[1][:0:-1]
        if (start := next((at for at, name in enumerate(loop) if name in linked), None)) is not None:
            way = " follows ".join([*loop[start:], *loop[: start + 1]])
            yield linked[loop[start]], f"links form a loop, which would write for ever: {way}"
