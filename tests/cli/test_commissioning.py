"""`read`, `write`, `browse` and `simulate`, as an engineer types them."""

import json
import subprocess
from contextlib import contextmanager

import pytest
import yaml
from typer.testing import CliRunner

from pipeline.cli.app import build_app
from pipeline.config.load import load_plan
from pipeline.model.driver import load_driver
from pipeline.model.errors import UserError
from tests.support.gateway import PATIENCE, RINGWAY, free_port, ringway, wait_until
from workers.modbus.simulator import ModbusSimulator


def run(*words):
    """The output, then the message of a failure. Any other exception would be a traceback."""
    result = CliRunner().invoke(build_app(words[0]), [str(word) for word in words])
    if result.exception and not isinstance(result.exception, UserError):
        raise AssertionError(result.output) from result.exception
    return result.output + (f"FAILED {result.exception}" if result.exception else "")


@contextmanager
def in_background(path, *words):
    with path.open("w") as out, path.with_suffix(".err").open("w") as errors:
        process = subprocess.Popen([RINGWAY, *map(str, words)], stdout=out, stderr=errors)
    try:
        yield path.with_suffix(".err")
        process.terminate()
        assert process.wait(PATIENCE) == 0
    finally:
        process.kill()


@pytest.fixture
def device():
    with ModbusSimulator() as device:
        device.flags = ["--driver", "modbus", "--host", "127.0.0.1", "--port", device.port]
        yield device


@pytest.fixture
def config(device, tmp_path):
    tags = {
        "temp": {"address": "hr0", "type": "int16", "scale": 0.1, "unit": "°C"},
        "goal": {"address": "hr1", "type": "int16", "scale": 0.1, "writable": True, "min": -10, "max": 90},
    }
    oven = {"driver": "modbus", "host": "127.0.0.1", "port": device.port, "timeout": "20s", "tags": tags}
    (tmp_path / "plant.yaml").write_text(yaml.safe_dump({"devices": {"oven": oven, "kiln": oven | {"unit_id": 2}}}))
    return ["--config", tmp_path / "plant.yaml", "--device", "oven"]


def test_a_unit_is_printed_whatever_the_locale(config, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert "°C" in ringway("read", *config, "temp").stdout


def test_read_shows_a_register_raw_without_a_type(device):
    device.set(3, 65535)
    device.co[1] = True
    assert run("read", *device.flags, "hr3", "co1").split() == ["hr3", "uint16", "65535", "co1", "bool", "true"]


def test_read_shows_all_four_orders(device):
    device.set(0, [0x5000, 0x449A])
    lines = run("read", *device.flags, "hr0", "--type", "float32", "--orders").splitlines()
    assert [line.split()[1] for line in lines] == ["ABCD", "CDAB", "BADC", "DCBA"]
    assert [line.endswith(" 1234.5") for line in lines] == [False, True, False, False]


def test_read_takes_the_tags_of_a_config(device, config):
    device.set(0, [215, 3])
    assert run("read", *config, "oven.temp").split() == ["temp", "int16", "21.5", "°C"]
    lines = [json.loads(line) for line in run("read", *config, "--json").splitlines()]
    assert {line["tag"]: line["value"] for line in lines} == {"temp": 21.5, "goal": 0.3}


def test_read_prints_what_it_can_and_fails_for_the_rest(device):
    device.holes = {1}
    result = ringway("read", *device.flags, "hr0", "hr1")
    assert result.returncode == 1
    assert "hr0  uint16  0" in result.stdout
    assert "does not have" in result.stdout
    assert result.stderr.endswith("refuses hr1 with exception 2 (it has no such address)\n1 of 2 could not be read\n")


def test_text_from_a_device_cannot_steer_the_terminal(device):
    device.set(0, b"\x1b[2J")
    assert r'"\u001b[2J"' in run("read", *device.flags, "hr0", "--type", "string", "--length", 4)


def test_nan_is_valid_json(device):
    device.set(0, float("nan"), ">f4")
    assert json.loads(run("read", *device.flags, "hr0", "--type", "float32", "--json"))["value"] == "NaN"


def test_watch_prints_changes_and_outlives_a_lost_device(device, tmp_path):
    out = tmp_path / "out"
    with in_background(out, "read", *device.flags, "--set", "poll=20ms", "hr0", "hr1", "--watch") as errors:
        wait_until(lambda: "hr1" in out.read_text())
        device.set(0, 1234)
        wait_until(lambda: " 1234\n" in out.read_text())
        assert out.read_text().count("hr1") == 1
        device.stop()
        wait_until(errors.read_text)
        device.set(0, 4321)
        device.start()
        wait_until(lambda: " 4321\n" in out.read_text())


@pytest.mark.parametrize(
    ("words", "registers"),
    [
        (["hr0", "-5", "--type", "int16"], [0xFFFB]),
        (["hr0", "0x1F", "--type", "uint16"], [31]),
        (["hr0", "010", "--type", "uint16"], [10]),
        (["hr0", "1234,5", "--type", "float32", "--order", "cdab"], [0x5000, 0x449A]),
        (["hr0", str(2**64 - 2), "--type", "uint64"], [0xFFFF, 0xFFFF, 0xFFFF, 0xFFFE]),
        (["hr0", "1", "-2", "--type", "int16[2]"], [1, 0xFFFE]),
        (["hr0", "21.5", "--type", "int16", "--tag", "scale=0.1"], [215]),
        (["hr0", "007", "--type", "string", "--length", "4"], [0x3030, 0x3700]),
        (["hr0.9", "on"], [512]),
    ],
)
def test_write(device, words, registers):
    assert "written; it was" in run("write", *device.flags, *words)
    assert [write.values for write in device.writes] == [registers]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["hr0", "5"], "needs a type"),
        (["hr0", "40000", "--type", "int16"], "does not fit hr0 (int16)"),
        (["hr0", "1.5", "--type", "int16"], "does not fit"),
        (["hr0", "1,000", "--type", "int16"], "ambiguous"),
        (["hr0", "9007199254740993.0", "--type", "int64"], "rounded"),
        (["hr0", "nan", "--type", "float32"], "not a finite number"),
        (["hr0", "1", "2", "--type", "int16"], "takes 1 value, not 2"),
        (["hr0", "abcde", "--type", "string", "--length", "4"], "length 4"),
        (["hr0", "--hepl", "--type", "string", "--length", "8"], "no option --hepl"),
        (["co0", "2"], "neither true nor false"),
        (["ir0", "1", "--type", "int16"], "cannot be writable"),
    ],
)
def test_a_wrong_write_sends_nothing(device, words, message):
    assert message in run("write", *device.flags, *words).partition("FAILED")[2]
    assert not [request for request in device.requests if request.function > 4]


