"""A simulated controller's program: its types, its tags and their memory."""

import itertools
import re
import struct
import zlib
from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pipeline.model.types import DataType
from workers.cip.address import parse_address
from workers.cip.catalog import ATOMS, BOOL, BOOL_WORD, SHORT_STRING, STRING, STRUCTURE_BIT, Kind, Node, structure_of

_FIRST_TEMPLATE = 0x101
_versions = itertools.count(1)


class Spot(NamedTuple):
    """Where a path leads."""

    node: Node
    memory: bytearray
    offset: int
    room: int  # elements from there to the end


class Project:
    """Types are written as in Logix: `DINT`, `REAL[4,3]`, `BOOL[64]`, `STRING`, or the name of one of `types`."""

    def __init__(
        self,
        tags: Mapping[str, str],
        types: Mapping[str, Mapping[str, str]] | None = None,
        micro800: bool = False,
        first_id: int = 1,
    ) -> None:
        self.version = next(_versions)
        self.micro800 = micro800
        self.templates: dict[int, tuple[Kind, bytes]] = {}
        self._kinds = {kind.name: kind for kind in ATOMS.values()}
        builtin = {} if micro800 else {"STRING": {"LEN": "DINT", "DATA": "SINT[82]"}}
        for name, members in {**builtin, **(types or {})}.items():
            self._define(name, members)
        self.tags = {
            name.lower(): Node(name, *self._parse(declared), instance=instance)
            for instance, (name, declared) in enumerate(tags.items(), first_id)
        }
        self.plain_reads: dict[bytes, tuple[bytes, memoryview]] = {}  # by request: its reply's start, and its values
        self.by_id = {node.instance: node for node in self.tags.values()}
        self.memory = {node: bytearray(node.kind.size * prod(node.shape)) for node in self.tags.values()}

    def type_word(self, node: Node) -> int:
        words = (STRUCTURE_BIT | instance for instance, (kind, _) in self.templates.items() if kind is node.kind)
        return next(words, node.kind.header[0]) | len(node.shape) << 13

    def find(self, path: list[str | int]) -> Spot:
        """Follows names and indexes. Raises KeyError or IndexError."""
        spot: Spot | None = None
        scope: Mapping[str, Node] = self.tags
        for is_name, run in itertools.groupby(path, lambda step: isinstance(step, str)):
            if is_name:
                for name in run:
                    node = scope[str(name).lower()]
                    memory, offset = (spot.memory, spot.offset + node.offset) if spot else (self.memory[node], 0)
                    spot, scope = Spot(node, memory, offset, prod(node.shape)), node.kind.members
            elif spot:
                try:
                    index = int(np.ravel_multi_index([int(index) for index in run], spot.node.shape))
                except ValueError:
                    raise IndexError(path) from None
                spot = spot._replace(offset=spot.offset + index * spot.node.kind.size, room=spot.room - index)
        if spot is None:
            raise KeyError(path)
        return spot

    def put(self, address: str, value: Any) -> None:
        """A list goes into the elements from `address` on."""
        spot, bit = self._spot_of(address)
        kind = spot.node.kind
        for at, each in enumerate(value if isinstance(value, list) else [value]):
            start = spot.offset + at * kind.size
            if bit is not None:
                byte, mask = spot.offset + (bit + at) // 8, 1 << (bit + at) % 8
                spot.memory[byte] = spot.memory[byte] & ~mask | mask * bool(each)
            elif kind.type is DataType.STRING:
                text = len(each.encode()).to_bytes(_length_size(kind), "little") + each.encode()
                spot.memory[start : start + len(text)] = text
            else:
                spot.memory[start : start + kind.size] = np.array(each, kind.type.dtype).tobytes()

    def get(self, address: str, count: int = 0) -> Any:
        spot, bit = self._spot_of(address)
        kind, values = spot.node.kind, list[Any]()
        for at in range(count or 1):
            start = spot.offset + at * kind.size
            if bit is not None:
                values.append(bool(spot.memory[spot.offset + (bit + at) // 8] >> (bit + at) % 8 & 1))
            elif kind.type is DataType.STRING:
                text = start + _length_size(kind)
                values.append(spot.memory[text : text + int.from_bytes(spot.memory[start:text], "little")].decode())
            else:
                values.append(np.frombuffer(spot.memory, kind.type.dtype, 1, start).item())
        return values if count else values[0]

    def _spot_of(self, address: str) -> tuple[Spot, int | None]:
        parts, bit = parse_address(address)
        path: list[str | int] = []
        for name, indexes in parts:
            path += [name, *indexes]
        last = parts[-1].indexes
        if (array := self.find(path[: len(path) - len(last)])).node.kind is BOOL_WORD:
            return array, sum(last)
        spot = self.find(path)
        return spot, spot.node.bit if spot.node.kind is BOOL and not spot.node.shape else bit

    def _parse(self, declared: str) -> tuple[Kind, tuple[int, ...]]:
        name, *sizes = re.findall(r"\w+", declared)
        if name == "BOOL" and sizes and not self.micro800:
            return BOOL_WORD, (int(sizes[0]) // 32,)
        return self._kinds[name], tuple(map(int, sizes))

    def _define(self, name: str, declared: Mapping[str, str]) -> None:
        """Lays a structure out as Logix does: members aligned, and neighbouring BOOLs packed in a hidden SINT."""
        members: list[Node] = []
        size, bit, alignment = 0, 8, 4
        for member, text in declared.items():
            kind, shape = self._parse(text)
            if kind is BOOL:
                if bit == 8:
                    members.append(Node(f"ZZZZZZZZZZ{name}{len(members)}", self._kinds["SINT"], (), size))
                    size, bit = size + 1, 0
                members.append(Node(member, BOOL, (), size - 1, bit))
                bit += 1
                continue
            step = 4 if kind.members else max(kind.size, 4 if shape else 1)
            size += -size % step
            members.append(Node(member, kind, shape, size))
            size, bit, alignment = size + kind.size * prod(shape), 8, max(alignment, step)
        # Like the real handle, it depends on the members' types and not on their names.
        handle = zlib.crc32(",".join([name, *declared.values()]).encode()) & 0xFFFF
        if name == STRING.name:
            handle = int.from_bytes(STRING.header[2:], "little")
        infos = [struct.pack("<HHI", sum(m.shape) or m.bit, self.type_word(m), m.offset) for m in members]
        names = "\0".join([f"{name};n", *(member.name for member in members), ""])
        self._kinds[name] = kind = structure_of(name, handle, size + -size % alignment, members)
        self.templates[_FIRST_TEMPLATE + len(self.templates)] = kind, b"".join(infos) + names.encode()


def _length_size(kind: Kind) -> int:
    return 1 if kind is SHORT_STRING else 4
