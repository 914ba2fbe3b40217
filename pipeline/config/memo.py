"""What the last compile worked out, for the next one to use again. No I/O.

A key is a digest of everything that its value depends on, so no file's name or date is ever trusted. Only a compile
with no mistake is remembered, so a part that is recalled has none to tell. Values are mostly parts of the running plan,
and so take no memory of their own.
"""

import gc
import io
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from hashlib import blake2b
from sys import intern
from typing import Any, NamedTuple, TypeVar

from pipeline.config.names import TagLookup
from pipeline.expressions import Outline, parsing_once
from pipeline.model.settings import Settings
from pipeline.model.tag import Tag, TagSpec

T = TypeVar("T")


class Checked(NamedTuple):
    """An entry, such as an alarm, that was found to be right."""

    settings: Settings
    names: tuple[str, ...]  # all that the check looked up, whether there was such a tag or not


class NotedTags(TagLookup):
    """The tags, for a check that looks them up by name."""

    def __init__(self, tags: Mapping[str, Tag]) -> None:
        self._tags = tags
        self._found: dict[str, Tag | None] = {}

    def __contains__(self, name: Any) -> bool:
        return self.get(name) is not None

    def get(self, name: str, default: Any = None) -> Any:
        if name not in self._found:
            self._found[name] = self._tags.get(name)
        return self._found[name] or default

    def __iter__(self) -> Iterator[str]:
        raise TypeError("a check that goes through all tags cannot be remembered")

    def __len__(self) -> int:
        return len(self._tags)

    def checked(self, settings: Settings) -> Checked:
        return Checked(settings, tuple(map(intern, self._found)))


class Memo:
    """With `is_on` false it has no keys and keeps nothing, for a config that is compiled only once."""

    def __init__(self, is_on: bool = True) -> None:
        self.is_on = is_on
        self._earlier: dict[bytes, Any] = {}
        self._now: dict[bytes, Any] = {}
        self._outlines: dict[str, Outline] = {}
        self._specs: dict[str, TagSpec | None] = {}  # what the earlier checks found under each name
        self._specs_now: dict[str, TagSpec | None] = {}
        self._changed: set[str] = set()

    @contextmanager
    def compiling(self, tags: Mapping[str, Tag]) -> Iterator[None]:
        """`tags` fills meanwhile. If the compile succeeds, what it did not use is forgotten."""
        try:
            with parsing_once(self._outlines) as outlines:
                yield
            names = {name for value in self._now.values() if isinstance(value, Checked) for name in value.names}
            specs = self._specs_now | _specs_of(names - self._specs_now.keys(), tags)
            self._earlier, self._outlines, self._specs = self._now, outlines, {name: specs[name] for name in names}
        finally:
            self._now, self._specs_now, self._changed = {}, {}, set()

    def key(self, *content: object) -> bytes:
        """Of parts that `repr` shows in full."""
        return self.digest(repr(content).encode()) if self.is_on else b""

    def digest(self, data: bytes) -> bytes:
        return blake2b(data, digest_size=15).digest() if self.is_on else b""  # 16 would take a third more memory

    def get(self, key: bytes) -> Any:
        """None if it is not known. To keep it for the next compile too, `put` it."""
        return self._earlier.get(key)

    def put(self, key: bytes, value: object) -> None:
        if key:
            self._now[key] = value

    def compare(self, tags: Mapping[str, Tag]) -> None:
        """Once every tag has its name, and before `still_right`."""
        now = self._specs_now = _specs_of(self._specs, tags)
        self._changed = {name for name, spec in self._specs.items() if spec is not now[name] and spec != now[name]}

    def still_right(self, key: bytes) -> Checked | None:
        """That entry, unless one of its tags has come, gone or changed. It is then kept."""
        checked: Checked | None = self._earlier.get(key)
        if checked is None or not self._changed.isdisjoint(checked.names):
            return None
        self._now[key] = checked
        return checked

    def renewed(self, compile_plan: Callable[[], T]) -> T:
        """What is new in the result is made again once the compiler's objects are gone.

        Lying among them, it would pin their memory. What was recalled stays the same object.
        """
        old = [part for value in self._earlier.values() for part in (value, value[0])]
        _Pickler(data := io.BytesIO(), old).dump((compile_plan(), self._earlier, self._outlines, self._specs))
        self._earlier, self._outlines, self._specs = {}, {}, {}
        gc.collect()
        data.seek(0)
        result: T
        result, self._earlier, self._outlines, self._specs = _Unpickler(data, old).load()
        return result


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, old: list[object]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._places = {id(part): place for place, part in enumerate(old)}

    def persistent_id(self, part: object) -> int | None:
        return self._places.get(id(part))


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, old: list[object]) -> None:
        super().__init__(file)
        self._old = old

    def persistent_load(self, place: int) -> object:
        return self._old[place]


def _specs_of(names: Iterable[str], tags: Mapping[str, Tag]) -> dict[str, TagSpec | None]:
    return {name: tag.spec if (tag := tags.get(name)) else None for name in names}
