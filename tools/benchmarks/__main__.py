"""Runs scenarios and prints a Markdown table for each. Fails if one breaks, not if it misses a target."""

import argparse
import importlib
import pkgutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tools.benchmarks import scenarios
from tools.benchmarks.harness import COLUMNS, Bench


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules(scenarios.__path__)]
    parser = argparse.ArgumentParser(prog="tools/bench")
    parser.add_argument("scenario", nargs="*", help=f"default: all of {', '.join(names)}")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, only to see that the scenarios work")
    arguments = parser.parse_args()
    if unknown := set(arguments.scenario) - set(names):
        parser.error(f"no scenario {', '.join(unknown)}; there are {', '.join(names)}")
    if len(chosen := arguments.scenario or names) == 1:
        return run(chosen[0], arguments.smoke)
    # A process each, so that none inherits the memory and the open sockets of those before it.
    command = [sys.executable, "-m", __package__, *["--smoke"] * arguments.smoke]
    broken = [name for name in chosen if subprocess.run([*command, name], check=False).returncode]
    sys.exit(f"broken: {', '.join(broken)}" if broken else 0)


def run(name: str, smoke: bool) -> None:
    scenario = importlib.import_module(f"{scenarios.__name__}.{name}")
    columns = getattr(scenario, "COLUMNS", COLUMNS)
    print(f"\n### {name}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)
    with TemporaryDirectory(prefix="ringway-bench-") as directory:
        for row in scenario.run(Bench(Path(directory), smoke)):
            print(row.markdown(), flush=True)


if __name__ == "__main__":
    main()
