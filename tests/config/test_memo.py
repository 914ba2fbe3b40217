"""A compile with a memo gives exactly what a fresh one gives, whatever was edited, and skips what was not."""

import copy
import os
import random
from collections import Counter

import pytest
import yaml

from pipeline.config import tag_sources
from pipeline.config.load import load_plan
from pipeline.config.memo import Memo
from pipeline.config.placement import pack
from pipeline.config.report import ConfigError
from pipeline.config.sources import Sources
from pipeline.expressions import language
from pipeline.model.packed_tags import PackedTags
from pipeline.supervisor.config_keeper import compile_config

PLANT = """
templates:
  press:
    driver: modbus
    tags_file: a.csv
    tags: {force: {address: hr90, type: int16}, "t*": {history: true}}
    calculated: {twice: {expression: force * 2}}
    alarms: {hard: {when: force > 5, message: "{device} at {t0}"}}
    alias: hall/{device}/{tag}
devices:
  p1: {template: press, host: 127.0.0.1, unit_id: 1}
  p2: {template: press, host: 127.0.0.1, unit_id: 2}
  line.oven: {driver: modbus, host: 127.0.0.1, unit_id: 3, tags_file: [b.csv], tags: {}}
  saw: {driver: modbus, host: 127.0.0.1, unit_id: 4, tags_file: a.csv, tags: {}}
  cnc: {driver: focas, host: 127.0.0.1, library: a.csv}
aliases: {plant/speed: saw.t1}
memory: {order: {type: int32, writable: true}}
calculated: {sum: {expression: saw.t0 + p1.twice}, high: {expression: sum > 3}}
alarms:
  hot: {value: line.oven.u0, high: 80}
  fast: {when: 'tag("plant/speed") > 1 and high', message: "{saw.row[1]:.1f}"}
"""
HEADER = ["name", "address", "type", "scale", "length"]
FILES = {
    "a.csv": [HEADER, ["t0", "hr0", "int16"], ["t1", "hr1", "uint16"], ["row", "hr10", "float32[3]"]],
    "b.csv": [[*HEADER, "Remarks"], ["u0", "hr0", "int16", "0.1"], [], ["u1", "co1", "bool"]],
}
NAMES = ["t0", "t1", "t2", "u0", "row", "row[1]", "force", "twice", "device", "sum", "_status.connected"]
USED = ["saw.t0", "saw.t1", "saw.t2", "saw.row[1]", "saw.row[2]", "p2.t0", "line.oven.u0", "sum", "high", "order", "t0"]
KINDS = [
    ["hr4", "int16"],
    ["hr4", "int16", "2"],
    ["hr6", "float64"],
    ["co2", ""],
    ["hr8", "string", "", "4"],
    ["hr10", "int16[2]"],
    ["hr10", "int16[4]"],
    ["nowhere", "int16"],
]


class Plant:
    def __init__(self, directory):
        self.path = directory / "plant.yaml"
        self.config, self.files = yaml.load(PLANT, yaml.CBaseLoader), copy.deepcopy(FILES)
        self.save()

    def save(self):
        """Every file keeps its date."""
        texts = {name: "\n".join(map(",".join, rows)) for name, rows in self.files.items()}
        for name, text in {
            **texts,
            self.path.name: yaml.dump(self.config, None, yaml.CDumper, sort_keys=False),
        }.items():
            self.path.with_name(name).write_text(text)
            os.utime(self.path.with_name(name), (0, 0))

    def edit(self, rng):
        pick, config = rng.choice, self.config
        owner = pick([config["templates"]["press"], *config["devices"].values()])
        rows, used = pick(list(self.files.values())), pick(USED)
        address, kind, *_ = pick(KINDS)
        calculated = {"expression": pick([f"{used} + 1", f"{used} > 0", used, f"count({used} > 1)", f"{used} +"])}
        calculated |= pick([{}, {}, {"unit": "V"}, {"type": "string"}, {"reset": "shift"}])
        alarm = pick([{"when": f"{used} > 2"}, {"value": used, "low": "1"}, {"when": "high", "message": f"{{{used}}}"}])
        alarm |= pick([{}, {"severity": "900"}, {"hysteresis": "1"}, {"severity": "0"}])
        place, key, value = pick(
            [
                (rows, rng.randrange(1, len(rows) + 1), [pick(NAMES), *pick(KINDS)]),
                (rows, (at := rng.randrange(1, len(rows) + 1)), [*(rows[at:] or [[]])[0][:1], *pick(KINDS)]),
                (rows, len(rows), pick([[], [f"n{len(rows)}", *pick(KINDS)]])),
                (rows, 0, [*HEADER, *pick([[], ["Remarks"], ["Maker"], ["Factor"]])]),
                (owner, ("tags", pick(NAMES)), {"address": address, "type": kind}),
                (
                    owner,
                    ("tags", pick(["t*", "t0", "u*"])),
                    pick([{"unit": "A"}, {"scale": "3"}, {"description": "x"}]),
                ),
                (config["templates"]["press"], ("tags", "t*"), {"unit": pick("AVW")}),
                (owner, ("defaults", pick(["scale", "deadband"])), pick(["2", "0"])),
                (owner, pick(["max_block", "max_bits"]), pick(["1", "50"])),
                (owner, "tags_file", pick(["a.csv", "b.csv", ["a.csv", "b.csv"], ["b.csv", "b.csv"], "c.csv"])),
                (owner, "driver", pick(["modbus", "s7"])),
                (owner, ("calculated", pick(NAMES)), calculated),
                (owner, ("alarms", pick(["hard", "soft"])), pick([alarm, "off"])),
                (config, ("calculated", pick(["sum", "high", "t0", "saw.t2", "p2.device"])), calculated),
                (config, ("alarms", pick(["hot", "fast", "p1.hard", "new"])), alarm),
                (config, ("aliases", pick(["plant/speed", "t0", "saw.t2"])), used),
                (config, ("memory", "order"), {"type": pick(["int32", "string"]), "writable": "true"}),
                (config, ("links", "order"), used),
                (config, ("schedules", "shift"), {"at": ["06:00"]}),
            ]
        )
        is_removal = rng.random() < 0.25
        if isinstance(key, tuple):
            place, key = place.setdefault(key[0], {}), key[1]
        if isinstance(place, list):
            place[key : key + 1] = [] if is_removal and key else [value]
        elif is_removal:
            place.pop(key, None)
        else:
            place[key] = value


