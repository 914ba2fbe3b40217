import io
import pickle
from csv import reader

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.config import devices, names
from pipeline.config.load import build_device, load_device, load_plan, load_settings
from pipeline.config.report import MAX_PROBLEMS, ConfigError
from pipeline.config.tag_csv import write_tag_csv
from pipeline.config.tag_keys import name_fault, parse_number
from pipeline.model.errors import UserError
from pipeline.model.tag import Tag, TagSpec
from pipeline.model.types import DataType

OVEN = "devices:\n  oven:\n    driver: modbus\n    host: 127.0.0.1\n"
REDIS = "jobs:\n  redis:\n    host: 127.0.0.1\n    password: "


def write(directory, text, csv=None):
    if csv is not None:
        (directory / "tags.csv").write_bytes(csv if isinstance(csv, bytes) else csv.encode())
        text += "    tags_file: tags.csv\n"
    (directory / "line 1.yaml").write_text(text, "utf-8")
    return directory / "line 1.yaml"


@pytest.fixture
def load(tmp_path):
    return lambda text, csv=None: load_plan(write(tmp_path, text, csv))


@pytest.fixture
def problems(load):
    def find(text, csv=None):
        with pytest.raises(ConfigError) as caught:
            load(text, csv)
        return [(problem.line, problem.message) for problem in caught.value.problems]

    return find


def test_an_empty_file_and_empty_sections_mean_defaults(load, tmp_path):
    plain = load("").settings
    assert (plain.name, plain.state_dir, plain.jobs) == ("line_1", tmp_path / "state/line_1", None)
    assert load("devices:\nopcua:\njobs:\n  stations:\n    cell1:\n").settings.jobs.stations["cell1"].capacity == 1


def test_a_service_keeps_its_state_where_the_unit_does(load, monkeypatch, tmp_path):
    monkeypatch.setattr("pipeline.config.state_dirs._SERVICE_CONFIGS", tmp_path.resolve())
    assert str(load("name: other").settings.state_dir) == "/var/lib/ringway/line 1"


def test_names_are_as_typed_and_like_tags_share_a_spec(load):
    typed = ["on", "010", "Tür_Temp", "null", "1e3"]
    plan = load(OVEN + "    tags:\n" + "".join(f"      {name}: {{address: HR1, type: INT16}}\n" for name in typed))
    tags = pickle.loads(pickle.dumps(plan)).devices["oven"].tags
    assert [tag.name for tag in tags] == typed
    assert len({id(tag.spec) for tag in tags}) == 1


def test_every_mistake_has_its_line_and_a_suggestion(problems):
    found = problems(
        OVEN + "    prot: 5\n    tags:\n      a:\n        address: hr0\n        type: flaot32\n"
        "      b: {address: xx1, type: int16}\n      b: hr2\n"
        "aliases:\n  p/a: oven.aa\n  p/b: oven.b\n"
        "alarms:\n  x: {when: oven.zz > 1}\n  y: {when: oven.b > 1, severity: x}\n"
        "devcies:\n"
    )
    expected = {5: "'port'?", 9: "'float32'?", 10: "Modbus address", 11: "duplicate key 'b'", 13: "'oven.a'?"}
    expected |= {16: "oven.zz", 17: "whole number", 18: "'devices'?"}
    assert [line for line, _ in found] == list(expected)
    assert all(expected[line] in message for line, message in found)


@pytest.mark.parametrize(
    ("tag", "cause"),
    [
        ("a: {address: hr0, type: int16, scale: 0}", "scale of 0"),
        ("a: {address: hr0, type: int16, scale: nan}", "finite"),
        ("a: {address: hr0, type: int16, min: 2, max: 1}", "above max"),
        ("a: {address: hr0, type: string, length: 2, scale: 2}", "for numbers"),
        ("a: {address: co0, deadband: 2}", "for numbers"),
        ("a: {address: hr0, type: 'int16[0]'}", "elements"),
        ("a: {address: hr0, type: int16, poll: 100}", "unit"),
        ("a: {address: hr0, type: int16, writeable: yes}", "'writable'?"),
        ("a: {address: hr0}", "needs a type"),
        ("a: {type: int16}", "address is missing"),
        ("a..b: co0", "empty part"),
        ('"a\\nb": co0', "control character"),
        ("_status.connected: co0", "status tags"),
    ],
)
def test_nonsense_is_refused(problems, tag, cause):
    [(line, message)] = problems(f"{OVEN}    tags:\n      {tag}\n")
    assert line == 6
    assert cause in message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: " + "[" * 100_000, "nested too deeply"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)), "aliases expanded"),
        ("a: &a [*a]", "names no anchor"),
        ("name: a\n---\nname: b", "second YAML document"),
        ("opcua:\n\tsecurity: none", "not tabs"),
        ("- a", "key: value"),
        ("[a]: b", "plain text"),
        ("name: a\x00", "control characters"),
        ("name: !!python/name:os.getcwd a", "YAML tags"),
        ("calculated:\n  a: {expression: b + 1}\n  b: {expression: a + 1}", "cycle"),
        (
            OVEN + "    tags: {a.b: co0}\n  oven.a: {driver: modbus, host: h, tags: {b: co1}}",
            "would be taken for a part of the device 'oven'",
        ),
        (OVEN + "  two: {driver: modbus, host: 127.0.0.1, worker: w}", "give both `worker: modbus`"),
        (OVEN + "    tags_file: none.csv", "cannot read"),
        (OVEN + "    tags: {a: co0}\n    alias: p/{line}/{tag}", "no value for 'line'"),
    ],
    ids=lambda value: value[:20],
)
def test_wrong_documents(problems, text, cause):
    assert cause in problems(text)[0][1]


