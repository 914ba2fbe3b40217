"""The config file to settings, or to a whole plan. Each function raises a ConfigError that lists every mistake."""

from collections.abc import Container, Mapping
from dataclasses import replace
from pathlib import Path

from pipeline.config.aliases import Aliases
from pipeline.config.devices import DeviceCompiler
from pipeline.config.document import Map, parse, section
from pipeline.config.environment import with_overrides
from pipeline.config.files import decode, read_bytes
from pipeline.config.links import check_links
from pipeline.config.memo import Memo
from pipeline.config.names import Names
from pipeline.config.outputs import check_clients, check_patterns, compile_outputs
from pipeline.config.own_tags import add_own_tags, own_tags
from pipeline.config.plan import Plan
from pipeline.config.report import ConfigError, Problem, Report, shown, suggest
from pipeline.config.rules import Rules
from pipeline.config.sections.calculated import calculated_tags, cycle_mistakes
from pipeline.config.sections.gateway import COMPILED_KEYS, GatewaySettings
from pipeline.config.state_dirs import default_name, default_state_dir
from pipeline.config.tag_keys import name_fault
from pipeline.config.validation import Validator
from pipeline.model.device import Device
from pipeline.model.errors import UserError
from pipeline.model.tag import Tag, TagSpec
from pipeline.runtime.tasks import paused_collector

_OF_RULES = ("alarms", "calculated", "memory", "links")  # the sections that can have thousands of entries


def load_settings(path: Path) -> GatewaySettings:
    """For commands that talk to a running gateway. What is about tags goes unchecked, and so do secrets."""
    return _load_bare(path, unread=(*_OF_RULES, *COMPILED_KEYS))[0]


def load_aliases(path: Path) -> tuple[GatewaySettings, Aliases]:
    """As `load_settings`, with the aliases, which go unchecked."""
    settings, root = _load_bare(path, unread=("alarms", "links"))
    return settings, Aliases(root)


def _load_bare(path: Path, unread: Container[str]) -> tuple[GatewaySettings, Map]:
    validator = Validator(Report(path), path.absolute().parent, needs_secrets=False)
    with paused_collector():
        settings = _bare_settings(root := _read(path, validator.report, unread), path, validator)
    validator.report.finish()
    assert settings
    return settings, root


def load_plan(path: Path, state_dir: Path | None = None, needs_secrets: bool = True, memo: Memo | None = None) -> Plan:
    """The plan is not yet placed. `state_dir` is that of a running gateway, which a reload cannot move.

    A command that only looks up tags does without secrets, which may be within the service's reach alone.
    A `memo` makes it quicker, and changes neither the plan nor the mistakes.
    """
    report, names, memo = Report(path), Names(), memo or Memo(is_on=False)
    validator = Validator(report, path.absolute().parent, needs_secrets)
    with paused_collector(), memo.compiling(names.tags):
        root = _read(path, report)
        rules = Rules(root, memo)
        settings = _settings(rules.without_known(), path, validator)
        settings = settings and rules.with_known(settings)
        validator = replace(validator, state_dir=state_dir or (settings.state_dir if settings else None))
        compiler = DeviceCompiler(validator, names, memo)
        devices = compiler.compile_all(root)
        _add_calculated(root, settings, names, report)
        add_own_tags(root, settings, names, report)
        _add_aliases(root, names, report)
        outputs = compile_outputs(root, validator)
        if settings:
            settings = settings.model_copy(update={"outputs": outputs})
            settings = _with_wrong_schedules(settings, root)
            memo.compare(names.tags)
            validator.cross_check(settings, names.tags, root, passed=rules.right_ones(settings, names.tags))
            settings = compiler.logic.merged(settings)
            check_patterns(settings, names.tags, devices.values(), root, report)
            check_clients(settings, root, report)
            for keys, message in cycle_mistakes(settings.calculated, names.aliases):
                report.add(names.line_of(str(keys[0])), message)
            check_links(settings, names, devices, report)
        _explain_mirrored(report, devices)
        report.finish()
        assert settings
        calculated, own = calculated_tags(settings.calculated), own_tags(settings, names.aliases)
    warnings = [str(warning) for warning in report.warnings]
    overridden = [str(note) for note in report.overridden]
    return Plan(
        path.absolute(), settings, devices, names.aliases, calculated, own, warnings=warnings, overridden=overridden
    )


