"""The difference between two JSON documents, as a list of edits. No I/O.

An edit is `[path, value]` to set and `[path]` to delete. A path lists keys and indexes, from the root down.
"""

from typing import Any, TypeAlias

Edit: TypeAlias = list[Any]
_MISSING, _HOLDERS = object(), (dict, list)


def diff(old: Any, new: Any) -> list[Edit]:
    edits: list[Edit] = []
    _compare([old], [new], (), edits)
    return edits


def _compare(old: Any, new: Any, path: tuple[str | int, ...], edits: list[Edit]) -> None:
    """Two dictionaries, or two lists of one length. A leaf takes no call. The path's first step is left out."""
    if isinstance(new, dict):
        if old.keys() != new.keys():
            edits += [[[*path[1:], key]] for key in old if key not in new]
            old = dict.fromkeys(new, _MISSING) | old
        items: Any = new.items()
    else:
        items = enumerate(new)
    for key, value in items:
        if value is (was := old[key]):
            continue
        if isinstance(value, _HOLDERS):
            if isinstance(was, dict) if isinstance(value, dict) else isinstance(was, list) and len(was) == len(value):
                _compare(was, value, (*path, key), edits)
                continue
        elif value == was and type(value) is type(was):
            continue
        edits.append([[*path, key][1:], value])


def patch(document: Any, edits: list[Edit]) -> Any:
    """Changes `document` in place where it can, and returns the result."""
    root = [document]
    for path, *value in edits:
        steps: list[Any] = [0, *path]
        last = steps.pop()
        holder: Any = root
        for step in steps:
            holder = holder[step]
        if value:
            holder[last] = value[0]
        else:
            del holder[last]
    return root[0]
