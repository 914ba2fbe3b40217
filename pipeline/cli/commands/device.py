"""`ringway device`: takes a device out of service, and back."""

import getpass
import os
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

import typer

from pipeline.formats.text import printable
from pipeline.model.errors import UserError
from pipeline.observe.client import ADMIN_SOCKET, NotRunning, StateClient, find_state_dir

app = typer.Typer(help="Take a device out of service, and back. It holds across restarts.", no_args_is_help=True)

Config = Annotated[Path, typer.Argument(help="The gateway's config file.")]
Names = Annotated[list[str], typer.Argument(help="Devices' names, or patterns such as 'press*'.")]


@app.command("disable")
def disable(config: Config, names: Names) -> None:
    """Stop all traffic to a device. Its tags turn BadOutOfService, and writes to them are refused."""
    _switch(config, _matched(config, names), enabled=False)


@app.command("enable")
def enable(config: Config, names: Names) -> None:
    """Put a disabled device back into service."""
    _switch(config, _matched(config, names), enabled=True)


def _matched(config: Path, words: list[str]) -> list[str]:
    """A pattern skips the devices that the config itself disables."""
    if not any(map(_is_pattern, words)):
        return list(dict.fromkeys(words))
    from pipeline.config.load import load_plan

    devices = [name for name, it in load_plan(config, needs_secrets=False).devices.items() if it.enabled]
    names = []
    for word in words:
        found = [name for name in devices if fnmatchcase(name, word)] if _is_pattern(word) else [word]
        if not found:
            raise UserError(f"no device matches {word!r}")
        names += found
    return list(dict.fromkeys(names))


def _is_pattern(word: str) -> bool:
    return "*" in word or "?" in word


def _switch(config: Path, names: list[str], enabled: bool) -> None:
    user = "unknown"
    with suppress(KeyError, OSError):  # a container's user may have no name
        user = os.environ.get("SUDO_USER") or getpass.getuser()
    try:
        with StateClient(find_state_dir(config) / ADMIN_SOCKET, timeout=300) as gateway:
            changed, note = gateway.call("switch_devices", names=names, enabled=enabled, user=user), ""
    except NotRunning:
        changed, note = _switch_at_rest(config, names, enabled, user), "; the gateway is not running"
    state = "enabled" if enabled else "disabled"
    for name in names:
        print(printable(f"{name} {'is now' if name in changed else 'was already'} {state}{note}"))


def _switch_at_rest(config: Path, names: list[str], enabled: bool, user: str) -> list[str]:
    from pipeline.config.disabled import DisabledDevices
    from pipeline.config.load import load_plan
    from pipeline.supervisor.instance import claim_state_dir

    plan = load_plan(config, needs_secrets=False)
    with claim_state_dir(plan.settings.state_dir):
        return DisabledDevices.mended(plan).switch(plan, names, enabled, user, audited=False)
