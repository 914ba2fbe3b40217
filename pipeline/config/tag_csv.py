"""The tag CSV, read and written."""

import csv
import re
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from itertools import islice
from typing import TextIO

from pipeline.config.files import decode
from pipeline.config.hints import slip_for
from pipeline.config.report import shown
from pipeline.config.table import NOT_CSV, Table, find_table
from pipeline.config.tag_keys import TAG_KEYS
from pipeline.config.tag_list import TagList
from pipeline.formats.spreadsheet import guarded, unguarded
from pipeline.model.tag import NEVER, Tag, TagSpec
from pipeline.model.types import DataType

_COLUMNS = ("name", *TAG_KEYS)
_SPEC_COLUMNS = [key for key in TAG_KEYS if key not in ("address", "description")]
# To ignore a column with one of these in its title could give wrong values, or leave a write without its limits.
_WORDS_FOR = {
    "scale": "scal|skal|fa[ck]t[oe]u?r|multipl|gain|divi[sd]|resolution|decimals|coeffic",
    "order": "order|swap|endian",
    "type": "typ|format|signed",
    "offset": "offset",
    "length": "length",
    "encoding": "encoding",
    "invalid": "invalid",
    "min": r"\bmin(imum)?\b|low(er)? limit",
    "max": r"\bmax(imum)?\b|(high|upper) limit",
    "writable": "writ",
    "deadband": "dead ?band",
    "poll": "poll",
    "history": "histor",
    "unit": r"\bunits?$",
    "address": "addr",
    "name": "name",
}


def read_tag_csv(data: bytes, tags: TagList) -> None:
    report, tags.is_whole = tags.report, False
    text = decode(data, report, cure="in a spreadsheet, save it as 'CSV UTF-8'")
    if text is None:
        return
    table = find_table(text, _is_header, report)
    if table is None:
        cure = "the first row names the columns, as in `name,address,type`; `ringway import` converts vendors' exports"
        report.add(1, f"no header found: {cure}")
    elif columns := _columns(table, tags):
        known = len(report.problems)
        _read_rows(table, columns, tags)
        tags.is_whole = not any(it.message.startswith(NOT_CSV) for it in islice(report.problems, known, None))


def _is_header(cells: list[str]) -> bool:
    return len({cell.lower() for cell in cells}.intersection(_COLUMNS)) >= 2


def _columns(table: Table, tags: TagList) -> dict[str, int]:
    report = tags.report
    columns: dict[str, int] = {}
    keys, ignored = [title.lower() for title in table.header], []
    for index, (title, key) in enumerate(zip(table.header, keys, strict=True)):
        if key in columns:
            report.add(table.line, f"duplicate column {shown(title)}; remove one")
        elif key in _COLUMNS:
            columns[key] = index
        elif key and not key.startswith("#"):
            if cure := _doubt_about(key, keys):
                report.add(table.line, f"unknown column {shown(title)}; {cure} Start its title with # to ignore it")
            else:
                ignored.append(shown(title))
    if ignored:
        tags.warnings.append((table.line, f"columns that are no tag keys are ignored: {', '.join(ignored[:20])}"))
    missing = [key for key in ("name", "address") if key not in columns]
    for key in missing:
        report.add(table.line, f"the column {key!r} is missing; add it")
    return {} if missing else columns


def _doubt_about(title: str, titles: list[str]) -> str:
    """Empty for a column that is plainly the user's own, such as `Remarks`."""
    if meant := slip_for(title, _COLUMNS):
        return f"did you mean {shown(meant)}?"
    if re.fullmatch(r"bit( ?(no|nr|number))?\.?", title):
        return "a bit's number is a part of the address."
    for key, words in _WORDS_FOR.items():
        if key not in titles and re.search(words, title.replace("_", " ")):
            return f"if it is the tag key {shown(key)}, as the config reference defines that, rename it."
    return ""


def _read_rows(table: Table, columns: dict[str, int], tags: TagList) -> None:
    width = len(table.header)
    untitled = [index for index, title in enumerate(table.header) if not title]
    known = [*columns.values(), *untitled]
    name, address, description = columns["name"], columns["address"], columns.get("description")
    spec_keys = [key for key in columns if key in _SPEC_COLUMNS]
    places = [columns[key] for key in spec_keys]
    pairs_of = cache(lambda texts: tuple(zip(spec_keys, texts, strict=True)))
    for line, cells in table.rows:
        if len(cells) < width:
            cells += [""] * (width - len(cells))
        if cells == table.header or (cells[0].startswith("#") and not cells[address]):
            continue
        has_more = len(cells) > width and any(cells[width:])
        if not (cells[name] or cells[address] or has_more or any(cells[at] for at in known)):
            continue  # only a remark
        if has_more or (untitled and any(cells[index] for index in untitled)):
            tags.report.add(line, "a cell has no column title above it; put a cell that holds the delimiter in quotes")
            continue
        if "'" in "".join(cells):
            cells = list(map(unguarded, cells))
        text = "" if description is None else cells[description]
        tags.add(
            cells[name], cells[address], text, pairs_of(tuple(map(cells.__getitem__, places))), line, table.decimal_mark
        )


def _guarded(text: str) -> str:
    return guarded(text.strip())


def write_tag_csv(tags: Sequence[Tag], out: TextIO) -> None:
    """Has the columns name, address and type, and whichever others are in use."""
    specs = {id(tag.spec): tag.spec for tag in tags}  # like tags share their spec, and hashing one is slow
    used = {"type"}.union(*map(_cells, specs.values()))
    keys = [key for key in _SPEC_COLUMNS if key in used]
    of_spec = {at: [_cells(spec).get(key, "") for key in keys] for at, spec in specs.items()}
    described = any(tag.description for tag in tags)

    def rows() -> Iterable[list[str]]:
        yield ["name", "address", *keys, *["description"] * described]
        for name, address, spec, description in tags:
            row = [guarded(name.strip()), guarded(address.strip()), *of_spec[id(spec)]]
            yield [*row, _guarded(description.replace("\r\n", "\n").replace("\r", "\n"))] if described else row

    csv.writer(out, lineterminator="\n").writerows(rows())


@lru_cache(maxsize=1024)
def _cells(spec: TagSpec) -> dict[str, str]:
    plain = TagSpec()
    cells = {}
    for key in _SPEC_COLUMNS:
        value = getattr(spec, key)
        if key == "type":
            name = spec.form or ("" if spec.type is DataType.UNKNOWN else spec.type.name.lower())
            cells[key] = f"{name}[{spec.count}]" if name and spec.count else name
        elif value == getattr(plain, key):
            continue
        elif key == "poll" and value == NEVER:
            cells[key] = "never"
        elif key == "poll":
            cells[key] = f"{value * 1000:.3f}".rstrip("0").rstrip(".") + "ms"
        elif key == "invalid":
            cells[key] = f"[{value}]"
        elif isinstance(value, str):
            cells[key] = _guarded(value)
        else:
            cells[key] = str(value).lower().removesuffix(".0")
    return cells
