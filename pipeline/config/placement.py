"""Gives devices their indexes and tags their slots.

A tag keeps its slot across a reload only if the same bytes still mean the same value. An index is never used twice
while a gateway runs. A slot is, but not by the reload that retires it, and only once nothing from that plan is on its
way. So a frame or a write made under an old plan can never land on another tag.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain, count

import numpy as np

from pipeline.config.plan import Plan
from pipeline.model.device import DIAGNOSTIC_TAGS, MAX_DEVICE_INDEX, Device
from pipeline.model.errors import UserError
from pipeline.model.packed_tags import PackedTags, changed_rows, packed
from pipeline.model.tag import Tag, TagSpec
from pipeline.model.types import Slots

_ENGINE_KEYS = {"poll", "write_timeout"}  # the link does not depend on these


def pack(plan: Plan) -> Plan:
    """With the tags in the form that a running gateway keeps."""
    devices = dict(plan.devices)
    alike: dict[PackedTags, PackedTags] = {}  # like machines share their tags
    for name, device in devices.items():
        tags = packed(device.tags)
        if (tags := alike.setdefault(tags, tags)) is not device.tags:
            devices[name] = replace(device, tags=tags)
    return replace(plan, devices=devices)


def place(plan: Plan, previous: Plan | None = None, *, settled: bool = False) -> Plan:
    """`settled`: every process follows `previous`, and the rings hold nothing older. Its unused slots are then free."""
    previous = previous or Plan(plan.path, plan.settings)
    new_slots, free_indexes = count(previous.slot_count), count(previous.index_count)
    free_slots = chain(map(int, _unused_slots(previous)), new_slots) if settled else new_slots
    devices = {}
    for name, device in pack(plan).devices.items():
        old = previous.devices.get(name)
        if old and (old.worker, old.settings, old.tags) == (device.worker, device.settings, device.tags):
            devices[name] = old  # the same object, by which everyone else knows that it needs no work
        elif old and same_link(old, device):
            slots = _keep_slots(device.tags, old.tags, old.slots.tolist(), free_slots)
            devices[name] = replace(device, index=old.index, slots=slots, diagnostic_slots=old.diagnostic_slots)
        else:
            slots, diagnostic = _take(free_slots, len(device.tags)), _take(free_slots, len(DIAGNOSTIC_TAGS))
            devices[name] = replace(device, index=next(free_indexes), slots=slots, diagnostic_slots=diagnostic)
    calculated = _keep_slots(plan.calculated, previous.calculated, previous.calculated_slots, free_slots).tolist()
    own = _keep_slots(plan.own_tags, previous.own_tags, previous.own_slots, free_slots).tolist()
    index_count = next(free_indexes)
    if index_count > MAX_DEVICE_INDEX:
        raise UserError(f"reloads have added more than {MAX_DEVICE_INDEX} devices in all: restart the gateway")
    return replace(
        plan,
        devices=devices,
        calculated_slots=calculated,
        own_slots=own,
        slot_count=next(new_slots),
        index_count=index_count,
    )


def _unused_slots(plan: Plan) -> Slots:
    unused = np.ones(plan.slot_count, np.bool_)
    unused[np.array(plan.calculated_slots + plan.own_slots, np.intp)] = False
    for device in plan.devices.values():
        unused[device.slots] = unused[device.diagnostic_slots] = False
    return np.flatnonzero(unused)


def same_link(old: Device, new: Device) -> bool:
    if (old.driver, old.worker) != (new.driver, new.worker):
        return False
    return all(value == getattr(old.settings, key) for key, value in new.settings if key not in _ENGINE_KEYS)


def _take(free: Iterator[int], size: int) -> Slots:
    return np.fromiter(free, np.intp, size)


def _keep_slots(tags: Sequence[Tag], old_tags: Sequence[Tag], old_slots: Sequence[int], free: Iterator[int]) -> Slots:
    old_rows, rows = changed_rows(old_tags, tags)
    old = {tag.name: (tag, slot) for tag, slot in zip(old_tags[old_rows], old_slots[old_rows], strict=True)}
    slots = []
    for tag in tags[rows]:
        before, slot = old.get(tag.name, (None, 0))
        kept = before is not None and before.address == tag.address and _same_meaning(before.spec, tag.spec)
        slots.append(slot if kept else next(free))
    return np.array([*old_slots[: old_rows.start], *slots, *old_slots[old_rows.stop :]], np.intp)


@lru_cache(maxsize=1024)
def _same_meaning(old: TagSpec, new: TagSpec) -> bool:
    keys = ("type", "form", "count", "length", "encoding", "order", "scale", "offset", "invalid")
    return all(getattr(old, key) == getattr(new, key) for key in keys)
