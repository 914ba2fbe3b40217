"""Why tags are Bad, in words, and how many are. Nothing is worked out until someone asks.

The most specific cause that is known wins: the lost link's reason, the device's own refusal, the Bad input of a
calculated tag, and last what the status means.
"""

from functools import lru_cache

import numpy as np

from pipeline.config.plan import Plan
from pipeline.expressions import parse
from pipeline.model import status
from pipeline.model.device import Device
from pipeline.model.table import NO_DEVICE, TagTable
from pipeline.model.tag import NEVER
from pipeline.model.types import Slots, type_name
from pipeline.publisher.diagnostics import slots_out_of_service, why_lost

_MEANINGS = {
    status.BAD_WAITING_FOR_INITIAL_DATA: "it has no value yet",
    status.BAD_NO_COMMUNICATION: "its source does not answer",
    status.BAD_NODE_ID_UNKNOWN: "the device has nothing at this address",
    status.BAD_CONFIGURATION_ERROR: "the device refuses this address; compare it with the device's program",
    status.BAD_NOT_READABLE: "the device does not let it be read",
    status.BAD_USER_ACCESS_DENIED: "the device does not give the gateway the right to read it",
    status.BAD_NOT_SUPPORTED: "the device does not offer it, or holds it in a form that the gateway cannot read",
    status.BAD_OUT_OF_RANGE: "its value is out of range, as read or once scaled",
    status.BAD_DEVICE_FAILURE: "the device reports a failure when it is read",
    status.BAD_RESOURCE_UNAVAILABLE: "the device is too busy, or the value kept changing while it was read",
    status.BAD_REQUEST_TOO_LARGE: "it is longer than the device can send in one reply",
    status.BAD_NO_DATA: "the device holds no value for it",
    status.BAD_OUT_OF_SERVICE: "it is out of service",
}
_OF_EXPRESSIONS = {
    status.BAD_CONFIGURATION_ERROR: "its expression names a tag that does not exist",
    status.BAD_TYPE_MISMATCH: "its expression does not suit the types of its inputs, or its own `type`",
    status.BAD_OUT_OF_RANGE: "its expression has no result that fits its type, as after a division by zero",
}
_NO_SLOTS = np.zeros(0, np.intp)


