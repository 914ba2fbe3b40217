import csv
from xml.etree import ElementTree

import numpy as np
import pytest

from tools.benchmarks.load import Load
from tools.trials.soak.run import Soak
from tools.trials.soak.verdict import Row, row_failures, trend_failures


def test_a_short_soak_does_every_chore_and_passes(tmp_path):
    soak = Soak(tmp_path, Load(devices=2, tags=500), seconds=15, compress=500, row_seconds=5)
    soak.run()
    assert soak.failures == []
    *_, last = csv.DictReader((tmp_path / "soak.csv").read_text().splitlines())
    assert all(int(last[name]) for name in ("received", "checked", "visits", "writes", "jobs", "links", "open_files"))
    assert int(last["outputs"]) and int(last["looks"])
    assert len(ElementTree.parse(tmp_path / "soak.svg").findall(".//{*}polyline")) == 6


def steady(minute, **changes):
    values = 1000 * minute
    row = Row(60.0 * minute, values, values, 0, 0, 200.0, 90.0, 50, 0, 0, values, values, *[0] * 7)
    return row._replace(**changes)


@pytest.mark.parametrize(
    ("changes", "failures"),
    [
        ({}, []),
        ({"dropped": 1, "received": 2001}, ["1 values were dropped"]),
        ({"received": 2001}, ["the counters do not add up"]),
        ({"lost": 1}, ["an output lost values"]),
        ({"restarts": 1}, ["a process was restarted"]),
        ({"dispatched": 1000, "in_flight": 1000}, ["nothing was dispatched"]),
        ({"checked": 998}, ["2 values had not reached the subscriber a row later"]),
    ],
)
def test_what_fails_a_row(changes, failures):
    assert list(row_failures(steady(2, **changes), steady(1))) == failures


@pytest.mark.parametrize("minutes", [30, 1440])
@pytest.mark.parametrize(
    ("added", "leaks"),
    [
        pytest.param(lambda minute: 70 * minute / 1440, True, id="70 MB a day"),
        pytest.param(lambda minute: 30 * minute / 1440, False, id="30 MB a day"),
        pytest.param(lambda minute: 10 * min(minute, 9), False, id="warming up"),
        pytest.param(lambda minute: 8 * (minute > 20), False, id="one step"),
        pytest.param(lambda minute: minute // 3, True, id="step after step"),
        pytest.param(lambda minute: minute / 10 + 30 * (minute % 7 == 0), True, id="a leak under peaks"),
    ],
)
def test_only_lasting_growth_is_a_leak(minutes, added, leaks):
    noise = np.random.default_rng(0).normal(0, 0.01, minutes + 1)
    rows = [steady(minute, megabytes=200 + added(minute) + noise[minute]) for minute in range(1, minutes + 1)]
    assert bool(list(trend_failures(rows))) == leaks


def test_open_files_may_vary_and_may_not_grow():
    assert not list(trend_failures([steady(minute, open_files=50 + minute % 3) for minute in range(1, 31)]))
    assert not list(trend_failures([steady(minute, open_files=50 + 2 * (minute > 24)) for minute in range(1, 31)]))
    assert list(trend_failures([steady(minute, open_files=50 + minute // 5) for minute in range(1, 31)]))
