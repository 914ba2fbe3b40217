"""`ringway history`"""

import shutil
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pipeline.cli.times import TIME, is_age, seconds_of, time_range
from pipeline.model.errors import UserError

if TYPE_CHECKING:
    from pipeline.config.aliases import Aliases
    from pipeline.history.reader import Reader

app = typer.Typer()


class Cell(StrEnum):
    """The aggregates, by names that `--help` can list without importing NumPy."""

    HELD = "held"
    AVERAGE = "average"
    MINIMUM = "minimum"
    MAXIMUM = "maximum"
    COUNT = "count"


@app.command("history")
def history(
    config: Annotated[Path, typer.Argument(help="The gateway's config file.")],
    tags: Annotated[list[str], typer.Argument(help="Full names, aliases, or patterns such as 'oven.*'.")],
    since: Annotated[str | None, typer.Option(help=f"Start at {TIME}.")] = None,
    until: Annotated[str | None, typer.Option(help="End at a time, or an age.")] = None,
    every: Annotated[str | None, typer.Option(help="Print one table, with a row every so often, as in 1m.")] = None,
    aggregate: Annotated[
        Cell | None, typer.Option(help="What a cell of that table has. Default: the value that held at the row's time.")
    ] = None,
    draw: Annotated[bool, typer.Option("--plot", help="Draw the values instead of printing CSV.")] = False,
    covered: Annotated[
        bool, typer.Option("--covered", help="Also print what later values covered after a clock was set back.")
    ] = False,
) -> None:
    """Print the stored values of tags as CSV, or plot them. The gateway may be running or not."""
    from pipeline.config.load import load_aliases
    from pipeline.history.reader import reading
    from pipeline.history.schema import history_path
    from pipeline.model.selection import is_wild
    from pipeline.publisher import history_csv
    from pipeline.publisher.history_access import LATEST, Aggregate, UnreadableHistory

    start, end = time_range(since, until)
    if aggregate and not every:
        raise UserError("--aggregate needs --every, as in --every 1m")
    if every and (draw or covered):
        raise UserError("--every goes with neither --plot nor --covered")
    settings, aliases = load_aliases(config)
    path = history_path(settings.state_dir)
    try:
        with reading(path, covered_too=covered) as reader:
            names = _select(tags, reader.names(), aliases, path)
            if draw:
                _plot(reader, names, start if since else None, end if until else None)
            elif every:
                step = _step(every)
                if not since:
                    start = min(reader.nearest(name, start, before=False) or LATEST for name in names.values())
                if not since or is_age(since):
                    start -= start % step
                end = end if until else reader.whole_until + 1
                kind = Aggregate(aggregate or Cell.HELD)
                sys.stdout.writelines(history_csv.resampled(reader, names, start, end, step, kind))
            elif len(tags) == 1 and not is_wild(tags[0]):
                sys.stdout.writelines(history_csv.one_tag(reader, names[tags[0]], start, end))
            else:
                sys.stdout.writelines(history_csv.several_tags(reader, names, start, end))
    except UnreadableHistory as error:
        raise UserError(str(error)) from None


def _select(patterns: list[str], stored: list[str], aliases: "Aliases", path: Path) -> dict[str, str]:
    """Each tag's own name, under the name that picked it."""
    from pipeline.model.selection import is_wild, pick

    own = dict(zip(stored, stored, strict=True))
    only = None if any(map(is_wild, patterns)) else [name for name in patterns if name not in own]
    try:
        return pick(patterns, own | aliases.of(own, only))
    except KeyError as error:
        [pattern] = error.args
        advice = _advice(pattern, [*own, *aliases.of(own)])
        raise UserError(f"{path} holds nothing for {pattern!r}{advice}") from None


def _advice(pattern: str, names: list[str]) -> str:
    from pipeline.config.report import suggest

    for below in (f"{pattern}.", f"{pattern}/"):
        if any(name.startswith(below) for name in names):
            return f"; for the tags under it, give {below + '*'!r}"
    return f". A tag needs `history: true`{suggest(pattern, names, 'check the name too')}"


def _plot(reader: "Reader", names: dict[str, str], since: int | None, until: int | None) -> None:
    from pipeline.formats.plain import iso_time
    from pipeline.history.plot import plot
    from pipeline.publisher.history_access import EARLIEST, LATEST

    size, drawn = shutil.get_terminal_size(), False
    height = max(min((size.lines - 3) // len(names) - 1, 20), 2 if len(names) == 1 else 4)
    firsts = (reader.nearest(name, EARLIEST, before=False) or LATEST for name in names.values())
    lasts = (reader.nearest(name, LATEST, before=True) or 0 for name in names.values())
    start = min(firsts) if since is None else since
    end = max(*lasts, reader.whole_until, start) if until is None else until
    for shown, name in names.items():
        if lines := plot(reader.holding(name, start, end), start, end, size.columns, height):
            print(f"{shown}, from {iso_time(start * 1000)} to {iso_time(end * 1000)}", *lines, sep="\n")
            drawn = True
    if not drawn:
        raise UserError(f"{', '.join(list(names)[:5])}: there are no numbers to plot in that time")


def _step(text: str) -> int:
    try:
        if 0.001 <= (seconds := seconds_of(text)) <= 1e9:
            return round(seconds * 1e6)
    except ValueError:
        pass
    raise UserError(f"--every needs a duration of 1ms or more, such as 10s or 1m, and not {text!r}")
