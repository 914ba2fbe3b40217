"""A reload looks only at the rows around an edit, and must end where a look at every row would."""

import random
from pathlib import Path

import pytest

from pipeline.config.placement import place
from pipeline.config.plan import Plan
from pipeline.config.plan_news import PlanNews
from pipeline.config.sections.gateway import GatewaySettings
from pipeline.model.device import Device
from pipeline.model.packed_tags import PackedTags, changed_rows
from pipeline.model.settings import DeviceSettings
from pipeline.model.tag import Tag, TagSpec
from pipeline.model.types import DataType
from pipeline.publisher.hub import Hub
from pipeline.supervisor import losses, reload

SPECS = [TagSpec(DataType.INT16), TagSpec(DataType.INT16, unit="V"), TagSpec(DataType.FLOAT32)]


def edited(tags, rng):
    tags = list(tags)
    for _ in range(rng.randrange(3)):
        at = rng.randrange(len(tags) + 1)
        name = rng.choice([*(tag.name for tag in tags[at : at + 1]), "".join(rng.choices("aä😀", k=rng.randint(1, 3)))])
        new = Tag(name, rng.choice(["a", "aa"]), rng.choice(SPECS), rng.choice(["", "a"]))
        tags[at : at + rng.randrange(2)] = rng.choice([[new], [new], []])
    return list({tag.name: tag for tag in tags}.values())


def described(table):
    return {
        name: (slot, table.names[slot], table.specs[slot], table.descriptions.get(slot, ""), table.types[slot])
        for name, slot in table.slot_of.items()
    }


def test_one_more_tag_in_a_long_list_is_one_row():
    tags = [Tag(f"t{number}", f"hr{number}", SPECS[number % 2]) for number in range(1000)]
    longer = [*tags[:400], Tag("new", "hr7", SPECS[2]), *tags[400:]]
    assert changed_rows(PackedTags(tags), PackedTags(longer)) == (slice(400, 400), slice(400, 401))


@pytest.mark.parametrize("seed", range(3))
def test_slots_words_and_table_after_random_edits(tmp_path, seed):
    rng, settings = random.Random(seed), GatewaySettings(name="g", state_dir=tmp_path)

    def plan_of(tags):
        return Plan(Path("g.yaml"), settings, {"d": Device("d", "modbus", "modbus", DeviceSettings(), tags)})

    plan = place(plan_of([]))
    hub, told = Hub(plan), plan
    for _ in range(300):
        old, was = plan, plan.devices["d"]
        plan = place(plan_of(edited(was.tags, rng)), old)
        now = plan.devices["d"]
        before, after = (
            {tag.name: (tag, slot) for tag, slot in zip(it.tags, it.slots, strict=True)} for it in (was, now)
        )
        for name, (tag, slot) in after.items():
            means_the_same = name in before and (tag.address, tag.spec.type) == (
                before[name][0].address,
                before[name][0].spec.type,
            )
            assert slot == before[name][1] if means_the_same else slot >= old.slot_count
        assert losses.removed_names(old, plan) == {f"d.{name}" for name in before.keys() - after.keys()}
        told_of = {name for line in reload.describe(old, plan) for name in line.rpartition(": ")[2].split(", ")}
        assert told_of == {tag.name for tag in set(was.tags) ^ set(now.tags)}
        if rng.random() < 0.2:  # the publisher misses this one
            told = None
            continue
        hub.prepare_reload(PlanNews.of(plan, told).plan(hub.plan))()
        told = plan
        assert described(hub.table) == described(Hub(plan).table)
