"""KEPServerEX's tags, and the CSV that holds those of one device."""

from collections import Counter
from functools import lru_cache

from pipeline.config.report import shown
from pipeline.config.table import Table
from pipeline.config.tag_keys import parse_number
from pipeline.importers import kepware_addresses as addresses
from pipeline.importers.collector import Collector, Source
from pipeline.importers.columns import find_columns, records
from pipeline.importers.kepware_addresses import Converted, ModbusLayout
from pipeline.importers.modbus_types import WIDE_TYPES

COLUMNS = {"name": "tagname", "type": "datatype", "access": "clientaccess", "unit": "engunits", "negate": "negatevalue"}
COLUMNS |= {key: key for key in ("address", "description", "scanrate", "scaling", "respectdatatype", "scaleddatatype")}
_RANGE = ("rawlow", "rawhigh", "scaledlow", "scaledhigh")
COLUMNS |= {key: key for key in (*_RANGE, "clamplow", "clamphigh")}

_TYPES = {"default": "", "": "", "boolean": "bool", "char": "int8", "byte": "uint8", "short": "int16", "word": "uint16"}
_TYPES |= {"long": "int32", "dword": "uint32", "llong": "int64", "qword": "uint64"}
_TYPES |= {"float": "float32", "double": "float64", "string": "string"}
_MODBUS_TYPES = _TYPES | {"bcd": "bcd16", "lbcd": "bcd32"}
_OTHER_TYPES = _TYPES | {"date": "datetime"}
_INPUTS = {"modbus": ("ir", "di"), "s7": ("I",), "cip": (), "opcua": ()}  # by driver, how their addresses start
_YES = {"1", "true", "yes", "wahr", "vrai", "verdadero", "vero"}


def read_table(table: Table, out: Collector) -> None:
    columns = find_columns(table.header, COLUMNS)
    for key, title in (("name", "Tag Name"), ("type", "Data Type")):
        if key not in columns:
            out.report.stop(table.line, f"the column {title!r} is missing; export the tags again")
    rows = [(line, row) for line, row in records(table, COLUMNS, out) if not row["name"].startswith(";")]
    out.use_driver(out.options.driver or _driver_of(rows, out))
    base, order = out.options.base, out.options.order
    layout = ModbusLayout(1 if base is None else base, {2: order, 4: order or "CDAB", 8: order or "CDAB"})
    for line, row in rows:
        add_tag(line, row, layout, out, table.decimal_mark)
    if out.driver == "modbus":
        _note_modbus_defaults(out)


def _driver_of(rows: list[tuple[int, dict[str, str]]], out: Collector) -> str:
    kinds = {line: addresses.kind_of(row["address"]) for line, row in rows[:1000] if row["address"]}
    if not kinds:
        out.report.stop(0, "the export holds no tag with an address")
    kind = Counter(kinds.values()).most_common(1)[0][0]
    if kind not in _INPUTS:
        line, row = next((line, row) for line, row in rows if kinds.get(line) == kind)
        out.report.stop(
            line,
            f"{shown(row['address'])} looks like an address of {kind}, which Ringway has no driver for; "
            "if the export is for another kind of controller, give --driver",
        )
    out.note(f"The addresses look like those of the {kind} driver; --driver says otherwise.")
    return kind


def _note_modbus_defaults(out: Collector) -> None:
    if out.options.base is None:
        out.note(
            "400001 became hr0, as with KEPServerEX's default Zero-Based Addressing; if that was off, use --base 0."
        )
    if any("." in tag.address for tag in out.tags.values()):
        out.note("Bits count from 0, as with KEPServerEX's default Zero-Based Bit Addressing.")
    if not out.options.order and any(
        kind.name.lower() in WIDE_TYPES for kind in {tag.spec.type for tag in out.tags.values()}
    ):
        out.note(
            "32- and 64-bit values have the order CDAB, KEPServerEX's default First Word Low; --order says otherwise."
        )


def add_tag(line: int, row: dict[str, str], layout: ModbusLayout, out: Collector, decimal_mark: str = ".") -> None:
    """`row` has a cell for each of COLUMNS."""
    try:
        address, keys = _converted(row, layout, out)
        keys = {**keys, **_scaling(row, decimal_mark, out), "unit": row["unit"]}
        if row["scanrate"]:
            keys["poll"] = _poll(row["scanrate"], decimal_mark)
    except ValueError as error:
        out.skip(row["name"], line, str(error))
        return
    may_write = "w" in row["access"].lower() and not address.startswith(_INPUTS[out.driver])
    out.add(row["name"], address, keys, Source(line, row["description"], may_write))


@lru_cache(maxsize=256)
def _poll(scan_rate: str, decimal_mark: str) -> str:
    return f"{parse_number(scan_rate, decimal_mark):.0f}ms"


def _converted(row: dict[str, str], layout: ModbusLayout, out: Collector) -> Converted:
    types = _MODBUS_TYPES if out.driver == "modbus" else _OTHER_TYPES
    if (kind := types.get(row["type"].lower().removesuffix("array").strip())) is None:
        raise ValueError(f"the type {row['type']} has no counterpart")
    if out.driver == "modbus":
        return addresses.modbus(row["address"], kind, layout)
    if out.driver == "s7":
        return addresses.siemens(row["address"], kind)
    if out.driver == "opcua":
        return row["address"], {}  # the server tells the type
    if addresses.is_stand_in(kind):
        out.note(
            "Logix values are served with the controller's type, so a Word or DWord may now be negative, "
            "and a Date is a count of microseconds."
        )
    return addresses.logix(row["address"], kind)


def _scaling(row: dict[str, str], decimal_mark: str, out: Collector) -> dict[str, str]:
    kind = row["scaling"].lower()
    if kind in ("", "none"):
        return {}
    if kind != "linear":
        raise ValueError(f"only linear scaling carries over; use a calculated tag for {row['scaling']}")
    raw_low, raw_high, low, high = (parse_number(row[key], decimal_mark) for key in _RANGE)
    if raw_low == raw_high:
        raise ValueError("Raw Low equals Raw High")
    if {row["clamplow"].lower(), row["clamphigh"].lower()} & _YES:
        out.note("Clamping does not carry over: a value outside its range is served as it is.")
    if row["scaleddatatype"].lower() not in ("", "double"):
        out.note("A scaled value is served as a Double, whatever its Scaled Data Type.")
    sign = -1 if row["negate"].lower() in _YES else 1
    scale = (high - low) / (raw_high - raw_low)
    return {"scale": repr(sign * scale), "offset": repr(sign * (low - raw_low * scale))}