def outcome(compile_plan):
    try:
        plan = compile_plan()
    except ConfigError as error:
        return str(error)
    devices = [(it.name, it.driver, it.worker, it.settings, list(it.tags), it.tags) for it in plan.devices.values()]
    rules = [list(plan.settings.alarms), list(plan.settings.calculated)]  # their order too
    return devices, rules, plan.settings, list(plan.aliases.items()), plan.calculated, plan.own_tags, plan.warnings


@pytest.mark.parametrize("seed", range(3))
def test_after_any_edits_the_plan_and_the_mistakes_are_those_of_a_fresh_compile(tmp_path, seed):
    rng, plant, memo, seen = random.Random(seed), Plant(tmp_path), Memo(), Counter()
    compile_config(plant.path, Sources(), memo=memo)
    for step in range(80):
        before = copy.deepcopy((plant.config, plant.files))
        for _ in range(rng.choice([1, 1, 2])):
            plant.edit(rng)
        plant.save()
        fresh = outcome(lambda: pack(load_plan(plant.path)))
        if step % 10:
            assert outcome(lambda: pack(load_plan(plant.path, memo=memo))) == fresh
        else:
            assert outcome(lambda: memo.renewed(lambda: compile_config(plant.path, Sources(), memo=memo))) == fresh
        seen[type(fresh)] += 1
        if isinstance(fresh, str):
            plant.config, plant.files = before
    assert seen[str] > 15 < seen[tuple]


def test_only_what_an_edit_touches_is_read_again(tmp_path, monkeypatch):
    work = []
    read_csv, read_expression = tag_sources.read_tag_csv, language.read
    monkeypatch.setattr(tag_sources, "read_tag_csv", lambda *it: work.append(it[1].report.file) or read_csv(*it))
    monkeypatch.setattr(language, "read", lambda text: work.append(text) or read_expression(text))
    plant, memo = Plant(tmp_path), Memo()
    del plant.config["templates"]["press"]["alarms"]
    of_template = {"force * 2"}  # once for all of its devices

    def compiled():
        work.clear()
        plant.save()
        return memo.renewed(lambda: compile_config(plant.path, Sources(), memo=memo))

    first = compiled()
    assert {str(tmp_path / "a.csv"), "sum > 3", "line.oven.u0"} < set(work)
    second = compiled()
    assert set(work) == of_template
    assert second.devices["saw"].tags is first.devices["saw"].tags
    assert second.settings.alarms["hot"] is first.settings.alarms["hot"]
    plant.files["b.csv"][1][2] = "int32"
    compiled()
    assert set(work) == {*of_template, str(tmp_path / "b.csv"), "line.oven.u0"}


def test_joined_tags_equal_those_packed_at_once(tmp_path):
    tags = list(load_plan(Plant(tmp_path).path).devices["p1"].tags)
    assert PackedTags.join([PackedTags(tags[:1]), PackedTags(()), PackedTags(tags[1:])]) == PackedTags(tags)


def test_a_long_text_behind_many_yaml_aliases_is_refused_before_it_is_spelt_out(tmp_path):
    lines = ["alarms:", f"  first: &long {{when: {'x' * 2**20}}}", *(f"  a{n}: *long" for n in range(2000))]
    (path := tmp_path / "plant.yaml").write_text("\n".join(lines))
    with pytest.raises(ConfigError, match="too many keys and values with YAML aliases expanded"):
        compile_config(path, Sources())


def test_an_earlier_alias_takes_a_name_from_a_recalled_list(tmp_path):
    plant, memo = Plant(tmp_path), Memo()
    compile_config(plant.path, Sources(), memo=memo)
    plant.config["devices"]["p1"]["alias"] = "saw.{tag}"
    plant.save()
    with pytest.raises(ConfigError, match=r"a.csv:3: duplicate name 'saw.t1', first at \S+plant.yaml"):
        compile_config(plant.path, Sources(), memo=memo)
