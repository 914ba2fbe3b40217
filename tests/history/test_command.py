"""`ringway history` on a file with known content, with the config and the commands of the manual."""

import csv
import io
import re
import shlex
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from pipeline.cli.app import build_app
from pipeline.cli.times import time_range
from pipeline.config.load import load_plan
from pipeline.history.schema import history_path
from pipeline.history.writer import Writer
from pipeline.model.batch import Batch
from pipeline.model.errors import UserError
from pipeline.model.status import BAD_NO_COMMUNICATION
from pipeline.model.types import DataType
from tests.support.history import integers, kept, write

MANUAL = (Path(__file__).parents[2] / "docs/history.md").read_text("utf-8")
EIGHT = int(datetime(2026, 1, 31, 8, tzinfo=UTC).timestamp())
TEXTS = ["=1+1", "a\r=2", "x;=3", 'say "Tür"', "-5"]


def at(minutes):
    return int((EIGHT + 60 * minutes) * 10**6)


def text(value, when):
    batch = Batch.null(np.array([2]), np.array([DataType.STRING], np.uint8), 0, when * 1000)
    batch.boxed[2] = value
    return batch


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    path = tmp_path_factory.mktemp("command") / "gateway.yaml"
    example = re.search(r"(?s)```yaml\n(.*?)```", MANUAL)[1]
    path.write_text(f"{example}state_dir: state\naliases: {{plant/temp: oven.temp}}\n", "utf-8")
    batches = [
        integers([0, 1], [180, 200], at(-600)),
        integers([0], 190, at(0.5)),
        integers([0], 0, at(2), BAD_NO_COMMUNICATION),
        integers([0], 170, at(3)),
        *(text(value, at(n)) for n, value in enumerate(TEXTS)),
    ]
    with closing(Writer(history_path(load_plan(path).settings.state_dir))) as writer:
        write(writer, kept("oven.temp", "oven.setpoint", "press.label"), batches)
    return path


def run(config, *words):
    result = CliRunner().invoke(build_app("history"), ["history", str(config), *words], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout_bytes.decode()


def rows(config, *words):
    return list(csv.reader(io.StringIO(run(config, *words), newline="")))


def test_the_commands_of_the_manual_print_what_it_shows(config):
    examples = re.findall(r"(?m)^\$ ringway history gateway.yaml (.*)\n((?:[^$`].*\n)*)", MANUAL)
    assert sum(bool(shown) for _, shown in examples) >= 2
    for line, shown in examples:
        printed = run(config, *shlex.split(line.partition(" > ")[0]))
        assert printed == shown if shown else printed.count("\n") > 1


def test_a_steady_tag_starts_with_the_value_that_held(config):
    assert rows(config, "oven.setpoint", "--since", "1h") == [
        ["time", "value", "status"],
        ["2026-01-30T22:00:00.000000Z", "200", "Good"],
    ]
    assert "200 ┤⣀⣀⣀" in run(config, "oven.setpoint", "--since", "1h", "--plot")


def test_several_tags_come_in_order_of_time_and_each_once(config):
    header, *found = rows(config, "plant/temp", "oven.*")
    assert header == ["time", "tag", "value", "status"]
    assert [row[1:3] for row in found] == [
        ["plant/temp", "180"],
        ["oven.setpoint", "200"],
        *(["plant/temp", value] for value in ("190", "", "170")),
    ]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("held", "180 190  170"), ("minimum", "180 190  170"), ("maximum", "190 190  170"), ("count", "1 0  1")],
)
def test_a_table_has_a_row_for_each_interval(config, kind, expected, monkeypatch):
    monkeypatch.setattr("pipeline.publisher.history_csv._CELLS_AT_ONCE", 3)
    span = "--since", "2026-01-31T08:00Z", "--until", "2026-01-31T08:04Z"
    found = rows(config, "oven.temp", *span, "--every", "1m", "--aggregate", kind)
    assert [value for _, value in found[1:]] == expected.split(" ")


