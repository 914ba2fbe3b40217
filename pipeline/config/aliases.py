"""Aliases as the config writes them: one by one under `aliases`, or by a device's `alias` pattern."""

import re
from collections.abc import Collection

from pipeline.config.document import Map, section, text_of
from pipeline.config.report import Report, shown, suggest

_PLACEHOLDER = re.compile(r"\{([^{}]*)\}")


def alias_parts(device: str, own: Map, template: Map, report: Report) -> list[str]:
    """The texts that a tag's name joins to its alias. Empty if the device has no pattern, or a wrong one."""
    node = own if "alias" in own else template
    pattern, line = text_of(node, "alias", report), node.line_of("alias")
    if not pattern:
        return []
    given, inherited = (section(source, "vars", report, "line: L1") for source in (own, template))
    variables = given.over(inherited)
    values = {key: text_of(variables, key, report) for key in variables} | {"device": device}
    used = _PLACEHOLDER.findall(pattern)
    if unknown := [key for key in used if key not in values and key != "tag"]:
        hint = suggest(unknown[0], [*values, "tag"], "add it to the device's `vars`")
        report.add(line, f"alias: device {shown(device)} has no value for {shown(unknown[0])}{hint}")
    elif "tag" not in used:
        report.add(line, "alias: the pattern needs {tag}, as in plant/{device}/{tag}")
    else:
        return [_PLACEHOLDER.sub(lambda match: values[match[1]], part) for part in pattern.split("{tag}")]
    return []


class Aliases:
    """Works out the aliases of given tags, so no tag list is read. A wrong alias is left out, and not reported."""

    def __init__(self, root: Map) -> None:
        self._root = root

    def of(self, tags: Collection[str], only: Collection[str] | None = None) -> dict[str, str]:
        """Each alias with its tag. With `only`, it skips the devices that can have none of those aliases."""
        written = self._below(self._root, "aliases")
        aliases = {alias: tag for alias, tag in written.items() if isinstance(tag, str) and tag in tags}
        patterns = {
            device: parts
            for device, parts in self._patterns().items()
            if only is None or any(name.startswith(parts[0]) and name.endswith(parts[-1]) for name in only)
        }
        apart = {*self._below(self._root, "calculated"), *self._below(self._root, "memory")}  # of no device
        for tag in tags if patterns else ():
            dot = tag.find(".")
            while dot > 0 and tag[:dot] not in patterns:  # a device's name may have dots
                dot = tag.find(".", dot + 1)
            if dot > 0 and tag not in apart:
                aliases.setdefault(tag[dot + 1 :].join(patterns[tag[:dot]]), tag)
        return aliases

    def _patterns(self) -> dict[str, list[str]]:
        devices, templates = self._below(self._root, "devices"), self._below(self._root, "templates")
        patterns = {}
        for name in devices:
            own, report = self._below(devices, name), Report()
            if parts := alias_parts(name, own, self._below(templates, text_of(own, "template", report)), report):
                patterns[name] = parts
        return patterns

    @staticmethod
    def _below(node: Map, key: str) -> Map:
        return below if isinstance(below := node.get(key), Map) else Map()