class Causes:
    def __init__(self, table: TagTable, plan: Plan) -> None:
        self._table = table
        self._refusals: dict[int, dict[int, str]] = {}  # what drivers have said, by device and then by slot
        self.follow(plan)

    def follow(self, plan: Plan) -> None:
        self._plan = plan
        self._devices = {device.index: device for device in plan.devices.values()}
        self._expressions: dict[int, str] | None = None
        self._refusals = {index: said for index, said in self._refusals.items() if index in self._devices}

    def note(self, device: int, slots: Slots, words: str) -> None:
        """Take what a driver says of some tags. No words take back what it said."""
        said = self._refusals.setdefault(device, {})
        if words:
            said |= dict.fromkeys(slots.tolist(), words)
        else:
            for slot in slots.tolist():
                said.pop(slot, None)

    def forget(self, device: int) -> None:
        self._refusals.pop(device, None)

    def bad_slots(self) -> Slots:
        """The tags that should have a value and have none. Not those that are only written, or out of service."""
        table = self._table
        bad = (table.status >= status.BAD) & table.defined
        if not np.count_nonzero(bad):
            return _NO_SLOTS
        if self._devices:
            bad[np.concatenate([device.diagnostic_slots for device in self._devices.values()])] = False
        if not all(device.enabled for device in self._devices.values()):
            bad[slots_out_of_service(self._plan)] = False
            bad[(table.status == status.BAD_OUT_OF_SERVICE) & (table.device == NO_DEVICE)] = False  # made from those
        unread = np.flatnonzero(bad & (table.status == status.BAD_NOT_READABLE))
        bad[unread] = [spec.poll != NEVER for spec in table.specs[unread]]
        return np.flatnonzero(bad)

    def counts(self) -> dict[str, int]:
        """Of Bad tags, for each device that has any."""
        return {name: count for name, (count, _) in self.by_device(self.bad_slots()).items()}

    def by_device(self, slots: Slots) -> dict[str, tuple[int, int]]:
        """How many of these slots each device has, and the first of them."""
        owners = self._table.device[slots] + 1  # so that NO_DEVICE is counted too
        counts = np.bincount(owners)
        first = np.zeros(len(counts), np.intp)
        first[owners[::-1]] = slots[::-1]
        return {
            self._devices[owner - 1].name: (int(counts[owner]), int(first[owner]))
            for owner in np.flatnonzero(counts).tolist()
            if owner - 1 in self._devices
        }

    def of(self, slots: Slots) -> list[str | None]:
        """The cause of each tag, or None for one that is not Bad."""
        bad = (self._table.status[slots] >= status.BAD).tolist()
        return [self._trace(slot) if is_bad else None for slot, is_bad in zip(slots.tolist(), bad, strict=True)]

    def _trace(self, slot: int) -> str:
        """Follows Bad inputs to the tag where the trouble begins."""
        chain = {slot: None}
        while (bad := self._bad_input(slot)) is not None and bad not in chain:
            chain[slot := bad] = None
        _, *inputs = self._table.names[list(chain)]
        if not inputs:
            return self._own_cause(slot)
        root = f", since {inputs[-1]} is" if len(inputs) > 1 else ""
        return f"its input {inputs[0]} is Bad{root}: {self._own_cause(slot)}"

    def _expression(self, slot: int) -> str | None:
        if self._expressions is None:
            texts = (tag.address for tag in self._plan.calculated)
            self._expressions = dict(zip(self._plan.calculated_slots, texts, strict=True))
        return self._expressions.get(slot)

    def _bad_input(self, slot: int) -> int | None:
        table = self._table
        if self._device_of(slot) or not (text := self._expression(slot)):
            return None
        inputs = [table.slot_of[name] for name in _names_in(text) if name in table.slot_of]
        bad = [each for each in inputs if table.status[each] >= status.BAD]
        return min(bad, key=lambda each: bool(table.status[each] != table.status[slot]), default=None)

    def _device_of(self, slot: int) -> Device | None:
        return self._devices.get(int(self._table.device[slot]))

    def _own_cause(self, slot: int) -> str:
        table = self._table
        code, spec = int(table.status[slot]), table.specs[slot]
        if not table.defined[slot]:
            return "it is no longer in the config"
        if device := self._device_of(slot):
            if not device.enabled:
                return f"{device.name} is disabled"
            if reason := why_lost(table, device):
                return f"{device.name} is down: {reason}"
            if code == status.BAD_WAITING_FOR_INITIAL_DATA:
                return f"it has not been read from {device.name} yet"
            if spec.poll == NEVER:
                return "it is only written, and never read (`poll: never`)"
            if said := self._refusals.get(device.index, {}).get(slot):
                return said
            if code == status.BAD_NO_DATA and spec.invalid:
                return f"the device gives a value that its `invalid` lists ({spec.invalid})"
            if code == status.BAD_TYPE_MISMATCH:
                return f"what the device holds is not a valid {spec.form or type_name(spec.raw_code)}; check its `type`"
        elif text := self._expression(slot):
            if missing := [name for name in _names_in(text) if name not in table.slot_of]:
                return f"its input {missing[0]} does not exist"
            if code in _OF_EXPRESSIONS:
                return _OF_EXPRESSIONS[code]
        return _MEANINGS.get(code) or _standard_meaning(code)


@lru_cache(maxsize=4096)
def _names_in(expression: str) -> tuple[str, ...]:
    return tuple(parse(expression).names)


def _standard_meaning(code: int) -> str:
    from asyncua.ua.status_codes import get_name_and_doc

    name, meaning = get_name_and_doc(code & 0xFFFF_0000)  # the lower half holds flags
    return f"its source gives {name}: {meaning}"
