"""`ringway reload`"""

from pathlib import Path
from typing import Annotated

import typer

from pipeline.formats.text import printable
from pipeline.model.errors import UserError
from pipeline.observe.client import ADMIN_SOCKET, StateClient, find_state_dir

app = typer.Typer()


@app.command("reload")
def reload(
    config: Annotated[Path, typer.Argument(help="The gateway's YAML file.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would change, and change nothing.")] = False,
    force: Annotated[
        bool,
        typer.Option(
            "--force",
            help="Apply a file that looks cut short, or removes over half of the devices or tags, "
            "or a tag of a running job.",
        ),
    ] = False,
) -> None:
    """Apply the file to the running gateway. If the file is wrong, nothing changes."""
    with StateClient(find_state_dir(config) / ADMIN_SOCKET, timeout=300) as gateway:
        outcome = gateway.call("reload", config=str(config.absolute()), dry_run=dry_run, force=force)
    for line in outcome["changes"] or ["nothing would change" if dry_run else "nothing changed"]:
        print(printable(line))
    for line in outcome.get("overridden", ()):
        print(line)
    if outcome["needs_restart"]:
        print(f"not applied until a restart: {', '.join(outcome['needs_restart'])}")
    if outcome.get("refusal"):
        raise UserError(outcome["refusal"])
    if dry_run:
        print("This was a dry run: the gateway is as it was.")
