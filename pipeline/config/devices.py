"""Compiles `devices` and `templates`."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from pipeline.config.aliases import alias_parts
from pipeline.config.amendments import read_amendments
from pipeline.config.device_logic import DeviceLogic
from pipeline.config.document import Map, section, text_of
from pipeline.config.doubts import twins
from pipeline.config.memo import Memo
from pipeline.config.names import Names
from pipeline.config.report import DeviceMistakes, Line, shown, suggest
from pipeline.config.tag_keys import name_fault, parse_flag
from pipeline.config.tag_list import Amender, SpecPool
from pipeline.config.tag_sources import TagSources
from pipeline.config.validation import Validator
from pipeline.model.amendments import Amendments
from pipeline.model.device import MAX_DEVICES, Device
from pipeline.model.driver import Driver, driver_names, load_driver
from pipeline.model.packed_tags import joined, names_of
from pipeline.model.tag import Tag, TagSpec

# The keys that the loader takes for itself. The others go to the driver's settings.
DEVICE_KEYS = {
    "driver": "The protocol that the device speaks.",
    "template": "A name under `templates`. The device takes its keys, unless it has its own, and adds to its tags.",
    "enabled": "`false` takes it out of service: it gets no traffic, and its tags are BadOutOfService.",
    "worker": "The process that polls it. Default: one for each driver, named after it.",
    "tags": "The tags, by name.",
    "tags_file": "A tag CSV, or a list of them, relative to the config. It adds to `tags`.",
    "defaults": "Tag keys for each of its tags that does not set them, as in `{order: CDAB, history: true}`.",
    "calculated": "Its calculated tags, as at the top level. A bare name in an expression is the device's own tag.",
    "alarms": "Its alarms, as at the top level. A bare name in an expression is the device's own tag.",
    "memory": "Its memory tags, as at the top level.",
    "links": "Its links, as at the top level. The target is its own tag, and so is a bare name in the expression.",
    "alias": "Gives every tag an alias, as in `plant/{line}/{device}/{tag}`.",
    "vars": "Values for the further `{names}` in `alias`.",
}
_MAX_SUGGESTIONS = 20


class DeviceCompiler:
    def __init__(self, validator: Validator, names: Names, memo: Memo | None = None) -> None:
        memo = memo or Memo(is_on=False)
        self._validator = validator
        self._report = validator.report
        self._names = names
        self._driver_names = driver_names()
        self._pools: dict[str, SpecPool] = {}
        self._sources = TagSources(self._report, validator.directory, memo)
        self._owners: dict[str, Device] = {}  # by endpoint
        self._inherited: dict[tuple[str, str], Amendments] = {}  # by driver and template
        self._mistakes = DeviceMistakes()
        self.logic = DeviceLogic(validator, names, memo)

    def compile_all(self, root: Map, only: str | None = None) -> dict[str, Device]:
        templates = section(root, "templates", self._report, "press: {driver: modbus}")
        nodes = section(root, "devices", self._report, "oven: {driver: modbus}")
        if len(nodes) > MAX_DEVICES:
            self._report.stop(root.line_of("devices"), f"too many devices: the limit is {MAX_DEVICES:,}")
        devices = {}
        for name in nodes if only is None else [only]:
            outer = [name[:at] for at, char in enumerate(name[:1000]) if char == "." and name[:at] in nodes]
            if outer:  # rights, topics and folders all take `oven.*` to mean the tags of `oven`
                message = f"would be taken for a part of the device {shown(outer[0])}; use _ in place of the dot"
                self._report.add(nodes.line_of(name), f"device {shown(name)} {message}")
                continue
            own = section(nodes, name, self._report, "driver: modbus")
            template = self._template(own, templates)
            if template is not None and (device := self.compile(name, nodes.line_of(name), own, template)):
                devices[name] = device
        if not self._sources.are_whole:
            self._report.finish()  # or all that refers to the tags of that file would be reported too
        self._mistakes.tell(self._report)
        for name, message in twins(devices.values()):
            self._report.warn(nodes.line_of(name), message)
        return devices

    def compile(self, name: str, line: Line, own: Map, template: Map) -> Device | None:
        node = own.over(template)
        if fault := name_fault(name):
            self._report.add(line, f"device {shown(name)}: {fault}")
        driver_name = self._driver_name(name, node, line)
        if not driver_name:
            return None
        driver = self._pools[driver_name].driver
        keys = node.over()
        keys.line = line
        for key in DEVICE_KEYS:
            keys.pop(key, None)
        settings = self._validator.validate(driver.settings, keys, line, ("devices", name), DEVICE_KEYS)

        self._names.add_diagnostics(name, self._report, line)
        template_name = self._text(own, "template")
        amendments = self._amendments(name, own, template_name, template, driver_name)
        amender = Amender(self._pools[driver_name], settings, amendments, self._report)
        parts = [
            self._names.add_tags(name, listed, report, is_inherited=source is template)
            for source in (template, own)
            for listed, report in self._sources.lists(source, driver_name, self._pools[driver_name], amender)
        ]
        calculated = self.logic.add(name, own, template, template_name)
        if settings is None:
            return None
        # A tag that the user lists takes the place of the preset's tag of that name.
        presets = (tag for tag in driver.preset_tags(settings) if f"{name}.{tag.name}" not in self._names.tags)
        found = amender.found(presets)
        parts.append([tag for tag in found if self._names.add_tag(f"{name}.{tag.name}", tag, self._report, line)])
        tags = joined(parts)
        self._mistakes.count(f"templates.{template_name}", name)
        if not settings.discovers:
            self._check_amended(name, amender, tags)
        self._add_aliases(name, own, template, (tags, calculated))
        device = Device(name, driver_name, self._worker(node) or driver_name, settings, tags)
        if settings.discovers and amendments:
            device = replace(device, amendments=amendments)
        if self._is_enabled(node):
            self._claim_endpoint(device, driver, node.line_of("worker") if "worker" in node else line)
        else:
            device = device.disabled()
        self._validator.cross_check(settings, self._names.tags, keys, ("devices", name))
        return device

    def _text(self, node: Map, key: str) -> str:
        return text_of(node, key, self._report)

    def _template(self, own: Map, templates: Map) -> Map | None:
        name = self._text(own, "template")
        if not name:
            return Map()
        if name not in templates:
            hint = suggest(name, templates) or "; define it under `templates`"
            self._report.add(own.line_of("template"), f"unknown template {shown(name)}{hint}")
            return None
        template = section(templates, name, self._report, "driver: modbus")
        if "template" in template:
            self._report.add(template.line_of("template"), "a template cannot have a template; merge it with `<<`")
        return template

    def _driver_name(self, device: str, node: Map, line: Line) -> str:
        typed = self._text(node, "driver")
        name = typed.strip().lower()
        if name in self._driver_names:
            if name not in self._pools:
                try:
                    self._pools[name] = SpecPool(load_driver(name))
                except ImportError as error:
                    self._report.add(node.line_of("driver"), f"the driver {name} is not fully installed: {error}")
                    return ""
            return name
        hint = suggest(name, self._driver_names)
        if typed:
            self._report.add(node.line_of("driver"), f"unknown driver {shown(typed)}{hint}")
        else:
            self._report.add(line, f"device {shown(device)}: the key 'driver' is missing{hint}")
        return ""

    def _is_enabled(self, node: Map) -> bool:
        try:
            return parse_flag(self._text(node, "enabled").strip() or "true")
        except ValueError as error:
            self._report.add(node.line_of("enabled"), f"enabled: {error}")
            return True

    def _worker(self, node: Map) -> str:
        worker = self._text(node, "worker")
        if not re.fullmatch(r"[\w.-]{0,32}", worker):
            self._report.add(node.line_of("worker"), "a worker's name has up to 32 letters, digits, '.', '-' and '_'")
        return worker

    def _amendments(self, name: str, own: Map, template_name: str, template: Map, driver: str) -> Amendments:
        type_names = self._pools[driver].driver.type_names
        if (driver, template_name) not in self._inherited:
            read = read_amendments(template, f"templates.{template_name}", type_names, self._report)
            self._inherited[driver, template_name] = read
        inherited = self._inherited[driver, template_name]
        given = read_amendments(own, f"devices.{name}", type_names, self._report)
        return (
            Amendments(inherited.defaults + given.defaults, inherited.changes + given.changes) if given else inherited
        )

    def _check_amended(self, device: str, amender: Amender, tags: Sequence[Tag]) -> None:
        for count, (pattern, _, _, line, owner, is_wild) in enumerate(amender.unused()):
            if is_wild:
                message = f"the pattern {shown(pattern)} matches no tag; correct or remove it"
            else:
                hint = suggest(pattern, (tag.name for tag in (tags if count < _MAX_SUGGESTIONS else ())), "add it")
                message = f"tag {shown(pattern)}: the address is missing, and there is no such tag to amend{hint}"
                if f"{device}.{pattern}" not in self._names.tags:  # so that what refers to it is not reported too
                    self._names.add_tag(f"{device}.{pattern}", Tag(pattern, "", TagSpec()), self._report, line)
            self._mistakes.add(owner, device, line, message)

    def _add_aliases(self, device: str, own: Map, template: Map, lists: Iterable[Sequence[Tag]]) -> None:
        if parts := alias_parts(device, own, template, self._report):
            line = (own if "alias" in own else template).line_of("alias")
            for name in chain.from_iterable(map(names_of, lists)):
                self._names.add_alias(name.join(parts), f"{device}.{name}", self._report, line, is_tag=True)

    def _claim_endpoint(self, device: Device, driver: Driver[Any], line: Line) -> None:
        endpoint = driver.endpoint(device.settings)
        owner = self._owners.setdefault(endpoint, device)
        if owner.worker != device.worker:
            self._report.add(
                line,
                f"devices {shown(owner.name)} and {shown(device.name)} share {endpoint}, which one process must own; "
                f"give both `worker: {owner.worker}`",
            )