def test_limits(problems, monkeypatch, tmp_path):
    assert (
        len(problems(OVEN, "name,address\n" + "a,b\n" * 5000 + "".join(f"t{n},x\n" for n in range(9)))) == MAX_PROBLEMS
    )
    monkeypatch.setattr(names, "MAX_TAGS", 1)
    assert "too many tags" in problems(OVEN + "    tags: {a: co0, b: co1}")[0][1]
    monkeypatch.setattr(devices, "MAX_DEVICES", 0)
    assert "too many devices" in problems(OVEN)[0][1]
    with (tmp_path / "big.yaml").open("wb") as file:
        file.truncate(2**30)
    with pytest.raises(ConfigError, match="too large"):
        load_plan(tmp_path / "big.yaml")


def test_templates_share_keys_tags_and_an_alias_pattern(load):
    plan = load(
        "templates:\n  t: {driver: modbus, port: 1, tags: {run: co0}, "
        "alias: 'p/{line}/{device}/{tag}', vars: {line: L1}}\n"
        "devices:\n  a: {template: t, host: a}\n"
        "  b: {template: t, host: b, port: 2, vars: {line: L2}, tags: {x: co1}}\n"
    )
    assert [device.settings.port for device in plan.devices.values()] == [1, 2]
    assert plan.aliases == {"p/L1/a/run": "a.run", "p/L2/b/run": "b.run", "p/L2/b/x": "b.x"}


def test_the_environment_overrides_the_file(load, problems, monkeypatch, tmp_path):
    monkeypatch.setenv("RINGWAY_STATE_DIR", "elsewhere")
    monkeypatch.setenv("RINGWAY_OPCUA__SECURITY", "[none, Basic256Sha256]")
    monkeypatch.setenv("RINGWAY_DEVICES__OVEN_1__PORT", "7")
    plan = load("devices:\n  Oven-1: &a {driver: modbus, host: h}\n  other: *a")
    assert plan.settings.state_dir == tmp_path / "elsewhere"
    assert plan.settings.opcua.security == ("none", "basic256sha256")
    assert [device.settings.port for device in plan.devices.values()] == [7, 502]
    monkeypatch.setenv("RINGWAY_DEVICES__OVEN_1__PORT", "x")
    with pytest.raises(ConfigError, match=r"^RINGWAY_DEVICES__OVEN_1__PORT: .*whole number"):
        load("devices:\n  Oven-1: {driver: modbus, host: h}")


def test_a_variable_that_fits_two_devices_is_refused(load, monkeypatch):
    monkeypatch.setenv("RINGWAY_DEVICES__OVEN_1__HOST", "other")
    with pytest.raises(ConfigError, match="could mean 'oven-1' or 'oven_1'"):
        load("devices:\n  oven-1: {driver: modbus, host: a}\n  oven_1: {driver: modbus, host: b}")


def test_a_redis_key_needs_its_certificate(problems):
    [(_, message)] = problems("jobs: {redis: {host: h, tls: true, key_file: line 1.yaml}}")
    assert "key_file needs cert_file" in message


@pytest.mark.parametrize("given", ["hunter2", "{file: pw}", "{env: PW}", "{credential: pw}"])
def test_secrets(load, monkeypatch, tmp_path, given):
    (tmp_path / "pw").write_text("hunter2\r\n")
    monkeypatch.setenv("PW", "hunter2")
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    plan = load(REDIS + given)
    assert plan.settings.jobs.redis.password.get_secret_value() == "hunter2"
    assert "hunter2" not in repr(plan.settings.jobs)


@pytest.mark.parametrize(
    "given", ["*hunter2", "!hunter2 x", "{hunter2}", "[hunter2]", "'hunter2", "x\n    pasword: hunter2"]
)
def test_no_message_quotes_a_secret(problems, given):
    assert "hunter2" not in str(problems(REDIS + given))


def test_a_secret_split_by_a_comma_is_not_quoted(problems):
    [(_, message)] = problems("jobs: {redis: {host: h, password: a,hunter2}}")
    assert "comma" in message
    assert "hunter2" not in message


def test_only_the_whole_plan_needs_its_secrets(tmp_path, problems):
    assert load_settings(write(tmp_path, REDIS + "{file: none}")).name == "line_1"
    assert "cannot read" in problems(REDIS + "{file: none}")[0][1]


