"""The manual's configs and queries, with a real gateway, and what `check` says of mistakes in them."""

import re
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from pipeline.cli.app import build_app
from tests.support.databases import Postgres
from tests.support.gateway import Gateway, wait_until
from workers.modbus.simulator import ModbusSimulator

DOCS = Path(__file__).parents[3] / "docs"
GRAFANA_MACROS = {
    "$__timeFrom()": "'2001-01-01T00:00:00Z'",
    "$__timeFilter(time)": "time BETWEEN '2001-01-01T00:00:00Z' AND '2200-01-01T00:00:00Z'",
    "$timeFilter": "time > now() - 1h",
}


def blocks(page, language):
    text = (DOCS / page).read_text("utf-8")
    for macro, meaning in GRAFANA_MACROS.items():
        text = text.replace(macro, meaning)
    return re.findall(rf"(?s)```{language}\n(.*?)```", text)


def test_the_pages_work_as_written_and_a_killed_forwarder_repeats_no_row(tmp_path, influx):
    set_up, parts = blocks("a-row-for-each-part.md", "sql")
    grant, trend, annotations, influx_trend = blocks("grafana.md", "sql")
    (config, _), (_, to_influx) = blocks("a-row-for-each-part.md", "yaml"), blocks("grafana.md", "yaml")
    (tmp_path / "db-password").write_text("choose-one\n")
    influx.create("plant")
    with Postgres() as postgres, ModbusSimulator() as press:
        postgres.query("postgres", "DROP USER ringway")
        for statement in set_up.splitlines():
            postgres.query("postgres", statement)
        config = yaml.safe_load(config.replace("192.0.2.21:5432", f"127.0.0.1:{postgres.port}"))
        config["devices"]["press1"] |= {"host": "127.0.0.1", "port": press.port, "timeout": "20s"}
        config["outputs"] |= yaml.safe_load(to_influx.replace("192.0.2.22:8086", f"127.0.0.1:{influx.port}"))["outputs"]
        config["alarms"] = {"hard": {"when": "press1.force > 30", "message": "Too hard"}}

        def make_part(force, order):
            press.hr[1], press.hr[2] = force, order
            for done in (0, 1):
                press.hr[0] = done
                wait_until(lambda done=done: [row[1] for row in postgres.series("plant", "press1.done")][-1:] == [done])

        with Gateway(tmp_path, config) as gateway:
            make_part(215, 7)
            wait_until(lambda: postgres.query("plant", parts))
            gateway.child("forwarder").kill()
            make_part(340, 8)
            wait_until(lambda: len(postgres.query("plant", parts)) > 1)
            shown = str(gateway.state())
        assert "choose-one" not in shown + gateway.log()
        assert [row[1:] for row in postgres.query("plant", parts)] == [(7, 21.5), (8, 34.0)]

        postgres.query("plant", grant)
        forces = [value for _, value in postgres.query("plant", trend, user="grafana")]
        assert 21.5 in forces and forces[-2:] == [34.0, None]
        assert [row[1:] for row in postgres.query("plant", annotations, user="grafana")] == [("Too hard", "hard")]
        values, events, clean_up = blocks("outputs/postgres.md", "sql")
        postgres.query("plant", clean_up)
        assert postgres.query("plant", values)[1][1] == 34 and postgres.query("plant", events)[0][1] == "hard"
    assert [row[1] for row in influx.query("plant", influx_trend)][-2:] == [34, None]
    assert influx.query("plant", *blocks("outputs/influx.md", "sql"))[1][1:] == (34, 0)


def check(directory, outputs):
    for secret in ("db-password", "influx-token"):
        (directory / secret).write_text("secret\n")
    devices = blocks("a-row-for-each-part.md", "yaml")[0].partition("outputs:")[0]
    (directory / "line1.yaml").write_text(devices + outputs)
    return CliRunner().invoke(build_app("check"), ["check", str(directory / "line1.yaml")])


@pytest.mark.parametrize("page", ["outputs/postgres.md", "outputs/influx.md", "grafana.md"])
def test_the_configs_pass_check(tmp_path, page):
    result = check(tmp_path, blocks(page, "yaml")[0])
    assert result.exit_code == 0, result.output


def test_the_trigger_on_a_counter_passes_check(tmp_path):
    config, counted = map(yaml.safe_load, blocks("a-row-for-each-part.md", "yaml"))
    config["outputs"]["db"] |= counted["outputs"]["db"]
    result = check(tmp_path, yaml.safe_dump({"outputs": config["outputs"]}))
    assert result.exit_code == 0, result.output


DB = "type: postgres, url: 'postgresql://ringway@192.0.2.21/plant'"


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (DB + ", rows: {parts: {when: press1.don}}", "there is no tag 'press1.don'"),
        (DB + ", rows: {parts: {when: press1.force}}", "where true or false is needed"),
        (DB + ", rows: {parts: {when: 'true'}}", "must depend on a tag"),
        (DB + ", rows: {parts: {when: press1.done, columns: {f: press1.forse}}}", "did you mean 'press1.force'"),
        (DB + ", rows: {parts: {when: press1.done, columns: {time: press1.force}}}", "has a column 'time' already"),
        (DB + ", rows: {parts: {columns: {f: press1.force}}}", "give `when`, for a bit"),
        (DB + ", rows: {parts: {on_change: press1.ordr}}", "did you mean 'press1.order'"),
        (DB + ", rows: {mes.parts: {when: press1.done}}", "leave out the schema"),
        (DB + ", rows: {ringway_values: {when: press1.done}}", "are taken"),
        (DB + f", rows: {{{'ü' * 32}: {{when: press1.done}}}}", "1 to 63 bytes"),
        ("type: postgres, url: 'postgresql://ringway:hunter2/x@192.0.2.21/plant'", "with the key `password`"),
        ("type: postgres, url: 'mysql://ringway:hunter2@192.0.2.21/plant'", "postgresql://USER"),
        ("type: influx, url: 'http://ringway:hunter2@192.0.2.22', bucket: plant", "a login goes in"),
        ("type: influx, url: '192.0.2.22:8086', bucket: plant", "http://HOST"),
        ("type: influx, url: 'http://192.0.2.22'", "either `bucket` or"),
    ],
)
def test_check_names_the_mistake(tmp_path, keys, words):
    result = check(tmp_path, f"outputs:\n  db: {{{keys}}}\n")
    said = " ".join(f"{result.output} {result.exception}".split())
    assert result.exit_code and words in said and "hunter2" not in said
