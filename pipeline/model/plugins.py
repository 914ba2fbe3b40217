"""Finds drivers and outputs by their entry points. A search reads a file of every installed package."""

from importlib.metadata import EntryPoints, entry_points
from typing import Any

_found: dict[str, EntryPoints] = {}  # by group, as of its last search


def plugin_names(group: str) -> list[str]:
    """Always a new search, so that a reload finds what was installed since the start."""
    _found[group] = entry_points(group=group)
    return sorted(_found[group].names)


def load_plugin(group: str, name: str) -> Any:
    if group not in _found or name not in _found[group].names:
        plugin_names(group)
    return _found[group][name].load()
