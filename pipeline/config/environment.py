"""What a config takes from outside its file: overrides and secrets."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from pipeline.config.document import Map
from pipeline.config.files import read_from_disk
from pipeline.config.report import Report, shown

_PREFIX = "RINGWAY_"
_CREDENTIAL_STORE = "/etc/credstore"  # where systemd itself looks, so commands outside the service find them too
UNSET = "is not set in the environment"
SECRET_SOURCES = ("file", "env", "credential")


class _Override(NamedTuple):
    keys: list[str]
    value: str
    variable: str


def with_overrides(root: Map, top_keys: Collection[str], report: Report) -> Map:
    overrides = []
    for variable, value in sorted(os.environ.items()):
        if variable.startswith(_PREFIX):
            keys = variable.removeprefix(_PREFIX).split("__")
            if len(keys) > 1 or keys[0].lower() in top_keys:  # any other may be meant for something else
                overrides.append(_Override(keys, value, variable))
    return _overridden(root, overrides, report)


def _overridden(node: Map, overrides: list[_Override], report: Report) -> Map:
    node = node.over()  # a YAML alias may share it
    spelt_alike: dict[str, list[str]] = {}
    for key in node:
        spelt_alike.setdefault(re.sub(r"\W", "_", key).lower(), []).append(key)
    deeper: dict[str, list[_Override]] = {}
    for (first, *rest), value, variable in overrides:
        key, *others = [first] if first in node else spelt_alike.get(first.lower(), [first.lower()])
        if others:
            report.add(variable, f"this could mean {shown(key)} or {shown(others[0])}; rename one")
        elif rest:
            deeper.setdefault(key, []).append(_Override(rest, value, variable))
        else:
            if node.get(key) not in (None, value):
                report.note_override(node.line_of(key), variable)
            node.put(key, value or None, variable)
    for key, below in deeper.items():
        if not isinstance(node.get(key), Map):
            node.put(key, Map(below[0].variable), below[0].variable)
        node[key] = _overridden(node[key], below, report)
    return node


def read_secret(reference: Map, directory: Path) -> str:
    """Resolves `{file: PATH}`, `{env: NAME}` or `{credential: NAME}`. Raises ValueError, which quotes no secret."""
    source, name = next(iter(reference.items()), ("", None))
    if len(reference) != 1 or source not in SECRET_SOURCES or not isinstance(name, str):
        raise ValueError("a secret is text in quotes, or one of {file: PATH}, {env: NAME} and {credential: NAME}")
    if source == "env":
        if not os.environ.get(name):
            raise ValueError(f"the variable {name} {UNSET}")
        return os.environ[name]
    if source == "credential":
        directory = Path(os.environ.get("CREDENTIALS_DIRECTORY", _CREDENTIAL_STORE))
    path = directory / os.path.expanduser(name)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    try:
        secret = read_from_disk(path, 2**20).decode("utf-8-sig").rstrip("\r\n")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None
    if not secret:
        raise ValueError(f"{path} is empty")
    return secret