@pytest.mark.parametrize(
    "csv",
    [
        "name,address,type,scale,writable\nTür,hr0,int16,0.5,true",
        "\ufeffOven tags;;\r\n\r\nName;ADDRESS; Type ;Scale;Writable;\r\n;;;\r\nTür;hr0;Int16;0,5;WAHR;\r\n",
        "sep=\t\rtype\tname\taddress\tscale\twritable\rint16\tTür\thr0\t5E-01\tx\r",
        '"name", "address", "type", "scale", "writable"\n# ovens\n"Tür", "hr0", "int16", "0,5", "1"\n',
    ],
)
def test_csv_as_spreadsheets_save_it(load, csv):
    assert load(OVEN, csv).devices["oven"].tags == [
        Tag("Tür", "hr0", TagSpec(DataType.INT16, scale=0.5, writable=True))
    ]


@pytest.mark.parametrize(
    ("csv", "line", "cause"),
    [
        ("name,address,typ\n", 1, "'type'?"),
        ("name,address,type,scale\n\na,hr0,int16,1,5", 3, "no column title"),
        ('name,address,description\na,co0,"two\nlines"\nb,co1,"open\nc,co2', 4, "close each quote"),
        ("name;address;type;max\na;hr0;int16;1.000", 2, "ambiguous"),
        ("name,address\nTür,co0".encode("cp1252"), 2, "CSV UTF-8"),
        ("name,address\na,co0\na,co1", 3, "duplicate name"),
        ("a,co0", 1, "no header"),
    ],
)
def test_wrong_csv(problems, csv, line, cause):
    [found] = problems(OVEN, csv)
    assert found[0] == line
    assert cause in found[1]


@pytest.mark.parametrize(
    ("text", "number"), [("1,234.5", 1234.5), ("1.234,5", 1234.5), ("0,001", 0.001), ("1.125", 1.125)]
)
def test_numbers(text, number):
    assert parse_number(text) == number


TEXT = st.text("'=+-@\",;# aä1", max_size=6).map(str.strip)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(TEXT.filter(lambda name: not name_fault(name)), TEXT, TEXT, st.floats(-1e9, 1e9).filter(bool))
def test_a_written_csv_is_no_formula_and_reads_back_the_same(tmp_path_factory, name, unit, description, scale):
    spec = TagSpec(DataType.INT32, count=3, order="CDAB", scale=scale, poll=0.25, writable=True, min=0.0, unit=unit)
    tags, out = [Tag(name, "hr0", spec, description)], io.StringIO()
    write_tag_csv(tags, out)
    assert next(reader(out.getvalue().splitlines()[1:]))[0][0] not in "=+-@"
    assert load_plan(write(tmp_path_factory.mktemp("csv"), OVEN, out.getvalue())).devices["oven"].tags == tags


def test_a_device_from_flags():
    device = build_device("S7", {"host": "h", "slot": "2"}, {"a": {"address": "DB1.DBD0", "type": "Real"}})
    assert (device.worker, device.settings.slot, device.tags[0].spec) == ("s7", 2, TagSpec(DataType.FLOAT32, "real"))
    with pytest.raises(ConfigError, match="'slot'"):
        build_device("s7", {"host": "h", "solt": "2"}, {})


def test_one_device_loads_while_others_are_wrong(tmp_path):
    path = tmp_path / "plant.yaml"
    path.write_text("""
        devices:
          oven: {driver: modbus, host: 127.0.0.1, tags: {running: co0}}
          press: {driver: modbus, host: 127.0.0.1, tags_file: missing.csv}
        alarms: {hot: {when: "press.temp >"}}
    """)
    assert [tag.name for tag in load_device(path, "oven")[1].tags] == ["running"]
    for name, message in (("press", "missing.csv"), ("ovem", "'oven'"), (None, "has 2 devices")):
        with pytest.raises(UserError, match=message):
            load_device(path, name)


def test_settings_may_refer_to_an_anchor_in_a_section_that_is_passed_over(tmp_path):
    path = tmp_path / "plant.yaml"
    path.write_text("""
        alarms: {hot: {when: "1 > 0", message: &name kiln}, odd: [[a, {b: *name}], []]}
        devices: {oven: {driver: modbus, vars: &rpc {port: 4999}}}
        aliases: {}
        name: *name
        rpc: *rpc
    """)
    settings = load_settings(path)
    assert (settings.name, settings.rpc.port, settings.alarms) == ("kiln", 4999, {})


@pytest.mark.parametrize(("text", "message"), [("[" * 40 + "]" * 40, "too deeply"), ("{a: [}", "not valid YAML")])
def test_a_section_that_is_passed_over_must_still_be_yaml(tmp_path, text, message):
    (path := tmp_path / "plant.yaml").write_text(f"alarms: {text}\n")
    with pytest.raises(ConfigError, match=message):
        load_settings(path)
