"""The tag lists of devices, inline or in files. Each is read once, and not at all if the memo has it."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, cast

from pipeline.config.document import Map, Seq, section
from pipeline.config.files import read_bytes
from pipeline.config.memo import Memo
from pipeline.config.report import Line, Report
from pipeline.config.tag_csv import read_tag_csv
from pipeline.config.tag_list import Amender, Listed, SpecPool, TagList, is_amendment
from pipeline.model.packed_tags import PackedTags


class _Source(NamedTuple):
    report: Report
    digest: bytes
    read: Callable[[], TagList]
    done: dict[str, Listed]  # by `Amender.basis`, with the lines at which a mistake would be told
    inline: Map | None = None


class TagSources:
    def __init__(self, report: Report, directory: Path, memo: Memo) -> None:
        self.are_whole = True  # False once a file could not be read to its end
        self._report, self._directory, self._memo = report, directory, memo
        self._sources: dict[tuple[str, int | Path], _Source | None] = {}  # so that a template's tags are read once

    def lists(self, node: Map, driver: str, pool: SpecPool, amender: Amender) -> Iterator[tuple[Listed, Report]]:
        """Of one device or template."""
        for source in filter(None, self._sources_of(node, driver, pool)):
            basis = amender.basis(with_lines=True)
            if not (basis and (listed := source.done.get(basis))):
                listed = source.done[basis] = self._completed(source, driver, amender)
            amender.used |= listed.used
            for warning in listed.warnings:
                source.report.warn(*warning)
            yield listed, source.report

    def _completed(self, source: _Source, driver: str, amender: Amender) -> Listed:
        basis = amender.basis(with_lines=False)
        key = self._memo.key(driver, source.digest, basis) if basis else b""
        listed: Listed | None = self._memo.get(key)
        if listed is None:
            listed = source.read().completed(amender)
            if self._memo.is_on:
                lines = () if source.inline else _compact(listed.lines)
                listed = listed._replace(tags=PackedTags(listed.tags), lines=lines)
        self._memo.put(key, listed)
        if (nodes := source.inline) and not listed.lines:  # they move with every edit above them, so they are not kept
            return listed._replace(lines=[nodes.line_of(name) for name in nodes if not is_amendment(nodes[name])])
        return listed

    def _sources_of(self, node: Map, driver: str, pool: SpecPool) -> Iterator[_Source | None]:
        if inline := section(node, "tags", self._report, "temp: {address: hr0, type: int16}"):
            if (driver, id(inline)) not in self._sources:
                read = cache(partial(self._read_inline, inline, pool))
                self._sources[driver, id(inline)] = _Source(self._report, self._memo.key(inline), read, {}, inline)
            yield self._sources[driver, id(inline)]
        files = node.get("tags_file")
        for file in files if isinstance(files, Seq) else [files] if files else []:
            if not isinstance(file, str):
                self._report.add(node.line_of("tags_file"), "tags_file needs the path of a CSV file, or a list of them")
                continue
            path = self._directory / file
            if (driver, path) not in self._sources:
                self._sources[driver, path] = self._file(path, pool, node.line_of("tags_file"))
            yield self._sources[driver, path]

    def _file(self, path: Path, pool: SpecPool, line: Line) -> _Source | None:
        try:
            data = read_bytes(path)
        except ValueError as error:
            self._report.add(line, f"tags_file: {error}")
            self.are_whole = False
            return None
        report = self._report.about(path)
        read = cache(partial(self._read_file, data, TagList(pool, report)))
        return _Source(report, b"file" + self._memo.digest(data), read, {})

    def _read_inline(self, nodes: Map, pool: SpecPool) -> TagList:
        (tags := TagList(pool, self._report)).add_inline(nodes)
        return tags

    def _read_file(self, data: bytes, tags: TagList) -> TagList:
        read_tag_csv(data, tags)
        self.are_whole &= tags.is_whole
        return tags


def _compact(lines: Sequence[Line]) -> Sequence[Line]:
    """Of a file, which the memo keeps."""
    numbers = array("I", cast(Sequence[int], lines))
    is_span = numbers and numbers[-1] - numbers[0] == len(numbers) - 1
    return range(numbers[0], numbers[-1] + 1) if is_span else numbers
