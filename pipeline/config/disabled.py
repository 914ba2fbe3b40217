"""The devices that `ringway device disable` has taken out of service, as the state directory keeps them.

Only the holder of the state directory's lock writes the file: the gateway, or a command while none runs.
A link would write to a device that was forgotten, so the file has a checksum and a copy.
"""

import json
import logging
import zlib
from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from pipeline.config.plan import Plan
from pipeline.config.report import shown, suggest
from pipeline.model.errors import UserError
from pipeline.runtime.state_files import replace_file

log = logging.getLogger(__name__)

DISABLED_FILE = "disabled-devices.json"
COPY_FILE = "disabled-devices.copy.json"
FORMAT = 1
_MODE = 0o640


class Damaged(UserError):
    pass


class Switch(NamedTuple):
    device: str
    enabled: bool
    user: str
    time: str


class DisabledDevices:
    """Raises UserError if the file cannot be read or written."""

    def __init__(self, state_dir: Path) -> None:
        self.path, self._copy = state_dir / DISABLED_FILE, state_dir / COPY_FILE
        self.disabled: dict[str, Switch] = {}
        self.unaudited: list[Switch] = []  # made while no gateway ran
        self._read()

    def _read(self) -> None:
        faults: list[UserError] = []
        for path in (self.path, self._copy):
            try:
                self.disabled, self.unaudited = _decoded(path)
                return
            except (FileNotFoundError, NotADirectoryError):
                pass
            except OSError as error:
                faults.append(UserError(f"cannot read {path}: {error.strerror}"))
            except (ValueError, KeyError, TypeError):
                faults.append(Damaged(f"{path} is damaged, so which devices were disabled is not known"))
        if faults:
            raise faults[0]

    @classmethod
    def mended(cls, plan: Plan) -> "DisabledDevices":
        """For the holder of the lock. With no whole copy, any device may be under repair, so all are disabled."""
        try:
            store = cls(plan.settings.state_dir)
        except Damaged:
            return _AllDisabled(plan)
        content = _encoded(store.disabled, store.unaudited)
        if store.path.exists() or store._copy.exists():
            for path in (store._copy, store.path):
                with suppress(OSError):  # a full disk must not stop the start
                    if not path.exists() or path.read_bytes() != content:
                        replace_file(path, content, _MODE)
                        log.warning("%s was missing or damaged, and is restored from its other copy", path)
        return store

    def names(self) -> frozenset[str]:
        return frozenset(self.disabled)

    def switch(self, plan: Plan, names: Sequence[str], enabled: bool, user: str, *, audited: bool) -> list[str]:
        """All of them or none. Returns those for which it is a change. `plan` is as the config has it."""
        for name in names:
            device = plan.devices.get(name)
            if device is None and not (enabled and name in self.disabled):
                raise UserError(f"nothing has changed: there is no device {shown(name)}{suggest(name, plan.devices)}")
            if enabled and device and not device.enabled:
                raise UserError(f"{plan.path} gives {shown(name)} `enabled: false`; change that, and reload")
        switches = {name: Switch(name, enabled, user, _now()) for name in names if enabled == (name in self.disabled)}
        if switches:
            disabled = {name: it for name, it in (self.disabled | switches).items() if not it.enabled}
            self._save(disabled, self.unaudited if audited else [*self.unaudited, *switches.values()])
        return list(switches)

    def mark_audited(self) -> None:
        if self.unaudited:
            self._save(self.disabled, [])

    def _save(self, disabled: dict[str, Switch], unaudited: list[Switch]) -> None:
        try:
            for path in (self._copy, self.path):  # the one that counts is last
                replace_file(path, _encoded(disabled, unaudited), _MODE)
        except OSError as error:
            raise UserError(f"cannot write {self.path}: {error.strerror}; nothing has changed") from None
        self.disabled, self.unaudited = disabled, unaudited


class _AllDisabled(DisabledDevices):
    def __init__(self, plan: Plan) -> None:
        self._names = list(plan.devices)
        super().__init__(plan.settings.state_dir)

    def _read(self) -> None:
        from pipeline.runtime.database import set_aside

        self.disabled = {name: Switch(name, False, "gateway", _now()) for name in self._names}
        self.unaudited = list(self.disabled.values())
        cause = "with no whole copy, every device is out of service until `ringway device enable`"
        try:  # the copy first: at no time may there be neither file
            replace_file(self._copy, _encoded(self.disabled, self.unaudited), _MODE)
            set_aside(self.path, ValueError(cause))
        except OSError as error:
            log.error("%s is damaged (%s), and cannot be replaced: %s", self.path, cause, error)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _encoded(disabled: dict[str, Switch], unaudited: list[Switch]) -> bytes:
    lists = {"disabled": [it._asdict() for it in disabled.values()], "unaudited": [it._asdict() for it in unaudited]}
    return json.dumps({"format": FORMAT, "checksum": _checksum(lists)} | lists, indent=1).encode()


def _decoded(path: Path) -> tuple[dict[str, Switch], list[Switch]]:
    content = json.loads(path.read_bytes())
    if content["format"] > FORMAT:
        raise UserError(f"{path} is from a newer Ringway; upgrade this one")
    lists = {key: content[key] for key in ("disabled", "unaudited")}
    if content["checksum"] != _checksum(lists):  # one wrong letter in a name is still JSON
        raise ValueError(path)
    return {it["device"]: Switch(**it) for it in lists["disabled"]}, [Switch(**it) for it in lists["unaudited"]]


def _checksum(lists: object) -> int:
    return zlib.crc32(json.dumps(lists).encode())


def with_disabled(plan: Plan, names: Container[str]) -> Plan:
    devices = {name: device.disabled() if name in names else device for name, device in plan.devices.items()}
    return replace(plan, devices=devices)
