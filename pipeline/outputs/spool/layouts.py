"""A layout is a tag list, and which of its tags each output takes. A backlog is read under the layout of its time.

It is encoded as a row of zlib streams, each with the columns of some slots. The last has what is not by slot. So a
reload encodes only the pieces that it touches, and no one call keeps the interpreter from the publisher's loop.
"""

import hashlib
import logging
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property, lru_cache
from itertools import chain, repeat
from operator import is_not
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import msgpack
import numpy as np

from pipeline.model.output import OutputSettings
from pipeline.model.records import TagList
from pipeline.model.selection import named, select
from pipeline.model.table import grown
from pipeline.model.tag import TagSpec
from pipeline.model.types import DataType, Mask, Objects, Slots
from pipeline.outputs.spool.entries import LayoutId
from pipeline.runtime.state_files import replace_file

log = logging.getLogger(__name__)

_PIECE = 10_000  # tags
_SPEC_KEYS = [field.name for field in fields(TagSpec)]


class Selection(NamedTuple):
    tags: Sequence[str]
    exclude: Sequence[str]
    watched: Sequence[str]

    @classmethod
    def of(cls, settings: OutputSettings) -> "Selection":
        return cls(settings.tags, settings.exclude, list(settings.watched()))


class Layout:
    def __init__(self, tags: TagList, selections: Mapping[str, Selection]) -> None:
        self.tags = tags
        self.selections = selections
        self._chosen: dict[str, tuple[Objects, Mask]] = {}

    def names(self, output: str) -> Objects:
        """By slot, the name or alias under which an output takes a tag, or empty."""
        return self._choose(output)[0]

    def mask(self, output: str) -> Mask:
        return self._choose(output)[1]

    @cached_property
    def wanted(self) -> Mask:
        """What any output takes or watches."""
        wanted = np.zeros(len(self.tags), np.bool_)
        for output, selection in self.selections.items():
            wanted |= self.mask(output)
            if selection.watched:
                wanted |= named(select(self.tags, selection.watched))
        return wanted

    def slots_in(self, other: "Layout") -> Slots:
        """For each slot, that of the tag of the same name in another layout, or -1."""
        if other is self:
            return np.where(named(self.tags.names), np.arange(len(self.tags)), -1)
        mine, shared = self.tags.names, min(len(self.tags), len(other.tags))
        stayed = np.flatnonzero((mine[:shared] == other.tags.names[:shared]) & named(mine[:shared]))
        slots, left = np.full(len(mine), -1), np.delete(np.arange(len(other.tags)), stayed)
        slots[stayed] = stayed
        theirs = {name: slot for name, slot in zip(other.tags.names[left], left.tolist(), strict=True) if name}
        moved = np.flatnonzero(slots < 0)
        slots[moved] = np.fromiter(map(theirs.get, mine[moved].tolist(), repeat(-1)), np.intp, len(moved))
        return slots

    def wanted_after(self, before: Mask, touched: Slots) -> Mask:
        """As `wanted`, if only those slots have other names or aliases than when it was `before`."""
        names, inside = np.full(len(self.tags), "", object), np.zeros(len(self.tags), np.bool_)
        names[touched], inside[touched] = self.tags.names[touched], True
        aliases = {alias: slot for alias, slot in self.tags.aliases.items() if inside[slot]}
        part = Layout(replace(self.tags, names=names, aliases=aliases), self.selections)
        return np.where(inside, part.wanted, grown(before, len(inside)))

    def changed_from(self, old: "Layout", output: str) -> Slots:
        """The slots that are new, removed or described differently, as an output sees them."""
        was, now, shared = old.tags, self.tags, min(len(old.tags), len(self.tags))
        differs = named(now.names)
        differs[:shared] = np.fromiter(map(is_not, was.specs, now.specs), np.bool_, shared)
        columns = [(was.names, now.names), (was.devices, now.devices), (was.types, now.types)]
        for before, after in [*columns, (old.names(output), self.names(output))]:
            differs[:shared] |= before[:shared] != after[:shared]
        differs[[slot for slot, _ in was.descriptions.items() ^ now.descriptions.items() if slot < len(now)]] = True
        differs[[slot for _, slot in was.aliases.items() ^ now.aliases.items() if slot < len(now)]] = True
        return np.flatnonzero(differs)

    def encode(self) -> bytes:
        return b"".join(self.pieces())

    def pieces(self, before: Sequence[bytes] = (), touched: Slots | None = None) -> list[bytes]:
        """`before` has those of a layout that differs from this one only in the `touched` slots, and in its end."""
        tags, kept = self.tags, dict(enumerate(before[:-2]))
        for number in () if touched is None else np.unique(touched // _PIECE).tolist():
            kept.pop(number, None)
        starts = range(0, len(tags), _PIECE)
        pieces = [kept.get(number) or self._piece(start, start + _PIECE) for number, start in enumerate(starts)]
        rest = {"types": tags.types.tobytes(), "aliases": dict(tags.aliases), "selections": dict(self.selections)}
        return [*pieces, self._piece(0, 0, **rest)]

    def _piece(self, start: int, end: int, **rest: object) -> bytes:
        tags, specs = self.tags, self.tags.specs[start:end].tolist()
        distinct = dict(zip(map(id, specs), specs, strict=True))  # like tags share their spec, and hashing one is slow
        numbers = {identity: number for number, identity in enumerate(distinct)}
        columns = {
            "names": tags.names[start:end].tolist(),
            "devices": tags.devices[start:end].tolist(),
            "spec_of": list(map(numbers.__getitem__, map(id, specs))),
            "specs": [{key: getattr(spec, key) for key in _SPEC_KEYS} for spec in distinct.values()],
            "descriptions": {slot: tags.descriptions[slot] for slot in range(start, end) if slot in tags.descriptions},
        }
        return zlib.compress(msgpack.packb(columns | rest, unicode_errors="replace"), 1)

    @classmethod
    def decode(cls, data: bytes) -> "Layout":
        pieces = [msgpack.unpackb(piece, use_list=False, strict_map_key=False) for piece in _inflated(data)]
        if "selections" not in (last := pieces[-1]):
            raise zlib.error("its end is missing")
        descriptions: dict[int, str] = {}
        specs, devices = [], list(chain.from_iterable(piece["devices"] for piece in pieces))
        for piece in pieces:
            distinct = np.fromiter((_spec(**keys) for keys in piece["specs"]), object)
            specs.append(distinct[np.array(piece["spec_of"], np.intp)])
            descriptions |= piece["descriptions"]
        tags = TagList(
            np.fromiter(chain.from_iterable(piece["names"] for piece in pieces), object),
            np.fromiter(map({name: name for name in devices}.get, devices), object),  # one text for a device's tags
            np.frombuffer(last["types"], np.uint8),
            np.concatenate(specs),
            descriptions,
            last["aliases"],
        )
        return cls(tags, {name: Selection(*each) for name, each in last["selections"].items()})

    def _choose(self, output: str) -> tuple[Objects, Mask]:
        if output not in self._chosen:
            patterns, exclude, _ = self.selections.get(output) or ((), (), ())
            names = select(self.tags, patterns, exclude)
            self._chosen[output] = names, named(names)
        return self._chosen[output]


def _inflated(data: bytes) -> Iterator[bytes]:
    while True:
        stream = zlib.decompressobj()
        piece = stream.decompress(data)
        if not stream.eof:
            raise zlib.error("it is cut short")
        yield piece
        if not (data := stream.unused_data):
            return


@lru_cache(maxsize=4096)
def _spec(**keys: Any) -> TagSpec:
    """Like tags of all layouts share one, so that layouts compare quickly."""
    return TagSpec(DataType(keys.pop("type")), **{key: keys[key] for key in _SPEC_KEYS if key in keys})


def id_of(encoded: bytes) -> LayoutId:
    return int.from_bytes(hashlib.blake2b(encoded, digest_size=8).digest())


_NOTHING = np.zeros(0, object)
EMPTY = Layout(TagList(_NOTHING, _NOTHING, np.zeros(0, np.uint8), _NOTHING, {}, {}), {})
EMPTY_ID = 0


class LayoutFiles:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._decoded: WeakValueDictionary[LayoutId, Layout] = WeakValueDictionary({EMPTY_ID: EMPTY})
        self._unsaved: dict[LayoutId, bytes] = {}

    def add(self, encoded: bytes) -> tuple[LayoutId, Layout]:
        key = id_of(encoded)
        self._unsaved[key] = encoded
        return key, self._decoded.get(key) or self._decoded.setdefault(key, Layout.decode(encoded))

    def get(self, key: LayoutId) -> Layout | None:
        """None if its file is lost or damaged."""
        if layout := self._decoded.get(key):
            return layout
        try:
            return self._decoded.setdefault(key, Layout.decode(self._unsaved.get(key) or self._path(key).read_bytes()))
        except (OSError, zlib.error) as error:
            log.error("the spool's tag list %s cannot be read: %s", self._path(key), error)
            return None

    def save(self) -> None:
        for key, encoded in list(self._unsaved.items()):
            path = self._path(key)
            if not (path.exists() and path.read_bytes() == encoded):
                replace_file(path, encoded)
            del self._unsaved[key]

    def keep_only(self, keys: Collection[LayoutId]) -> None:
        for path in set(self._directory.glob("*.tags")) - set(map(self._path, keys)):
            path.unlink()

    def _path(self, key: LayoutId) -> Path:
        return self._directory / f"{key:016x}.tags"
