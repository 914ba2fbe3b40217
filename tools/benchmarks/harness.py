"""What every scenario uses: sizes, CPU clocks, peer processes and result rows."""

import subprocess
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import TypeVar

import psutil

from pipeline.supervisor import usage
from tests.support.gateway import wait_until

ROOT = Path(__file__).parents[2]
PEERS = ROOT / "tools" / "benchmarks" / "peers"
COLUMNS = ("Measure", "Ringway", "Peer", "Ratio", "Target")
T = TypeVar("T")


@dataclass(frozen=True)
class Bench:
    root: Path
    smoke: bool  # tiny sizes: checks that a scenario works, and measures nothing

    def size(self, full: T, smoke: T) -> T:
        return smoke if self.smoke else full

    @property
    def seconds(self) -> float:
        """How long to measure a steady load."""
        return self.size(10.0, 2.0)

    def directory(self) -> Path:
        return Path(mkdtemp(dir=self.root))


@dataclass(frozen=True)
class Row:
    """With a peer, `target` is the least ratio in our favour. With none, it is a bound on `ours`."""

    measure: str
    unit: str
    ours: float
    peer_name: str = ""
    peer: float | None = None
    target: float | None = None
    more_is_better: bool = False

    @property
    def ratio(self) -> float | None:
        if self.peer is None:
            return None
        return self.ours / self.peer if self.more_is_better else self.peer / self.ours

    @property
    def met(self) -> bool:
        if self.target is None:
            return True
        if self.ratio is not None:
            return self.ratio >= self.target
        return self.ours >= self.target if self.more_is_better else self.ours <= self.target

    def markdown(self) -> str:
        peer = "" if self.peer is None else f"{self.peer_name}: {figure(self.peer)}"
        ratio = "" if self.ratio is None else f"{figure(self.ratio)}×"
        target = ""
        if self.target is not None:
            bound = f"{self.target:g}×" if ratio else f"{'≥' if self.more_is_better else '≤'} {self.target:g}"
            target = bound + ("" if self.met else " **missed**")
        return f"| {self.measure} | {figure(self.ours)} {self.unit} | {peer} | {ratio} | {target} |"


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def cpu_seconds(pids: Iterable[int]) -> float:
    return sum(map(usage.cpu_seconds, pids))


def megabytes(pids: Iterable[int]) -> float:
    """Resident memory, in which a library, a ring or a page that forks share counts once."""
    private, mapped = 0, Counter[str]()
    for pid in pids:
        parts = psutil.Process(pid).memory_maps()
        # Only a process and its forks can share an anonymous page, so their shares of it add up to one.
        rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
        private += 1024 * int(rollup.partition("Pss_Anon:")[2].split()[0])
        mapped |= Counter({part.path: part.rss - part.anonymous for part in parts})
    return (private + mapped.total()) / 1e6


def pss_megabytes(pids: Iterable[int]) -> float:
    """The kernel's proportional set size. It is less while other programs map the same libraries, as a client does."""
    return sum(psutil.Process(pid).memory_full_info().pss for pid in pids) / 1e6


@contextmanager
def peer_process(bench: Bench, command: Sequence[object]) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a program from the project's root. It must print "ready" once it serves."""
    output = bench.directory() / "output"
    with output.open("wb") as log:
        process = subprocess.Popen([str(word) for word in command], stdout=log, stderr=log, cwd=ROOT)
    try:
        wait_until(lambda: process.poll() is not None or "ready" in output.read_text().splitlines(), 600)
        assert process.poll() is None, output.read_text()
        yield process
    finally:
        process.kill()
        process.wait()
