"""The command behind tools/soak."""

import argparse
import logging
import sys
from pathlib import Path
from tempfile import mkdtemp

from tools.benchmarks.load import Load
from tools.trials.soak.run import Soak
from tools.trials.soak.verdict import growth, halves, warm

parser = argparse.ArgumentParser("tools/soak", formatter_class=argparse.ArgumentDefaultsHelpFormatter)
parser.add_argument("--minutes", type=float, default=24 * 60, help="how long to run")
parser.add_argument("--compress", action="store_true", help="fit a day's clients, writes, jobs and reloads into it")
parser.add_argument("--devices", type=int, default=10, help="of 5,000 tags each")
parser.add_argument("--out", type=Path, help="where soak.csv, soak.svg and the log go, if not a temporary directory")
options = parser.parse_args()

logging.getLogger("asyncua").setLevel(logging.CRITICAL)
directory = (options.out or Path(mkdtemp(prefix="ringway-soak-"))).resolve()
directory.mkdir(parents=True, exist_ok=True)
print(f"Writing to {directory}", flush=True)
compress = 24 * 60 / options.minutes if options.compress else 1
soak = Soak(directory, Load(devices=options.devices), 60 * options.minutes, compress)
soak.run()

if soak.rows:
    last = soak.rows[-1]
    print(f"{last.seconds / 60:.1f} minutes: {last.checked:,} values checked, {last.dropped:,} dropped,")
    print(f"{last.visits:,} visits, {last.writes:,} writes, {last.jobs:,} jobs, {last.reloads:,} reloads,")
    print(f"{last.links:,} values through a link, {last.outputs:,} followed to the outputs,")
    print(f"{last.looks:,} looks at the pages")
    if rows := warm(soak.rows):
        early, late = map(growth, halves(rows))
        print(f"Memory after the warm-up: {growth(rows):+.0f} MB a day ({early:+.0f}, then {late:+.0f})")
    else:
        print("Too short to judge the growth of memory and open files")
print("\n".join(f"FAILED: {failure}" for failure in soak.failures) or "Passed")
sys.exit(bool(soak.failures))
