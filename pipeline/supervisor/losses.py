"""What a changed config would take away that is more likely an accident than a wish. No I/O."""

from collections.abc import Iterable, Iterator, Mapping

from pipeline.config.plan import Plan
from pipeline.config.sources import Sources
from pipeline.model.device import DIAGNOSTIC_TAGS
from pipeline.model.packed_tags import changed_rows, names_of
from pipeline.supervisor.reload import listed


def shortened_files(old: Sources, new: Sources) -> Iterator[tuple[str, bytes, bytes]]:
    """Those that have only lost their end: the path, what is left, and what is lost."""
    for path, packed in new.packed.items():
        if old.packed.get(path, packed) != packed:
            before, left = old.content(path), new.content(path)
            if before.startswith(left) or not left.strip():
                yield path, left, before[len(left) :]


def cut_files(old: Sources, new: Sources) -> list[str]:
    """Someone who deletes the last lines of a file leaves whole lines, and a copy that breaks off seldom does."""
    reasons = []
    for path, left, lost in shortened_files(old, new):
        rest_of_line, _, later_lines = lost.partition(b"\n")
        if not left.strip() and lost.strip():
            reasons.append(f"{path} is empty")
        elif not left.endswith(b"\n") and rest_of_line.strip() and later_lines.strip():
            reasons.append(f"{path} is cut short in the middle of a line")
    return reasons


def mass_removals(old: Plan, new: Plan) -> list[str]:
    tags = sum(len(device.tags) for device in old.devices.values()) + len(old.calculated) + len(old.own_tags)
    counts = {
        "devices": (old.devices.keys() - new.devices.keys(), len(old.devices)),
        "tags": (_lost_tags(old, new), tags),
    }
    return [
        f"it removes {len(lost):,} of {had:,} {noun}" for noun, (lost, had) in counts.items() if len(lost) > had / 2
    ]


def removed_names(old: Plan, new: Plan) -> set[str]:
    """Of tags of any kind, and of aliases."""
    diagnostics = {f"{name}.{tag.name}" for name in old.devices.keys() - new.devices.keys() for tag in DIAGNOSTIC_TAGS}
    aliases = old.aliases.keys() - new.aliases.keys()
    return _lost_tags(old, new) | diagnostics | (aliases and aliases - _tag_names(new, new.devices))


def of_running_jobs(removed: set[str], in_use: Mapping[str, Iterable[str]]) -> list[str]:
    """`in_use` has the ids of running jobs, by tag or alias."""
    lost = sorted(in_use.keys() & removed)
    jobs = sorted({job for name in lost for job in in_use[name]})
    return [f"it removes {listed(lost)}, in use by the running job {listed(jobs)}"] if lost else []


def _lost_tags(old: Plan, new: Plan) -> set[str]:
    """A tag whose name lives on as an alias is not lost."""
    doubtful = {tag.name for tag in (*old.calculated, *old.own_tags)}
    others = {tag.name for tag in (*new.calculated, *new.own_tags)}
    for name in old.devices.keys() | new.devices.keys():
        was, now = (plan.devices[name].tags if name in plan.devices else () for plan in (old, new))
        if was != now:
            for names, tags, rows in zip((doubtful, others), (was, now), changed_rows(was, now), strict=True):
                names.update(f"{name}.{tag.name}" for tag in tags[rows])
    return doubtful - others - new.aliases.keys()


def _tag_names(plan: Plan, devices: Iterable[str]) -> set[str]:
    names = {f"{name}.{tag}" for name in devices for tag in names_of(plan.devices[name].tags)}
    return names | {tag.name for tag in (*plan.calculated, *plan.own_tags)}