def test_write_keeps_the_rules_of_a_named_tag(device, config):
    assert "FAILED temp is read-only" in run("write", *config, "temp", 1)
    assert "max 90" in run("write", *config, "goal", 91)
    assert "is now -2.5" in run("write", *config, "goal", -2.5)
    assert [write.values for write in device.writes] == [[65536 - 25]]


def test_a_refused_write_fails(device):
    device.refuse_writes = 4
    assert "FAILED co0: the write is BadDeviceFailure" in run("write", *device.flags, "co0", "true")


def test_an_unconfirmed_write_says_that_its_outcome_is_unknown(device, monkeypatch):
    answer = device.answer

    def fall_silent_on_a_write(pdu):
        device.silent = pdu[0] > 4
        return answer(pdu)

    monkeypatch.setattr(device, "answer", fall_silent_on_a_write)
    assert "may or may not" in run("write", *device.flags, "--set", "timeout=2s", "co0", "true")
    assert len(device.writes) == 1


def test_mistakes_name_their_cause(device, config):
    assert "--driver and --host" in run("read", "hr0")
    assert "did you mean 'modbus'" in run("read", "--driver", "modbs", "hr0")
    assert "did you mean 'unit_id'" in run("read", *device.flags, "--set", "unitid=3", "hr0")
    assert "KEY=VALUE" in run("read", *device.flags, "--set", "unit_id", "hr0")
    assert "not a Modbus address" in run("read", *device.flags, "register7")
    assert "name an address" in run("read", *device.flags)
    assert "did you mean 'temp'" in run("read", *config, "tmep")
    assert "follows its config" in run("read", *config, "temp", "--type", "float32")
    assert "leave out" in run("read", *config, "--host", "127.0.0.1")
    assert "--device; choose from kiln, oven" in run("read", *config[:2])
    assert "cannot list its tags" in run("browse", *device.flags)
    assert "did you mean 'modbus'" in run("simulate", "modbs")
    assert "cannot listen" in ringway("simulate", "modbus", "--port", device.port).stderr
    assert "Connection refused" in run("read", *device.flags[:-1], free_port(), "hr0")


@pytest.mark.parametrize("driver", ["modbus", "s7", "cip", "focas"])
def test_a_simulator_prints_a_config_that_reads_and_writes_it(driver, tmp_path):
    config = tmp_path / "simulated.yaml"
    with in_background(config, "simulate", driver) as errors:
        wait_until(lambda: errors.read_text().endswith("\n"))
        result = ringway("read", "--config", config, "--json")
        assert result.returncode == 0, result.stdout + result.stderr
        values = {line["tag"]: line["value"] for line in map(json.loads, result.stdout.splitlines())}
        tags = load_plan(config).devices[driver].tags
        assert list(values) == [tag.name for tag in tags]
        name = next(tag.name for tag in tags if tag.spec.writable and type(values[tag.name]) in (int, float))
        assert "written" in ringway("write", "--config", config, name, values[name]).stdout


@pytest.mark.parametrize("driver", ["s7", "cip", "focas"])
def test_browse_prints_a_tag_csv_that_can_be_read(driver, tmp_path):
    with load_driver(driver).simulate("127.0.0.1", 0) as simulation:
        flags = ["--driver", driver, *(f"--set={key}={value}" for key, value in simulation.keys.items())]
        listing = ringway("browse", *flags).stdout.splitlines()
        (tmp_path / "tags.csv").write_text(ringway("browse", *flags, "--csv").stdout)
        device = {"driver": driver, **simulation.keys, "tags_file": "tags.csv"}
        (tmp_path / "plant.yaml").write_text(yaml.safe_dump({"devices": {"plc": device}}))
        result = ringway("read", "--config", tmp_path / "plant.yaml")
        assert result.returncode == 0, result.stdout + result.stderr
        names = [line.split()[0] for line in listing[1:]]
        assert names
        assert set(names) <= {line.split()[0] for line in result.stdout.splitlines()}
        assert names[0] in ringway("browse", *flags, names[0].upper()).stdout
        assert "none matches" in ringway("browse", *flags, "no such*name").stderr
