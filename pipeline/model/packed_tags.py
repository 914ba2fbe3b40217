"""A list of tags in a sixth of the memory, which is also quick to compare and to send to another process."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from pipeline.model.tag import Tag, TagSpec


class PackedTags(Sequence[Tag]):
    def __init__(self, tags: Iterable[Tag]) -> None:
        tags = list(tags)
        texts = [text for tag in tags for text in (tag.name, tag.address, tag.description)]
        self._text = "".join(texts)
        self._cuts = array("I", accumulate(map(len, texts), initial=0))
        # By identity, since like tags share their spec and hashing one is slow.
        specs = {id(tag.spec): tag.spec for tag in tags}
        distinct: dict[TagSpec, int] = {}
        numbers = {key: distinct.setdefault(spec, len(distinct)) for key, spec in specs.items()}
        self._specs = list(distinct)
        self._spec_of = array("I", [numbers[id(tag.spec)] for tag in tags])

    @classmethod
    def join(cls, parts: Sequence["PackedTags"]) -> "PackedTags":
        whole = cls(())
        distinct: dict[TagSpec, int] = {}
        for part in parts:
            numbers = np.array([distinct.setdefault(spec, len(distinct)) for spec in part._specs], np.uintc)
            whole._spec_of.frombytes(numbers[np.frombuffer(part._spec_of, np.uintc)].tobytes())
            whole._cuts.frombytes((np.frombuffer(part._cuts, np.uintc)[1:] + np.uintc(whole._cuts[-1])).tobytes())
        whole._text, whole._specs = "".join(part._text for part in parts), list(distinct)
        return whole

    def names(self) -> list[str]:
        return self._texts(0)

    def descriptions(self) -> list[str]:
        return self._texts(2)

    def specs(self) -> tuple[list[TagSpec], NDArray[np.uintc]]:
        """Each distinct one, in the order in which they first appear, and which of them each tag has."""
        return self._specs, np.frombuffer(self._spec_of, np.uintc)

    def _texts(self, place: int) -> list[str]:
        text, cuts = self._text, self._cuts
        return [text[start:end] for start, end in zip(cuts[place:-1:3], cuts[place + 1 :: 3], strict=True)]

    def __len__(self) -> int:
        return len(self._spec_of)

    @overload
    def __getitem__(self, row: int) -> Tag: ...
    @overload
    def __getitem__(self, row: slice) -> list[Tag]: ...
    def __getitem__(self, row: int | slice) -> Tag | list[Tag]:
        if isinstance(row, slice):
            rows = range(len(self))[row]
            return list(self) if len(rows) == len(self) and rows.step == 1 else [self[at] for at in rows]
        spec, text, at = self._specs[self._spec_of[row]], self._text, 3 * (row % len(self))
        name, address, description, end = self._cuts[at : at + 4]
        return Tag(text[name:address], text[address:description], spec, text[description:end])

    def __iter__(self) -> Iterator[Tag]:
        texts = [self._text[start:end] for start, end in pairwise(self._cuts)]
        return map(Tag, texts[::3], texts[1::3], map(self._specs.__getitem__, self._spec_of), texts[2::3])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PackedTags) and vars(self) == vars(other)

    def columns(self, numbers: dict[TagSpec, int]) -> list[NDArray[Any]]:
        """The characters, the three lengths of each tag, and its spec as `numbers` has it, which takes new ones."""
        of_spec = np.array([numbers.setdefault(spec, len(numbers)) for spec in self._specs], np.uintc)
        text = np.frombuffer(self._text.encode("utf-32-le", "surrogatepass"), np.uint32)
        return [text, np.diff(np.frombuffer(self._cuts, np.uintc)), of_spec[np.frombuffer(self._spec_of, np.uintc)]]

    def __hash__(self) -> int:
        return hash(self._text)


def packed(tags: Sequence[Tag]) -> PackedTags:
    return tags if isinstance(tags, PackedTags) else PackedTags(tags)


def joined(parts: Iterable[Sequence[Tag]]) -> Sequence[Tag]:
    """Packed if any part is."""
    parts = list(filter(None, parts))
    if len(parts) == 1:
        return parts[0]
    if any(isinstance(part, PackedTags) for part in parts):
        return PackedTags.join([packed(part) for part in parts])
    return list(chain.from_iterable(parts))


def changed_rows(old: Sequence[Tag], new: Sequence[Tag]) -> tuple[slice, slice]:
    """Of each list. Before and after these, both have the same tags. So an edit costs little in a long list."""
    if not (isinstance(old, PackedTags) and isinstance(new, PackedTags)):
        start, end = len(old) if old == new else 0, 0
    else:
        numbers: dict[TagSpec, int] = {}
        sides = old.columns(numbers), new.columns(numbers)
        start = _equal_rows(*sides)
        end = min(_equal_rows(*([column[::-1] for column in side] for side in sides)), min(len(old), len(new)) - start)
    return slice(start, len(old) - end), slice(start, len(new) - end)


def _equal_rows(old: list[NDArray[Any]], new: list[NDArray[Any]]) -> int:
    characters, lengths, specs = map(_equal_items, old, new)
    whole_texts = int(np.searchsorted(np.cumsum(old[1][:lengths]), characters, "right"))
    return min(whole_texts // 3, specs)


def _equal_items(old: NDArray[Any], new: NDArray[Any]) -> int:
    differs = old[: len(new)] != new[: len(old)]
    return int(differs.argmax()) if differs.any() else len(differs)


def names_of(tags: Sequence[Tag]) -> list[str]:
    return tags.names() if isinstance(tags, PackedTags) else [tag.name for tag in tags]
