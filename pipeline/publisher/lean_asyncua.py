"""Imports asyncua without the parts that the publisher never runs, and with its list of standard ids packed.

It stands outside `pipeline.opcua` because to import that package is to import all of asyncua.
"""

import importlib
import re
import sys
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from types import ModuleType

LEFT_OUT = (
    *("asyncua.client", "asyncua.client.ua_session", "asyncua.common.subscription"),  # its client
    *("asyncua.server.binary_server_asyncio", "asyncua.server.reverse_connect", "asyncua.crypto.validator"),  # sessions
    *("asyncua.server.event_generator", "asyncua.common.event_objects", "asyncua.common.statemachine"),  # events
    *("asyncua.common.xmlexporter", "asyncua.common.xmlimporter", "asyncua.common.structures"),  # XML
    *("asyncua.pubsub.pubsub", "anyio", "dateutil"),  # PubSub, and reading key files and dates from text
)


def import_asyncua() -> None:
    """Later imports of what was left out get the real modules."""
    if "asyncua" in sys.modules:
        return
    spec = find_spec("asyncua")
    assert spec and spec.origin
    names = IdNames(Path(spec.origin).with_name("ua").joinpath("object_ids.py").read_text())
    ids = sys.modules["asyncua.ua.object_ids"] = ModuleType("asyncua.ua.object_ids")
    vars(ids).update(ObjectIds=Ids(names), ObjectIdNames=names)
    absent = {name: _Absent(name) for name in LEFT_OUT if name not in sys.modules}
    sys.modules.update(absent)
    try:
        importlib.import_module("asyncua")
    finally:
        for name in absent:
            del sys.modules[name]


class _Absent(ModuleType):
    """Has every name, as a class that cannot be used."""

    def __getattr__(self, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*_: object, **__: object) -> None:
            raise RuntimeError(f"{self.__name__}.{name} is left out of the publisher")

        return type(name, (), {"__init__": refuse})


class IdNames(Mapping[int, str]):
    """`ua.ObjectIdNames`, from the source text of `ua.ObjectIds`. There are 15,000, and we use a few hundred."""

    def __init__(self, source: str) -> None:
        names, numbers = zip(*sorted(re.findall(r"\n    (\w+) = (\d+)", source)), strict=True)
        self._text = "".join(names)
        self._cuts = array("I", accumulate(map(len, names), initial=0))
        self._numbers = array("I", map(int, numbers))
        self._rows = array("i", [-1]) * (max(self._numbers) + 1)
        for row, number in enumerate(self._numbers):
            self._rows[number] = row

    def __getitem__(self, number: int) -> str:
        if not (isinstance(number, int) and 0 <= number < len(self._rows) and self._rows[number] >= 0):
            raise KeyError(number)
        return self._name(self._rows[number])

    def __iter__(self) -> Iterator[int]:
        return (number for number, row in enumerate(self._rows) if row >= 0)

    def __len__(self) -> int:
        return len(self._numbers)

    def number_of(self, name: str) -> int | None:
        row = bisect_left(range(len(self)), name, key=self._name)
        return self._numbers[row] if row < len(self) and self._name(row) == name else None

    def _name(self, row: int) -> str:
        return self._text[self._cuts[row] : self._cuts[row + 1]]


class Ids:
    """`ua.ObjectIds`. An id becomes a plain attribute when it is first used."""

    def __init__(self, names: IdNames) -> None:
        self._names = names

    def __getattr__(self, name: str) -> int:
        if (number := self._names.number_of(name)) is None:
            raise AttributeError(name)
        setattr(self, name, number)
        return number
