"""The `outputs` section, and the choice of an output's tags."""

import textwrap
from contextlib import nullcontext

import pytest
from jsonschema import Draft7Validator
from pydantic import SecretStr

from pipeline.config import outputs, schema
from pipeline.config.load import load_plan, load_settings
from pipeline.config.report import ConfigError
from pipeline.model.output import OutputSettings
from pipeline.model.selection import select
from tests.support.outputs import tag_list

PLANT = """
devices:
  oven: {driver: modbus, host: 192.0.2.1, tags: {temp: {address: hr0, type: int16}}}
  filler: {driver: opcua, host: 192.0.2.2, security: none, mirror: "i=85"}
aliases: {acme/oven/temp: oven.temp}
outputs:
"""


class VaultSettings(OutputSettings):
    token: SecretStr | None = None


class Vault:
    settings_model = VaultSettings


@pytest.fixture
def load(tmp_path, monkeypatch):
    for module in (outputs, schema):
        monkeypatch.setattr(module, "output_names", lambda: ["vault"])
        monkeypatch.setattr(module, "load_output", lambda name: Vault)

    def load(entries, how=load_plan):
        (path := tmp_path / "gateway.yaml").write_text(PLANT + textwrap.indent(entries, "  "))
        return how(path)

    return load


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("a: {}", "'type' is missing; choose from vault"),
        ("a: {type: valt}", "unknown type 'valt'; did you mean 'vault'"),
        ("a: {type: vault, tokn: x}", "outputs.a: unknown key 'tokn'; did you mean 'token'"),
        ("a: vault", "needs `key: value` lines"),
        ("../a: {type: vault}", "a name has up to 64"),
        ("a: {type: vault, tags: oven}", r"outputs.a.tags: 'oven' matches no .* write oven\.\*"),
        ("a: {type: vault, tags: [oven.tmp]}", "did you mean 'oven.temp'"),
        ("a: {type: vault, tags: ['acme/*', 'acne/*']}", "'acne/\\*' matches no tag or alias"),
        ("a: {type: vault, tags: ['oven.*.connected']}", "matches no tag or alias"),
        ("a: {type: vault, token: {env: RINGWAY_TEST_UNSET}}", "outputs.a.token: the variable .* is not set"),
    ],
)
def test_a_mistake_is_named_with_its_line(load, entry, message):
    with pytest.raises(ConfigError, match=f"gateway.yaml:7: .*{message}"):
        load(entry)


def test_patterns_may_name_aliases_status_tags_and_tags_yet_to_be_discovered(load):
    patterns = ["acme/*", "oven._status.*", "filler.LineSpeed", "fill*", "*.Speed"]
    assert load(f"a: {{type: Vault, tags: {patterns}}}").settings.outputs["a"].tags == patterns


def test_an_exclude_that_holds_nothing_back_is_warned_of(load):
    assert not load("a: {type: vault, exclude: ['*', 'acme/*', 'filler.x', 'oven.*.connected']}").warnings
    [warning] = load("a: {type: vault, exclude: [oven]}").warnings
    assert "gateway.yaml:7: outputs.a.exclude: 'oven' matches no tag" in warning and "write oven.*" in warning


@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        ("type: sparkplug, group: g", "type: sparkplug, group: g, node: gateway, port: 1883", "`group` and `node`"),
        ("type: sparkplug, group: g, client_id: x", "type: mqtt, client_id: x", "`client_id`"),
        ("type: sparkplug, group: g", "type: sparkplug, group: g, node: other", None),
        ("type: mqtt, client_id: x", "type: mqtt, client_id: x, port: 1884", None),
        ("type: mqtt", "type: mqtt", None),
    ],
)
def test_two_outputs_may_not_be_the_same_client_of_one_broker(tmp_path, first, second, shared):
    (path := tmp_path / "gateway.yaml").write_text(f"{PLANT}  a: {{{first}}}\n  b: {{{second}}}\n")
    with pytest.raises(ConfigError, match=f":8: outputs.b: .* broker and {shared} as a") if shared else nullcontext():
        assert list(load_plan(path).settings.outputs) == ["a", "b"]


def test_a_secret_is_read_from_its_file_and_shows_nowhere(load, tmp_path):
    entry = "a: {type: vault, token: {file: token}}"
    assert load(entry, load_settings).name == "gateway"  # commands do without it
    (tmp_path / "token").write_text("hunter2\n")
    settings = load(entry).settings
    assert settings.outputs["a"].token.get_secret_value() == "hunter2"
    assert "hunter2" not in repr(settings)


def test_the_schema_knows_each_types_keys(load):
    validator = Draft7Validator(schema.config_schema())
    assert validator.is_valid({"outputs": {"a": {"type": "vault", "token": "x"}}, "spool": {"flush": "2s"}})
    assert not validator.is_valid({"outputs": {"a": {"type": "vault", "tokn": "x"}}})
    assert not validator.is_valid({"outputs": {"a": {"type": "valt"}}})


@pytest.mark.parametrize(
    ("patterns", "exclude", "chosen"),
    [
        (["*"], [], ["d.a", "d.b[0]", ""]),
        (["acme/*"], [], ["acme/a", "", ""]),
        (["acme/*", "*"], [], ["acme/a", "d.b[0]", ""]),
        (["*", "*._status.*"], ["acme/*"], ["", "d.b[0]", "d._status.connected"]),
        (["d.b[0]", "d._status.connected"], [], ["", "d.b[0]", "d._status.connected"]),
    ],
)
def test_a_tag_is_sent_under_the_first_name_that_matches(patterns, exclude, chosen):
    tags = tag_list(dict.fromkeys(["d.a", "d.b[0]", "d._status.connected"], "bool"), {"acme/a": "d.a"})
    assert select(tags, patterns, exclude).tolist() == chosen
