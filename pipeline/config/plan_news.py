"""A plan as it travels to the publisher, which is sent only what it does not have. No I/O.

So what a reload leaves alone stays the same object there, and costs no time to load, compare or collect.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from pipeline.config.plan import Plan
from pipeline.model.device import Device, news, with_news

_SECTIONS = ("alarms", "calculated", "links", "memory")
_PARTS = ("aliases", "calculated", "calculated_slots", "own_tags", "own_slots")


class PlanNews(NamedTuple):
    """None stands for a device or an entry that is as it was."""

    rest: Plan
    devices: dict[str, Device | None]
    sections: dict[str, dict[str, Any]]
    parts: dict[str, Any]  # those that differ

    @classmethod
    def of(cls, plan: Plan, known: Plan | None) -> "PlanNews":
        empty = Plan(plan.path, plan.settings.model_copy(update={key: {} for key in _SECTIONS}))
        is_first, known = known is None, known or empty
        rest = replace(plan, settings=empty.settings, devices={}, **{key: getattr(empty, key) for key in _PARTS})
        sections = {key: news(getattr(known.settings, key), getattr(plan.settings, key)) for key in _SECTIONS}
        parts = {
            key: getattr(plan, key)
            for key in _PARTS
            if is_first or not _is_same(getattr(plan, key), getattr(known, key))
        }
        return cls(rest, news(known.devices, plan.devices), sections, parts)

    def plan(self, known: Plan | None) -> Plan:
        known = known or self.rest
        sections = {key: with_news(getattr(known.settings, key), self.sections[key]) for key in _SECTIONS}
        parts = {key: getattr(known, key) for key in _PARTS} | self.parts
        settings = self.rest.settings.model_copy(update=sections)
        return replace(self.rest, settings=settings, devices=with_news(known.devices, self.devices), **parts)


def _is_same(new: Any, old: Any) -> bool:
    return bool(new == old and list(new) == list(old))  # the order of a dictionary counts
