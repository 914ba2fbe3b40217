"""The addresses of KEPServerEX's drivers, as ours take them. Each function raises ValueError with the cause."""

import re
from math import prod
from typing import NamedTuple

from pipeline.config.tag_keys import TYPES
from pipeline.importers.modbus_types import CLASSIC_TABLES, NUMBERS
from pipeline.importers.s7_types import address_of, elementary
from pipeline.importers.structures import Leaf

_S7_KINDS = {"": "bool", "X": "bool", "B": "byte", "C": "sint", "CHAR": "sint", "W": "word", "I": "int", "D": "dword"}
_S7_KINDS |= {"DI": "dint", "T": "time"}

_ARRAY = r"((?: ?\[\d{1,5}\]){0,2})"
_MODBUS = re.compile(rf"([0134])(\d{{1,5}})(?:\.(\d{{1,3}})([HL])?)?{_ARRAY}")
_MODBUS_HEX = re.compile(r"H([0134])([\dA-F]{4,5})(?:\.([\dA-F]))?(?![\w.])")
_SIEMENS = re.compile(
    r"(?:DB(\d{1,5})[.,](?:DB)?|([IEQAMFV]))(X|B|C|W|I|D|DI|T|BYTE|CHAR|WORD|INT|DWORD|DINT|REAL|LREAL|STRING|TIME|TOD|DT|DATE|)"
    rf"(\d{{1,7}})(?:\.(\d{{1,3}}))?{_ARRAY}"
)
_LOGIX = re.compile(r"([A-Z_][\w:.,\[\]]*?)(?:\.DATA/\d+)?((?: ?\{\d{1,5}\}){0,2})", re.IGNORECASE)
_DATA_TABLE = re.compile(r"(?:[A-Z]{1,3}\d{1,3}|[IOS]):\d+(?![\d:])|B\d{1,3}/\d")

# Nearly any word is a Logix name, so the other kinds are told first. Those that are no driver's name have no driver.
_KINDS = {
    "modbus": re.compile(rf"\d|{_MODBUS_HEX.pattern}"),
    "opcua": re.compile(r"(NS=\d+;|NSU=[^;]+;)?[ISGB]="),
    "an Allen-Bradley SLC 500, PLC-5 or MicroLogix": _DATA_TABLE,
    "KEPServerEX's Simulator": re.compile(r"K\d{4}\b|(RAMP|RANDOM|SINE|USER) ?\("),
    "a controller with numbered registers, such as a Mitsubishi, Omron or GE": re.compile(
        r"(D|DM|EM|CIO|W|H|R|ZR|X|Y|B|L|M)\d[\dA-F]{3,}(?![\w.])|(D|DM|EM|CIO|R)\d{4,}\.\d"
    ),
    "a BACnet device": re.compile(r"(ANALOG|BINARY|MULTISTATE)(INPUT|OUTPUT|VALUE)\.\d+\."),
    "s7": re.compile(rf"{_SIEMENS.pattern}$"),
}

Converted = tuple[str, dict[str, str]]  # the address and tag keys


class ModbusLayout(NamedTuple):
    """How a device's settings have KEPServerEX read its registers."""

    base: int  # the number in an address that stands for the first register
    orders: dict[int, str]  # by a value's bytes; a size is missing if no order matches
    first_bit: int = 0
    bits_reversed: bool = False
    bytes_swapped: bool = False
    decimal_longs: bool = False


def kind_of(address: str) -> str:
    """The name of our driver for it, or else the kind of controller."""
    return next((kind for kind, pattern in _KINDS.items() if pattern.match(address.upper())), "cip")


def _typed(kind: str, brackets: str) -> str:
    if not brackets:
        return kind
    count = prod(map(int, re.findall(r"\d+", brackets)))
    return f"{kind}[{count}]"


def _in_decimal(match: re.Match[str]) -> str:
    return f"{match[1]}{int(match[2], 16):05}" + (f".{int(match[3], 16)}" if match[3] else "")


