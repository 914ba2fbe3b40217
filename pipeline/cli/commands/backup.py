"""`ringway backup`"""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pipeline.model.errors import UserError

if TYPE_CHECKING:
    from pipeline.config.sources import Sources

app = typer.Typer()


@app.command("backup")
def backup(
    config: Annotated[Path, typer.Argument(help="The gateway's YAML file.")],
    file: Annotated[Path, typer.Argument(help="The file to make, such as line1.tar.gz.")],
) -> None:
    """Save the config, its tag files and recipes, and all state to one file. The gateway may be running."""
    from pipeline.cli.running_settings import running_settings
    from pipeline.config.summary import counted
    from pipeline.supervisor import backup as archives

    settings = running_settings(config)
    sources, doubt = _config_files(config)
    damaged = archives.back_up(settings, file, sources)
    print(f"saved {settings.state_dir} and {counted(len(sources.packed), 'config file')} to {file}")
    if doubt:
        print(doubt)
    for path in damaged:
        print(f"{path} is not in it: it is damaged.")
    if settings.jobs and settings.jobs.redis:
        print("The jobs are not in it: they are in the Redis server that jobs.redis names.")


def _config_files(config: Path) -> tuple["Sources", str]:
    """With what the user must know of them. Those that the gateway runs need not be compiled again."""
    from pipeline.cli.running_settings import running_sources
    from pipeline.config.files import are_on_disk
    from pipeline.config.load import load_plan
    from pipeline.config.report import ConfigError
    from pipeline.config.sources import Sources

    with suppress(UserError):  # a right config is saved also while the gateway does not answer
        if (running := running_sources(config)) and are_on_disk(running, config):
            return running, ""
    try:
        with (sources := Sources()).in_use():
            load_plan(config, needs_secrets=False)
    except ConfigError as error:
        running = running_sources(config)
        saved = "The backup has the one that the gateway is running" if running else "The backup has it as it is"
        return running or sources, f"The config has a mistake ({error.problems[0]}). {saved}."
    return sources, ""
