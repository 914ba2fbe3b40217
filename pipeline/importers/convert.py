"""Tells what kind of export each file is, by its content, and reads it."""

import codecs
import io
import re
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path

from pipeline.config.files import decode, read_bytes
from pipeline.config.report import Report
from pipeline.config.table import Table, find_table
from pipeline.importers import kepware, l5x, logix, register_map, s7_source, tia_tags
from pipeline.importers.bare_quotes import mended
from pipeline.importers.collector import Collector, Options
from pipeline.importers.columns import find_columns
from pipeline.importers.kepware_project import read_project
from pipeline.importers.s7_blocks import read_blocks
from pipeline.importers.workbook import find_tables
from pipeline.importers.xml_tree import parse_xml
from pipeline.model.errors import UserError

Reader = Callable[[Table, Collector], None]

# Each with its columns, and those that it must have. The first that fits is taken.
_TABLES: list[tuple[Reader, dict[str, str], set[str]]] = [
    (logix.read_csv, logix.COLUMNS, {"kind", "scope", "name", "datatype"}),
    (tia_tags.read_table, tia_tags.COLUMNS, {"name", "address", "type"}),
    (kepware.read_table, kepware.COLUMNS, {"name", "address", "type", "access"}),
    (kepware.read_table, kepware.COLUMNS, {"address", "respectdatatype"}),  # as a register map, it would be misread
    (register_map.read_table, register_map.COLUMNS, {"name", "address"}),
]
_UNKNOWN = (
    "not an export that can be imported: a Studio 5000 L5X or tag CSV, a TIA Portal DB source or tag table, a "
    "KEPServerEX tag CSV or JSON project, or a Modbus register map with the columns name, address and type"
)
_ENCODING = "save it as UTF-8, or name its encoding, as in --encoding cp1252 or --encoding utf-16"
_AS_JSON = "in KEPServerEX, use File > Save As, and choose JSON"
_OWN_FORMATS = {  # by the ending of the file's name
    r"\.s?opf": _AS_JSON,
    r"\.(acd|l5k)": "in Studio 5000, use File > Save As, and choose L5X",
    r"\.z?ap\d+(_\d)?": "in TIA Portal, generate the source of a data block, or export a tag table",
}


def convert(paths: Sequence[Path], options: Options) -> Collector:
    report = Report()
    out = Collector(options, report)
    blocks: list[s7_source.Block] = []
    for path in paths:
        out.report = report.about(path)
        try:
            data = read_bytes(path)
        except ValueError as error:
            raise UserError(str(error)) from None
        for ending, cure in _OWN_FORMATS.items():
            if re.fullmatch(ending, path.suffix.lower()):
                out.report.stop(0, f"a {path.suffix} file cannot be imported; {cure}")
        if data.startswith(b"PK\x03\x04"):
            _read_workbook(data, out)
        elif data.startswith(b"\xd0\xcf\x11\xe0"):
            out.report.stop(0, "this is an old or protected Excel workbook; save it as .xlsx or as CSV")
        elif data[:1000].removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"<"):
            _read_xml(data.lstrip(), out)
        elif (text := decode(data, out.report, options.encoding, _ENCODING)) is not None:
            blocks += _read_text(text.removeprefix("\ufeff"), out)
        if out.plant and len(paths) > 1:
            out.report.stop(0, "a project makes a whole config; import it alone")
    report.finish()
    if blocks:
        read_blocks(blocks, out)
    return out


def _reader_for(header: list[str]) -> Reader | None:
    return next((read for read, columns, needed in _TABLES if needed <= find_columns(header, columns).keys()), None)


def _is_header(cells: list[str]) -> bool:
    return _reader_for(cells) is not None


def _read_table(table: Table, out: Collector) -> None:
    read = _reader_for(table.header)
    assert read
    read(table, out)


def _read_text(text: str, out: Collector) -> list[s7_source.Block]:
    if re.match(r'\s*\{\s*"', text):
        read_project(text, out)
    elif s7_source.is_source(text):
        return list(s7_source.Parser(text, out.report).blocks())
    elif table := find_table(text, _is_header, out.report):
        is_kepware = _reader_for(table.header) is kepware.read_table
        _read_table(_with_mended_quotes(text, table, _is_header, out) if is_kepware else table, out)
    elif table := find_table(text, tia_tags.is_sdf_row, out.report):
        tia_tags.read_sdf(_with_mended_quotes(text, table, tia_tags.is_sdf_row, out), out)
    else:
        out.report.stop(0, _UNKNOWN)
    return []


def _with_mended_quotes(text: str, table: Table, is_first: Callable[[list[str]], bool], out: Collector) -> Table:
    first = next(islice(io.StringIO(text, newline=None), table.line - 1, None))
    return find_table(mended(text, max(",;\t", key=first.count)), is_first, out.report) or table


def _read_xml(data: bytes, out: Collector) -> None:
    sieve = l5x.Sieve(also=("Tag", "Constant"))  # those of a tag table
    root = parse_xml(data, sieve.is_wanted, out.report)
    if root.tag == "Project" and "kepware" in str(root.attributes).lower():
        out.report.stop(root.line, f"a project in XML cannot be imported; {_AS_JSON}")
    read = {"RSLogix5000Content": l5x.read_l5x, "Tagtable": tia_tags.read_xml}.get(root.tag)
    if read is None:
        out.report.stop(root.line, _UNKNOWN)
    read(root, out)


def _read_workbook(data: bytes, out: Collector) -> None:
    report = out.report
    tables = find_tables(data, _is_header, report)
    if not any(tables.values()):
        report.stop(0, _UNKNOWN)
    for sheet, table in tables.items():
        if table:
            out.report = report.about(Path(f"{report.file}[{sheet}]"))
            _read_table(table, out)
        else:
            out.note(f"The sheet {sheet!r} was not used: it has no header with a name and an address.")
