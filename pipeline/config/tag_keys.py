"""The keys of a tag: what each means, and how its text becomes a TagSpec."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, cast, get_args

from pipeline.config.hints import key_hint, type_hint
from pipeline.config.report import shown
from pipeline.model.amendments import NOT_NUMBERS, NUMBER_KEYS
from pipeline.model.invalid import misfits
from pipeline.model.settings import parse_duration, parse_encoding
from pipeline.model.tag import NEVER, ByteOrder, TagSpec
from pipeline.model.types import DataType

MAX_COUNT = 65_536  # elements of an array, and bytes of a string
MAX_NAME = 512
MAX_INVALID = 32

TYPES = {kind.name.lower(): kind for kind in DataType if kind is not DataType.UNKNOWN}
# A spreadsheet writes TRUE and FALSE in its own language.
_TRUE = {"true", "yes", "y", "on", "1", "x", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar"}
_FALSE = {"false", "no", "n", "off", "0", "falsch", "faux", "falso", "onwaar"}
_USUAL_NAMES = {
    "float": "float32",
    "real": "float32",
    "double": "float64",
    "lreal": "float64",
    "boolean": "bool",
    "bit": "bool",
    "byte": "uint8",
    "short": "int16",
    "word": "uint16",
    "dint": "int32",
    "dword": "uint32",
}
_TYPE = re.compile(r"(.*?)\s*(?:\[\s*(\d{1,9})\s*\])?", re.DOTALL)
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(\{other}\d+)?") for mark, other in (",.", ".,")}
_BAD_NAME = {
    mark: re.compile(rf"[\x00-\x1f\x7f-\x9f\u2028\u2029]|^[{mark}\s]|[{mark}\s]$|[{mark}]\s*[{mark}]") for mark in "./"
}


def parse_number(text: str, decimal_mark: str = ".") -> float:
    """Takes either decimal mark. `decimal_mark` is the file's usual one, and the other may also group thousands."""
    plain = text.replace("\N{MINUS SIGN}", "-")
    for mark, pattern in _GROUPED.items():
        if mark in plain and (grouped := pattern.fullmatch(plain)):
            if grouped[2] or plain.count(mark) > 1:
                plain = plain.replace(mark, "")
            elif mark != decimal_mark:
                readings = f"{plain.replace(mark, '')} or {plain.replace(mark, decimal_mark)}"
                raise ValueError(f"{shown(text)} is ambiguous; write {readings}")
            break
    try:
        number = float(plain.replace(",", "."))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{shown(text)} is not a finite number; write one such as 0.1")
    return number


def parse_flag(text: str) -> bool:
    if text.lower() not in _TRUE and text.lower() not in _FALSE:
        raise ValueError(f"{shown(text)} is neither true nor false")
    return text.lower() in _TRUE


def _length(text: str) -> int:
    whole = re.fullmatch(r"(\d{1,9})(?:[.,]0{1,2})?", text)
    if not whole or not 1 <= int(whole[1]) <= MAX_COUNT:
        raise ValueError(f"needs a whole number from 1 to {MAX_COUNT}, not {shown(text)}")
    return int(whole[1])


def _invalid(text: str, decimal_mark: str) -> str:
    """Within brackets every comma parts two values. Outside them, one between digits may be a decimal mark."""
    word_form = r"[^\s;,\[\]]+" if text.startswith("[") else r"(?:[^\s;,]|,(?=\d))+"
    words = re.findall(word_form, text.lower().replace("\N{MINUS SIGN}", "-"))
    if len(words) > MAX_INVALID:
        raise ValueError(f"lists {len(words)} values: the limit is {MAX_INVALID}")
    may_be_grouped = not text.startswith("[") and re.search(r"(?<![\w.])[1-9]\d{0,2}\s\d{3}(?!\d)", text)  # 65 535
    if may_be_grouped or (decimal_mark != "," and any("," in word for word in words)):
        raise ValueError(f"{shown(text)} is ambiguous; write a list such as [254, 65535], with no thousands marks")
    for at, word in enumerate(words):
        if re.fullmatch(r"[-+]?[0-9]{1,20}", word):
            words[at] = str(int(word))
        elif not re.fullmatch(r"0x[0-9a-f]{1,16}|nan|-?inf", word):
            words[at] = repr(parse_number(word, decimal_mark)).removesuffix(".0")
    return " ".join(words)


def _order(text: str) -> str:
    if text.upper() not in get_args(ByteOrder):
        raise ValueError(f"unknown order {shown(text)}; choose from {', '.join(get_args(ByteOrder))}")
    return text.upper()


def _poll(text: str) -> float:
    if text.lower() == "never":
        return NEVER
    seconds = cast(float, parse_duration(re.sub(r"(?<=\d),(?=\d{1,2}\D)", ".", text)))
    if not 0.001 <= seconds < math.inf:
        raise ValueError("must be at least 1ms")
    return seconds


class TagKey(NamedTuple):
    kind: str  # as JSON Schema names it; a "number" goes through `parse_number`
    description: str
    parse: Callable[[str], object] = str


