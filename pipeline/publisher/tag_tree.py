"""The folders that tag names imply. `oven.zone1.temp` and the alias `plant/oven/temp` each lie two folders deep."""

from collections.abc import Callable, Container, Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from pipeline.runtime.turns import Steps

ROOT = ""
_STEP = 2000


def device_of(name: str, devices: Container[str]) -> str | None:
    """The device that a name or a path lies under, or is. A device's own name may hold dots."""
    dot = -1
    while (dot := name.find(".", dot + 1)) >= 0:
        if name[:dot] in devices:
            return name[:dot]
    return name if name in devices else None


def folder_of(name: str, devices: Container[str]) -> str:
    """The path of a name's folder. What follows it, the label, is never empty."""
    return name[:-1].rpartition("/" if "/" in name and not device_of(name, devices) else ".")[0]


def split_name(name: str, devices: Container[str]) -> tuple[str, str]:
    """The path of a name's folder, and its label there."""
    path = folder_of(name, devices)
    return path, name[len(path) + 1 :] if path else name


class Folder(NamedTuple):
    folders: Sequence[str]  # paths
    tags: Sequence[str]  # full names


class Tree:
    """Holds the tags that one kind of user may see. It is built when first needed, and never changes."""

    def __init__(self, names: Iterable[str], shown: Callable[[str], bool] | None, devices: Container[str]) -> None:
        # Plain tuples of text, which the collector soon stops walking.
        self._folders: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {}
        self._devices = devices
        self._building = self._build(names, shown)

    def built(self) -> Steps["Tree"]:
        for _ in self._building:
            yield
        return self

    def get(self, path: str) -> Folder | None:
        for _ in self._building:
            pass
        return Folder(*self._folders[path]) if path in self._folders else None

    def _build(self, names: Iterable[str], shown: Callable[[str], bool] | None) -> Steps[None]:
        remaining = iter(names)
        folders: dict[str, list[str]] = {ROOT: []}
        tags: dict[str, list[str]] = {}
        while some := list(islice(remaining, _STEP)):
            for name in filter(shown, some):
                path = folder_of(name, self._devices)
                if path not in tags:
                    tags[path] = []
                    self._add_folder(path, folders)
                tags[path].append(name)
            yield
        while folders:
            path, children = folders.popitem()
            self._folders[path] = tuple(children), tuple(tags.pop(path, ()))
            yield

    def _add_folder(self, path: str, folders: dict[str, list[str]]) -> None:
        missing = []
        while path not in folders:
            missing.append(path)
            path = folder_of(path, self._devices)
        for child in reversed(missing):
            folders[path].append(child)
            folders[child] = []
            path = child