def modbus(text: str, kind: str, layout: ModbusLayout) -> Converted:
    match = _MODBUS.fullmatch(text) or _MODBUS.fullmatch(_MODBUS_HEX.sub(_in_decimal, text.upper()))
    # Four digits or fewer may be a coil whose leading zeros a spreadsheet dropped, or any other table.
    if not match or (len(match[2]) < 4 and match[1] != "0"):
        raise ValueError(
            f"{text!r} is not a five- or six-digit Modbus address; a spreadsheet may have dropped its zeros"
        )
    table, number, detail, half, brackets = CLASSIC_TABLES[match[1]], *match.groups()[1:]
    address = f"{table}{int(number) - layout.base}"
    if half:
        return address, {"type": "string", "length": detail, "order": "ABCD" if half == "H" else "BADC"}
    if detail:
        if layout.bytes_swapped or (layout.bits_reversed and brackets):
            raise ValueError("the device's byte or bit order leaves it unclear which bit this is; add it by hand")
        bit = int(detail) - layout.first_bit
        return f"{address}.{15 - bit if layout.bits_reversed else bit}", {"type": _typed(kind or "bool", brackets)}
    kind = kind or ("bool" if table in ("co", "di") else "uint16")
    if kind not in NUMBERS:
        return address, {"type": _typed(kind, brackets)}
    if layout.decimal_longs and kind in ("int32", "uint32"):
        raise ValueError("Treat Longs as Decimals has no match; read both registers and join them in a calculated tag")
    if (order := layout.orders.get(max(2, NUMBERS[kind].dtype.itemsize))) is None:
        raise ValueError("no order matches a 64-bit value where First Word Low and First DWord Low differ")
    return address, {"type": _typed(kind, brackets), "order": order}


def siemens(text: str, kind: str) -> Converted:
    match = _SIEMENS.fullmatch(text.upper())
    if not match:
        raise ValueError(f"{text!r} is not an S7 address of a data block, an input, an output or a marker")
    block, letter, held, byte, detail, brackets = match.groups()
    area = f"DB{block}.DB" if block else {"E": "I", "A": "Q", "F": "M"}.get(letter, letter)
    if held in ("B", "BYTE") and detail:  # a bit of a byte
        held = "X"
    if held == "X" and brackets and detail is None:  # an array of bits, from the first of its byte
        detail = "0"
    leaf = elementary(_S7_KINDS.get(held, held), int(detail) if detail else None)
    assert leaf
    bit = 0 if leaf.is_text else int(detail or 0)
    if not leaf.is_text and (detail is None) == (leaf.size == 0):
        raise ValueError(f"write a bit as byte.bit, as in DB1.DBX4.1, in place of {text}")
    if bit > 7:
        raise ValueError(f"{text}: the bits of a byte are 0 to 7")
    if kind and not leaf.is_text and leaf.keys["type"] in TYPES:
        if (0 if kind == "bool" else TYPES[kind].dtype.itemsize) != leaf.size or kind in ("string", "datetime"):
            raise ValueError(f"the type {kind} does not fit the address {text}")
        leaf = Leaf({"type": kind}, leaf.size)
    return address_of(area, int(byte) * 8 + bit, leaf), {**leaf.keys, "type": _typed(leaf.keys["type"], brackets)}


def is_stand_in(kind: str) -> bool:
    """KEPServerEX reads a Logix DINT as a DWord, or a LINT as a Double or Date. Our driver holds to the real type."""
    return kind.startswith("uint") or kind in ("float64", "datetime")


def logix(text: str, kind: str) -> Converted:
    if _DATA_TABLE.match(text.upper()):
        raise ValueError(f"{text!r} is an address of an SLC 500, PLC-5 or MicroLogix, which no driver reads")
    match = _LOGIX.fullmatch(text)
    if not match or (match[2] and not kind):
        raise ValueError(f"{text!r} is not a Logix address with a type")
    if is_stand_in(kind):
        kind = kind.removeprefix("u").replace("datetime", "int64") if match[2] else ""
    return match[1], {"type": _typed(kind, match[2])}
