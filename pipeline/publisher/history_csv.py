"""History as CSV. Each function gives its lines a few at a time, so that memory does not grow with the range."""

import heapq
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice, repeat
from operator import itemgetter

import numpy as np

from pipeline.formats.plain import iso_times, plain_column, plain_value
from pipeline.formats.samples import Samples
from pipeline.formats.spreadsheet import guarded
from pipeline.model import status
from pipeline.model.types import DataType, Value, from_bits
from pipeline.publisher.history_access import Aggregate, HistoryReader, Quality

_CELLS_AT_ONCE = 200_000
_ROWS_AT_ONCE = 2000  # of one tag
_LINES_A_GROUP = 50
_NEEDS_QUOTES = re.compile(r'[,;"\t\r\n]')  # a spreadsheet may part cells at any of these


def one_tag(reader: HistoryReader, name: str, start: int, end: int) -> Iterator[str]:
    yield "time,value,status\n"
    yield from _in_groups(_lines(reader.holding(name, start, end), ""))


def several_tags(reader: HistoryReader, names: Mapping[str, str], start: int, end: int) -> Iterator[str]:
    """`names` has each tag's own name, under the one that it is printed with."""
    yield "time,tag,value,status\n"
    tags = [_lines(reader.holding(name, start, end), f"{_text(shown)},") for shown, name in names.items()]
    yield from _in_groups(heapq.merge(*tags, key=itemgetter(0)))


def resampled(
    reader: HistoryReader, names: Mapping[str, str], start: int, end: int, every: int, kind: Aggregate
) -> Iterator[str]:
    """A row for each interval, and a column for each tag. A cell with no Good value is empty."""
    yield ",".join(["time", *map(_text, names)]) + "\n"
    page = max(_CELLS_AT_ONCE // len(names), 1) * every
    for first in range(start, end, page):
        last = min(first + page, end)
        edges = np.append(np.arange(first, last, every), last)
        columns = [_cells(reader.aggregate(name, kind, edges, every, Quality())) for name in names.values()]
        yield from (",".join(row) + "\n" for row in zip(iso_times(edges[:-1]), *columns, strict=True))


def _in_groups(timed_lines: Iterator[tuple[int, str]]) -> Iterator[str]:
    lines = map(itemgetter(1), timed_lines)
    while group := "".join(islice(lines, _LINES_A_GROUP)):
        yield group


def _lines(pieces: Iterable[Samples], tag: str) -> Iterator[tuple[int, str]]:
    def lines_of(samples: Samples) -> Iterator[tuple[int, str]]:
        codes = samples.rows["status"].tolist()
        endings = {code: f",{status.name_of(code)}\n" for code in set(codes)}
        parts = zip(iso_times(samples.time), repeat(f",{tag}"), _cells(samples), map(endings.__getitem__, codes))
        return zip(samples.time.tolist(), map("".join, parts), strict=True)

    runs = (piece[at : at + _ROWS_AT_ONCE] for piece in pieces for at in range(0, len(piece), _ROWS_AT_ONCE))
    return chain.from_iterable(map(lines_of, runs))


def _cells(samples: Samples) -> Iterator[str]:
    """Strings and arrays, which may be large, become text only as they are taken."""
    batch = samples.batch()
    if batch.boxed:
        return (_cell(batch.value(row), code) for row, code in enumerate(batch.types.tolist()))
    cells = np.full(len(batch), "", object)
    for code, rows in batch.by_type():
        plain = plain_column(from_bits(batch.bits[rows], DataType(code)), code)
        cells[rows] = np.fromiter(map(("false", "true").__getitem__ if code == DataType.BOOL else str, plain), object)
    texts: list[str] = cells.tolist()
    return iter(texts)


def _cell(value: Value | None, code: int) -> str:
    if isinstance(value, str):
        return _text(value)
    plain = plain_value(value, code)
    if isinstance(plain, bool | list):
        return _quoted(json.dumps(plain, ensure_ascii=False))
    return "" if plain is None else str(plain)


def _text(text: str) -> str:
    return _quoted(guarded(text))


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"' if _NEEDS_QUOTES.search(cell) else cell
