"""Finds the command that was asked for, and imports only that one."""

import importlib
import pkgutil
from typing import Annotated

import typer

from pipeline.cli import commands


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
