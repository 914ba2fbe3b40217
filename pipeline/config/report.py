"""Collects every mistake in a user's files, each with its file and line."""

from collections.abc import Iterable
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import NamedTuple, NoReturn, TypeAlias

from pipeline.formats.text import printable
from pipeline.model.errors import UserError

MAX_PROBLEMS = 1000
_MAX_CANDIDATES = 2000  # comparing words is slow

Line: TypeAlias = int | str  # counted from 1; 0 for the whole file; or the environment variable that gave the value


class Problem(NamedTuple):
    file: str
    line: int
    message: str

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        return printable(f"{place}: {self.message}" if place else self.message)


class ConfigError(UserError):
    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = sorted(problems, key=lambda problem: problem[:2])
        lines = [str(problem) for problem in self.problems]
        if len(lines) >= MAX_PROBLEMS:
            lines.append(f"Stopped after {MAX_PROBLEMS} mistakes.")
        elif len(lines) > 1:
            lines.append(f"{len(lines)} mistakes.")
        super().__init__("\n".join(lines))


class Report:
    """The mistakes of one file. `about` gives the report of another file, which shares the list."""

    def __init__(self, file: Path | str = "") -> None:
        self.file = str(file)
        self.problems: dict[Problem, None] = {}  # a template's mistake is found once for each of its devices
        self.warnings: dict[Problem, None] = {}
        self.overridden: list[Problem] = []

    def about(self, file: Path) -> "Report":
        other = Report(file)
        other.problems, other.warnings = self.problems, self.warnings
        return other

    def add(self, line: Line, message: str) -> None:
        self.problems[self._problem(line, message)] = None
        if len(self.problems) >= MAX_PROBLEMS:
            self.finish()

    def warn(self, line: Line, message: str) -> None:
        """For what does not keep the config from running."""
        if len(self.warnings) < MAX_PROBLEMS:
            self.warnings[self._problem(line, message)] = None

    def note_override(self, line: Line, variable: str) -> None:
        self.overridden.append(self._problem(line, f"overridden by {variable} in the gateway's environment"))

    def _problem(self, line: Line, message: str) -> Problem:
        return Problem(line, 0, message) if isinstance(line, str) else Problem(self.file, line, message)

    def stop(self, line: Line, message: str) -> NoReturn:
        """For a mistake that hides whatever comes after it."""
        self.add(line, message)
        raise ConfigError(self.problems)

    def finish(self) -> None:
        if self.problems:
            raise ConfigError(self.problems)

    def place(self, line: Line) -> str:
        return line if isinstance(line, str) else f"{self.file}:{line}"


class DeviceMistakes:
    """Mistakes that only a device's tags can show. A template's is told once, with the devices if not all have it."""

    def __init__(self) -> None:
        self._users: dict[str, set[str]] = {}  # the devices of each owner, such as `templates.press`
        self._found: dict[tuple[str, Line, str], list[str]] = {}

    def count(self, owner: str, device: str) -> None:
        self._users.setdefault(owner, set()).add(device)

    def add(self, owner: str, device: str, line: Line, message: str) -> None:
        self._found.setdefault((owner, line, message), []).append(device)

    def tell(self, report: Report) -> None:
        for (owner, line, message), devices in self._found.items():
            if len(devices) < len(self._users.get(owner, ())):
                more = f" and {len(devices) - 1} more" if len(devices) > 1 else ""
                message += f" (for the device {shown(devices[0])}{more})"
            report.add(line, message)


def shown(text: str) -> str:
    """Users' text as a message quotes it: short, and with no control characters."""
    return repr(text if len(text) <= 80 else text[:77] + "...")


def suggest(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    """The end of a message about an unknown word: the nearest choice, or else `otherwise`, or else all of a few."""
    by_lower = {choice.lower(): choice for choice in islice(choices, _MAX_CANDIDATES)}
    if close := get_close_matches(word[:200].lower(), by_lower, 1):
        return f"; did you mean {shown(by_lower[close[0]])}?"
    if otherwise:
        return f"; {otherwise}"
    return f"; choose from {', '.join(by_lower.values())}" if 0 < len(by_lower) <= 40 else ""
