"""Gives each tag its Sparkplug device and metric name, and each such pair an id that no reload changes."""

import re
from typing import TypeAlias

import numpy as np

from pipeline.model.device import DIAGNOSTIC_TAGS
from pipeline.model.records import TagList
from pipeline.model.types import Objects
from pipeline.outputs.sparkplug.encoding import BD_SEQ, REBIRTH
from pipeline.outputs.sparkplug.rows import Ids

NODE = 0  # in place of a device's number, for a metric of the edge node itself
Key: TypeAlias = tuple[str, str]  # a device's name, empty for the node, and the metric's

_STATUS_TAGS = tuple(f".{tag.name}" for tag in DIAGNOSTIC_TAGS)
_RESERVED = {("", BD_SEQ), ("", REBIRTH)}
_AMBIGUOUS = re.compile("/|%(?=2F|25|5F)")
_EPOCHS = 8


def own_key(name: str, device: str) -> Key:
    """No two tags get the same. Status tags are the node's, because they stay true while their device is dead."""
    if name.endswith(_STATUS_TAGS):
        device = ""
    within = name.removeprefix(f"{device}.") if device else name
    metric = _AMBIGUOUS.sub(lambda found: f"%{ord(found[0]):X}", within).replace(".", "/")
    return device, f"{metric}%5F" if (device, metric) in _RESERVED else metric


class Catalog:
    def __init__(self, epoch: int = 0) -> None:
        """Aliases differ with the `epoch`, so a command from a host that has an older birth finds no metric."""
        self.keys: list[Key] = []  # by id
        self.id_of: dict[Key, int] = {}
        self.devices = [""]  # by number
        self.device_of = np.zeros(0, np.int32)  # by id
        self._numbers = {"": NODE}
        self._first_alias = _EPOCHS + epoch % _EPOCHS
        self._last: list[tuple[TagList, Ids]] = []  # the present's, and a backlog's

    def __len__(self) -> int:
        return len(self.keys)

    def ids_by_slot(self, tags: TagList, matched: Objects) -> Ids:
        """A tag that was picked by an alias has that for its name, unless it is another metric's."""
        for known, ids in self._last:
            if known is tags:
                return ids
        slots = np.flatnonzero(matched.astype(np.bool_))
        names = tags.names[slots].tolist()
        keys = list(map(own_key, names, tags.devices[slots].tolist()))
        taken = {*keys, *_RESERVED}
        for row, chosen in enumerate(matched[slots].tolist()):
            if chosen != names[row] and (keys[row][0], chosen) not in taken:
                keys[row] = keys[row][0], chosen
        ids = np.full(len(tags), -1, np.int32)
        ids[slots] = self.add(keys)
        self._last = [(tags, ids), *self._last[:2]]
        return ids

    def add(self, keys: list[Key]) -> Ids:
        new = [each for each in keys if each not in self.id_of]
        self.id_of.update(zip(new, range(len(self), len(self) + len(new)), strict=True))
        self.keys += new
        numbers = [self._numbers.setdefault(device, len(self._numbers)) for device, _ in new]
        self.devices = list(self._numbers)
        self.device_of = np.concatenate([self.device_of, np.array(numbers, np.int32)])
        return np.array([self.id_of[each] for each in keys], np.int32)

    def aliases(self, ids: Ids) -> np.typing.NDArray[np.uint64]:
        return (ids * _EPOCHS + self._first_alias).astype(np.uint64)

    def id_of_alias(self, alias: int) -> int | None:
        found, rest = divmod(alias - self._first_alias, _EPOCHS)
        return found if not rest and 0 <= found < len(self) else None

    def label(self, metric: int) -> str:
        return "/".join(filter(None, self.keys[metric]))
