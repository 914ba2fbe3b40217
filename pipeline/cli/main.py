"""Finds the command that was asked for, and imports only that one."""

import gc
import importlib
import os
import pkgutil
import sys
from typing import Annotated

import typer

from pipeline.cli import commands
from pipeline.formats.text import printable
from pipeline.model.errors import UserError

_RUN_A_GATEWAY = ("run", "demo")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"ringway {version('ringway')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """An industrial edge gateway. `ringway demo` shows it at work."""


def build_app(only: str = "") -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, callback=_options)
    # A trailing underscore lets a module be named after a keyword.
    modules = {module.name.rstrip("_"): module.name for module in pkgutil.iter_modules(commands.__path__)}
    for name in [only] if only in modules else modules:
        command: typer.Typer = importlib.import_module(f"{commands.__name__}.{modules[name]}").app
        is_group = len(command.registered_commands) > 1 or command.registered_groups
        app.add_typer(command, name=name if is_group else None)
    return app


def _tune_for_a_short_life() -> None:
    """Most of a command's time goes into imports, which leave nothing to collect."""
    gc.set_threshold(200_000)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start threads that nothing uses
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # it would search every installed package for them


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else ""
    if name not in _RUN_A_GATEWAY:
        _tune_for_a_short_life()
    try:
        build_app(name)(prog_name="ringway")
    except (UserError, OSError) as error:
        sys.exit("\n".join(map(printable, str(error).split("\n"))))  # it may quote a device
    finally:
        gc.freeze()  # or Python walks every object several times on its way out
