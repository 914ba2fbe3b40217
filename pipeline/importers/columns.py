"""Finds a table's columns by their titles, however those are spelt."""

import re
from collections.abc import Iterator, Mapping

from pipeline.config.table import Table
from pipeline.importers.collector import Collector


def squeezed(text: str) -> str:
    """In lower case, without spaces, punctuation or a remark in brackets."""
    return re.sub(r"\([^()]*\)|[\W_]", "", text[:200].lower())


def find_columns(header: list[str], titles: Mapping[str, str]) -> dict[str, int]:
    """`titles` has, for each key, its squeezed titles with spaces between, the best first. A column serves one key."""
    free: dict[str, int] = {}
    for index, title in enumerate(header):
        free.setdefault(squeezed(title), index)
    columns = {}
    for key, choices in titles.items():
        if found := next((title for title in choices.split() if title in free), None):
            columns[key] = free.pop(found)
    return columns


def records(table: Table, titles: Mapping[str, str], out: Collector) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line, and a cell for every key of `titles`."""
    columns, width = find_columns(table.header, titles).items(), len(table.header)
    blank = dict.fromkeys(titles, "")
    for line, cells in table.rows:
        if cells == table.header:
            continue
        cells += [""] * (width - len(cells))
        record = blank.copy()
        for key, index in columns:
            record[key] = cells[index]
        if len(cells) > width and any(cells[width:]):
            out.skip(record["name"], line, "it has more cells than the header; quote a cell that holds the delimiter")
        else:
            yield line, record
