"""Sets the process up for a command. Its imports are inside `main`, where a Ctrl-C is caught."""

import gc
import os
import sys

_RUN_A_GATEWAY = ("run", "demo")


def _open_closed_streams() -> None:
    """Or the next file or socket would take the number of a standard stream."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)  # the lowest free one
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode, errors="replace", closefd=False))


def _tune_for_a_short_life() -> None:
    """Most of a command's time goes into imports, which leave nothing to collect."""
    gc.set_threshold(200_000)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start threads that nothing uses
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # it would search every installed package for them


def _run(name: str) -> None:
    from pipeline.cli.app import build_app
    from pipeline.formats.text import printable
    from pipeline.model.errors import UserError

    try:
        build_app(name)(prog_name="ringway")
    except (UserError, OSError) as error:
        sys.exit("\n".join(map(printable, str(error).split("\n"))))  # it may quote a device


def main() -> None:
    try:
        _open_closed_streams()
        # In another encoding, a unit such as Ω could fail a command that has done its work.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
        name = sys.argv[1] if len(sys.argv) > 1 else ""
        if name not in _RUN_A_GATEWAY:
            _tune_for_a_short_life()
        _run(name)
    except KeyboardInterrupt:
        sys.exit(130)  # as Typer does, once it runs
    finally:
        gc.freeze()  # or Python walks every object several times on its way out