TAG_KEYS = {
    "address": TagKey(
        "string",
        "Where the value is, in the driver's notation. Without it, the entry amends the tags that its name matches.",
    ),
    "type": TagKey(
        "string",
        f"One of {', '.join(TYPES)}, or a name that the driver adds. An array is written `float32[10]`. "
        "It can be left out where the address or the device tells it.",
    ),
    "length": TagKey("integer", "Bytes of a string.", _length),
    "encoding": TagKey(
        "string", "How a string's bytes become text. On S7 the device sets the default.", parse_encoding
    ),
    "order": TagKey("string", "Byte order: ABCD, CDAB, BADC or DCBA. A string follows only the byte swap.", _order),
    "scale": TagKey("number", "The served value is raw × scale + offset. A scaled tag is served as a float64."),
    "offset": TagKey("number", "Added after `scale`."),
    "invalid": TagKey(
        "string",
        "Raw values that mean no value, and give BadNoData, as in `[-32768, 0x7FFF, nan]`. Hex gives the bits.",
    ),
    "deadband": TagKey("number", "A change smaller than this, in served units, is not reported."),
    "poll": TagKey(
        "string",
        "How often this tag is read, or `never` if it can only be written. Default: the device's `poll`.",
        _poll,
    ),
    "writable": TagKey("boolean", "Whether clients may write it.", parse_flag),
    "min": TagKey("number", "The lowest value that may be written, and the low end of the range that clients see."),
    "max": TagKey("number", "The highest value that may be written, and the high end of that range."),
    "unit": TagKey("string", "The engineering unit, such as °C."),
    "history": TagKey("boolean", "Whether its values are recorded.", parse_flag),
    "description": TagKey("string", "Text that clients see."),
}


class Fault(NamedTuple):
    key: str
    message: str


def parse_spec(
    pairs: Iterable[tuple[str, str]], type_names: Mapping[str, DataType], decimal_mark: str
) -> tuple[TagSpec, list[Fault]]:
    """The spec that the right keys give, and what is wrong with the others."""
    fields, faults = parse_fields(pairs, type_names, decimal_mark)
    return TagSpec(**fields), faults


def parse_fields(
    pairs: Iterable[tuple[str, str]], type_names: Mapping[str, DataType], decimal_mark: str
) -> tuple[dict[str, Any], list[Fault]]:
    fields: dict[str, Any] = {}
    faults = []
    for key, text in pairs:
        if key not in TAG_KEYS:
            hint = "; put text that holds a comma in quotes" if key.isdigit() else key_hint(key, TAG_KEYS)
            faults.append(Fault(key, f"unknown key {shown(key)}{hint}"))
        elif text := text.strip():
            try:
                if key == "type":
                    fields.update(_type_fields(text, type_names))
                elif key == "invalid":
                    fields[key] = _invalid(text, decimal_mark)
                elif TAG_KEYS[key].kind == "number":
                    fields[key] = parse_number(text, decimal_mark)
                else:
                    fields[key] = TAG_KEYS[key].parse(text)
            except ValueError as error:
                faults.append(Fault(key, f"{key}: {error}"))
    return fields, faults


def _type_fields(text: str, type_names: Mapping[str, DataType]) -> dict[str, object]:
    match = _TYPE.fullmatch(text[:100].lower())
    assert match  # the pattern takes anything
    name, count = match[1], int(match[2] or 0)
    if match[2] and not 1 <= count <= MAX_COUNT:
        raise ValueError(f"an array has 1 to {MAX_COUNT} elements, not {count}")
    if name in TYPES:
        return {"type": TYPES[name], "form": "", "count": count}
    if name in type_names:
        return {"type": type_names[name], "form": name, "count": count}
    raise ValueError(f"unknown type {shown(text)}{type_hint(_USUAL_NAMES.get(name, name), [*TYPES, *type_names])}")


def contradictions(spec: TagSpec) -> list[Fault]:
    faults = []
    if spec.scale == 0:
        faults.append(Fault("scale", "a scale of 0 makes every value the same; leave it out for no scaling"))
    if spec.deadband < 0:
        faults.append(Fault("deadband", "deadband cannot be negative"))
    if spec.min is not None and spec.max is not None and spec.min > spec.max:
        faults.append(Fault("min", f"min ({spec.min:g}) is above max ({spec.max:g}); swap them"))
    if spec.poll == NEVER and not spec.writable:
        faults.append(Fault("poll", "a tag that is never read is of use only with `writable: true`"))
    name = spec.type.name.lower()
    if spec.type in NOT_NUMBERS:
        plain = TagSpec()
        keys = [key for key in NUMBER_KEYS if getattr(spec, key) != getattr(plain, key)]
        faults += [Fault(key, f"{key} is for numbers, and this is a {name}; remove it") for key in keys]
    elif unfit := misfits(spec.invalid, spec.type):
        cure = "give the raw value, before `scale`, or its bits in hex, such as 0x8000"
        faults.append(Fault("invalid", f"invalid: a tag of type {name} never reads {unfit[0]}; {cure}"))
    if spec.length and spec.type not in (DataType.STRING, DataType.UNKNOWN):
        faults.append(Fault("length", f"length is for strings; for an array write `type: {name}[{spec.length}]`"))
    return faults


def name_fault(name: str, separator: str = ".") -> str:
    """Why this cannot name a device, tag or alias; empty if it can."""
    if not name:
        return "the name is empty"
    if len(name) > MAX_NAME:
        return f"the name is longer than {MAX_NAME} characters"
    if name.isprintable() and " " not in name and separator * 2 not in f"{separator}{name}{separator}":
        return ""  # nearly every name, and the search is slow
    if found := _BAD_NAME[separator].search(name):
        if separator in found[0]:
            return f"the name has an empty part; remove the extra {separator!r}"
        return "the name holds a control character, or starts or ends with a space; remove it"
    return ""
