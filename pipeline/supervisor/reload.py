"""What a reload may change, and how to say what it did. No I/O."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

from pipeline.config.plan import Plan
from pipeline.model.packed_tags import changed_rows
from pipeline.model.settings import Settings

S = TypeVar("S", bound=Settings)
_FIXED = frozenset({"name", "state_dir", "ring_size"})
_NAMED = 8  # tags that a line names before it only counts them


def hold_back(running: Plan, wanted: Plan) -> tuple[Plan, list[str]]:
    """`wanted` with the running values of the keys that need a restart, and the names of those keys."""
    held: list[str] = []
    return replace(wanted, settings=_hold_back(running.settings, wanted.settings, _FIXED, "", held)), held


def _hold_back(old: S, new: S, fixed: frozenset[str], prefix: str, held: list[str]) -> S:
    kept = {}
    for key, value in new:
        before = getattr(old, key)
        if value == before:
            continue
        is_fixed = key in fixed or "*" in fixed
        if isinstance(value, Settings) and type(value) is type(before) and not is_fixed:
            kept[key] = _hold_back(before, value, value.needs_restart, f"{prefix}{key}.", held)
        # A whole surface cannot come or go.
        elif is_fixed or (not prefix and None in (before, value)):
            kept[key] = before
            held.append(prefix + key)
    return new.model_copy(update=kept)


def describe(old: Plan, new: Plan) -> list[str]:
    """Of two placed plans."""
    switched = [name for name, device in new.devices.items() if old.devices.get(name, device).enabled != device.enabled]
    indexes = ({name: it.index for name, it in plan.devices.items() if name not in switched} for plan in (old, new))
    lines = list(_compare("device", *indexes))
    for verb, enabled in (("enabled", True), ("disabled", False)):
        if names := [name for name in switched if new.devices[name].enabled == enabled]:
            lines.append(f"device {verb}: {listed(names)}")
    for name, device in new.devices.items():
        before = old.devices.get(name)
        if before is not None and before is not device and before.index == device.index:
            if before.settings != device.settings:
                lines.append(f"{name}: settings changed")
            sides = zip((before.tags, device.tags), changed_rows(before.tags, device.tags), strict=True)
            tags = ({tag.name: tag for tag in side[rows]} for side, rows in sides)
            lines += [f"{name}: {line}" for line in _compare("tag", *tags)]
    lines += _compare("alias", old.aliases, new.aliases)
    for key, value in new.settings:
        before = getattr(old.settings, key)
        if isinstance(value, dict):
            lines += [f"{key}: {line}" for line in _compare("entry", before, value)]
        elif isinstance(value, Settings) and value != before:
            keys = [name for name in type(value).model_fields if getattr(value, name) != getattr(before, name)]
            lines.append(f"{key}: changed: {', '.join(keys)}")
    return [*lines, *_compare("recipe", _recipes(old), _recipes(new))]


def _recipes(plan: Plan) -> dict[str, object]:
    files = plan.settings.jobs.recipe_files if plan.settings.jobs else []
    return {file.recipe.id: file.recipe for file in files if file.recipe}


def _compare(noun: str, old: Mapping[str, object], new: Mapping[str, object]) -> Iterator[str]:
    groups = {
        "added": [name for name in new if name not in old],
        "removed": [name for name in old if name not in new],
        "changed": [name for name, value in new.items() if (was := old.get(name, value)) is not value and was != value],
    }
    for verb, names in groups.items():
        if names:
            yield f"{noun} {verb}: {listed(names)}"


def listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more
