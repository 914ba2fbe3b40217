"""Packs a batch of writes into few requests. No I/O.

Only writes that follow each other both in the batch and in the table are joined. So the order is kept, and no register
is written that nobody asked for.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from pipeline.model.driver import Write
from workers.modbus.address import Table, extent, parse
from workers.modbus.requests import MAX_WRITE
from workers.modbus.settings import ModbusSettings
from workers.modbus.values import encode

WHOLE = 0xFFFF


@dataclass(slots=True)
class Step:
    """One request: whole registers or coils, or the bits of one register that `mask` names."""

    table: Table
    start: int
    values: list[int]
    mask: int
    writes: list[Write]
    finishes: bool = True  # false while a long value has more steps to come


def pack(writes: Sequence[Write], settings: ModbusSettings, apart: Container[str]) -> list[Step]:
    """The tags named in `apart` share no request with another."""
    most = {
        Table.HR: min(settings.max_block, MAX_WRITE[Table.HR]),
        Table.CO: min(settings.max_bits, MAX_WRITE[Table.CO]),
    }
    steps: list[Step] = []
    last: Step | None = None
    for write in writes:
        own = _steps_of(write, most)
        joinable = len(own) == 1 and write.tag.name not in apart
        if joinable and last and _join(last, own[0], most[last.table]):
            continue
        for step in own[:-1]:
            step.finishes = False
        steps += own
        last = own[0] if joinable else None
    return steps


def _steps_of(write: Write, most: dict[Table, int]) -> list[Step]:
    address, spec = parse(write.tag.address), write.tag.spec
    values, masks = encode(address, spec, write.value)
    if len(values) <= most[address.table] and masks[0] == masks[-1] == WHOLE:
        return [Step(address.table, address.start, values, WHOLE, [write])]
    longest = most[address.table] - most[address.table] % extent(address, spec)[1]
    whole_until = len(values) - (masks[-1] != WHOLE)  # only the first and the last register can be shared
    steps, at = [], 0
    while at < len(values):
        end = min(at + longest, whole_until) if masks[at] == WHOLE else at + 1
        steps.append(Step(address.table, address.start + at, values[at:end], masks[at], [write]))
        at = end
    # Parts of registers go first, so that a device that lacks function 22 refuses before anything has changed.
    return sorted(steps, key=lambda step: step.mask == WHOLE)


def _join(last: Step, step: Step, most: int) -> bool:
    if last.table is not step.table:
        return False
    if last.start == step.start and not last.mask & step.mask:
        last.values[0] |= step.values[0]
        last.mask |= step.mask
    elif (
        last.mask == step.mask == WHOLE
        and step.start == last.start + len(last.values)
        and len(last.values) + len(step.values) <= most
    ):
        last.values += step.values
    else:
        return False
    last.writes += step.writes
    return True