def test_a_table_starts_on_a_round_time_and_ends_with_the_record(config):

    found = rows(config, "oven.setpoint", "--since", "3h", "--every", "1h")
    assert [(time[13:], value) for time, value in found[1:]] == [(":00:00.000000Z", "200")] * 4


def test_text_stays_text(config):
    expected = ["'=1+1", "a\r=2", "x;=3", 'say "Tür"', "'-5"]
    assert [row[1] for row in rows(config, "press.label")[1:]] == expected
    assert [
        row[1] for row in rows(config, "press.label", "--until", "2026-01-31T08:05Z", "--every", "1m")[1:]
    ] == expected
    assert ',"x;=3",' in run(config, "press.label")


def test_it_reads_no_tags_of_the_config(config):
    broken = config.with_name("broken.yaml")
    broken.write_text(config.read_text("utf-8").replace("    tags:", "    tags_file: missing.csv\n    tags:"), "utf-8")
    with pytest.raises(UserError, match=r"missing\.csv"):
        load_plan(broken)
    assert rows(broken, "plant/temp") == rows(config, "oven.temp")


@pytest.mark.parametrize(
    ("since", "until", "meant"),
    [
        ("8:00", "17:00", ("2026-01-31T08:00", "2026-01-31T17:00")),
        ("22:00", "06:00:30", ("2026-01-30T22:00", "2026-01-31T06:00:30")),
        ("2026-01-05T22:00", "06:00", ("2026-01-05T22:00", "2026-01-06T06:00")),
    ],
)
def test_a_time_of_day_names_the_latest_shift(monkeypatch, since, until, meant):
    monkeypatch.setattr("time.time", datetime.fromisoformat("2026-01-31T12:00").timestamp)
    assert time_range(since, until) == time_range(*meant)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("oven.temp mill.*", r"holds nothing for 'mill\.\*'"),
        ("oven", r"give 'oven\.\*'"),
        ("OVEN.Temp", r"`history: true`; did you mean 'oven\.temp'"),
        ("oven.temp --since 25:00", "is not a time such as 08:00"),
        ("oven.temp --every 5", "--every needs a duration"),
        ("oven.temp --every 0", "--every needs a duration"),
        ("oven.temp --aggregate average", "needs --every"),
        ("oven.temp --every 1m --plot", "neither"),
        ("press.label --plot", "no numbers"),
    ],
)
def test_mistakes_are_named(config, words, message):
    with pytest.raises(UserError, match=message):
        run(config, *words.split())


def test_a_tag_that_is_named_twice_has_two_columns(config):
    header, *found = rows(config, "plant/temp", "oven.temp", "--until", "2026-01-31T08:01Z", "--every", "1h")
    assert header == ["time", "plant/temp", "oven.temp"]
    assert found[-1][1:] == ["180", "180"]


@pytest.mark.parametrize(
    "keys", ["alias: 'site/north/{device}/{tag}'", "template: zoned\n    vars: {zone: north}"], ids=["own", "inherited"]
)
def test_the_aliases_that_a_device_gives_are_known(config, keys):
    other = config.with_name("aliased.yaml")
    written = config.read_text("utf-8").replace("    tags:", f"    {keys}\n    tags:")
    other.write_text(written + "templates: {zoned: {alias: 'site/{zone}/{device}/{tag}'}}\n", "utf-8")
    table = "--until", "2026-01-31T08:01Z", "--every", "1h"
    header, *found = rows(other, "site/north/oven/*", *table)
    assert header[1:] == [alias for alias in load_plan(other).aliases if alias.startswith("site/")]
    assert found == rows(config, "oven.*", *table)[1:]
    assert rows(other, "site/north/oven/temp") == rows(config, "oven.temp")
    assert rows(other, "plant/*", *table)[0] == ["time", "plant/temp"]
    with pytest.raises(UserError, match=r"give 'site/north/\*'"):
        run(other, "site/north")
