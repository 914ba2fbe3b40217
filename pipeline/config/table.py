"""Rows of a CSV file as spreadsheets save it."""

import csv
import io
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from pipeline.config.report import Report

if TYPE_CHECKING:
    from _csv import Reader

NOT_CSV = "not valid CSV"  # and the rows end there
MAX_TITLE_ROWS = 100
MAX_COLUMNS = 16_384  # as many as a spreadsheet has

Row: TypeAlias = tuple[int, list[str]]  # its line, and its cells without surrounding space


class Table(NamedTuple):
    line: int  # of the header
    header: list[str]
    rows: Iterator[Row]  # those below the header that are not empty
    decimal_mark: str = "."


def find_table(text: str, is_header: Callable[[list[str]], bool], report: Report) -> Table | None:
    """The header tells which delimiter is in use. Whatever stands above it is a title."""
    lines = io.StringIO(text, newline=None)
    for number, line in enumerate(islice(lines, MAX_TITLE_ROWS), 1):
        for delimiter in ",;\t":
            header = [cell.strip() for cell in next(_reader(iter([line[:65_536]]), delimiter))]
            if is_header(header):
                # Spreadsheets use `;` where the comma is the decimal mark.
                return Table(number, header, _rows(lines, delimiter, number, report), "," if delimiter == ";" else ".")
    return None


def _reader(lines: Iterator[str], delimiter: str, strict: bool = False) -> "Reader":
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _rows(lines: Iterator[str], delimiter: str, above: int, report: Report) -> Iterator[Row]:
    reader = _reader(_bounded(lines, delimiter), delimiter, strict=True)
    line = above + 1
    try:
        for cells in reader:
            if any(cells := list(map(str.strip, cells))):
                yield line, cells
            line = above + reader.line_num + 1
    except csv.Error as error:
        report.add(line, f'{NOT_CSV} ({error}); close each quote, and write a quote inside a cell as ""')


def _bounded(lines: Iterator[str], delimiter: str) -> Iterator[str]:
    for line in lines:
        if len(line) > MAX_COLUMNS and line.count(delimiter) > MAX_COLUMNS:
            raise csv.Error(f"more than {MAX_COLUMNS} columns")
        yield line