def load_device(path: Path, name: str | None) -> tuple[GatewaySettings, Device]:
    """One device, or with no name the only one. The others go unchecked, and so do the secrets of other sections."""
    validator = Validator(Report(path), path.absolute().parent)
    with paused_collector():
        root = _read(path, validator.report, unread=(*_OF_RULES, "aliases"))
        names = list(section(root, "devices", validator.report, "oven: {driver: modbus}"))
        settings = _bare_settings(root, path, replace(validator, needs_secrets=False))
        validator.report.finish()
        if name and name not in names:
            raise UserError(f"{path} has no device {shown(name)}{suggest(name, names)}")
        if not name and len(names) != 1:
            raise UserError(f"{path} has {len(names)} devices; name one with --device{suggest('', names)}")
        assert settings
        compiler = DeviceCompiler(replace(validator, state_dir=settings.state_dir), Names())
        devices = compiler.compile_all(root, only=name or names[0])
    validator.report.finish()
    [device] = devices.values()
    return settings, device


def build_device(
    driver: str, keys: Mapping[str, str], tags: Mapping[str, Mapping[str, str]], name: str = "device"
) -> Device:
    """One device from text, such as a command's flags. `keys` and `tags` are as in the config file."""
    report = Report()
    node = _as_map({**keys, "driver": driver, "tags": tags})
    root = Map()
    root["devices"] = devices = Map()
    devices[name] = node
    compiled = DeviceCompiler(Validator(report, Path.cwd()), Names()).compile_all(root)
    report.finish()
    return compiled[name]


def _as_map(values: Mapping[str, object]) -> Map:
    node = Map()
    node.update({key: _as_map(value) if isinstance(value, Mapping) else str(value) for key, value in values.items()})
    return node


def _read(path: Path, report: Report, unread: Container[str] = ()) -> Map:
    try:
        text = decode(read_bytes(path), report)
    except ValueError as error:
        raise ConfigError([Problem("", 0, str(error))]) from None
    if text is None:
        raise ConfigError(report.problems)
    return with_overrides(parse(text, report, unread), GatewaySettings.model_fields, report)


def _bare_settings(root: Map, path: Path, validator: Validator) -> GatewaySettings | None:
    node = root.over()
    for key in _OF_RULES:
        node.pop(key, None)
    return _settings(node, path, validator)


def _settings(root: Map, path: Path, validator: Validator) -> GatewaySettings | None:
    node = root.over()
    for key in (*COMPILED_KEYS, "outputs"):
        node.pop(key, None)
    node["name"] = node.get("name") or default_name(path)
    node["state_dir"] = node.get("state_dir") or str(default_state_dir(path, str(node["name"])))
    return validator.validate(GatewaySettings, node, 0, other_keys=COMPILED_KEYS)


def _with_wrong_schedules(settings: GatewaySettings, root: Map) -> GatewaySettings:
    """A wrong one keeps its name, so that the tags that it resets are not reported too."""
    written = nodes if isinstance(nodes := root.get("schedules"), Map) else ()
    return settings.model_copy(update={"schedules": dict.fromkeys(written) | settings.schedules})


def _explain_mirrored(report: Report, devices: Mapping[str, Device]) -> None:
    """The user sees such a tag in every client, so "there is no tag" alone would baffle."""
    missing = [f"there is no tag '{name}." for name, device in devices.items() if device.settings.discovers]
    for problem in list(report.problems):
        if any(words in problem.message for words in missing):
            del report.problems[problem]
            cure = "a mirrored tag exists only at run time: to use it here, also list it under its device's `tags`"
            report.problems[problem._replace(message=f"{problem.message} ({cure})")] = None


def _add_calculated(root: Map, settings: GatewaySettings | None, names: Names, report: Report) -> None:
    tags = calculated_tags(settings.calculated) if settings else []
    right = {tag.name: tag for tag in tags}
    nodes = root.get("calculated")
    if isinstance(nodes, Map):
        for name in nodes:
            if fault := name_fault(name) or name_fault(name, "/"):
                report.add(nodes.line_of(name), f"calculated tag {shown(name)}: {fault}")
            # A wrong one keeps its name, so that what refers to it is not reported too.
            names.add_tag(name, right.get(name) or Tag(name, "", TagSpec()), report, nodes.line_of(name))


def _add_aliases(root: Map, names: Names, report: Report) -> None:
    nodes = section(root, "aliases", report, "plant/oven/temp: oven.temp")
    for alias, target in nodes.items():
        if isinstance(target, str):
            names.add_alias(alias, target, report, nodes.line_of(alias))
        else:
            report.add(nodes.line_of(alias), f"alias {shown(alias)}: needs the name of one tag, as in oven.temp")
