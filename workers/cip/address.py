"""Logix tag names as engineers type them: `Count`, `Grid[2,3]`, `Motor.Speed`, `Program:Fill.Level`, `Flags.5`."""

import re
from typing import NamedTuple

_PROGRAM = re.compile(r"program:\w+\.", re.ASCII | re.IGNORECASE)
_PART = re.compile(r"([a-z_][\w:]*)(?:\[( *\d{1,9} *(?:, *\d{1,9} *){0,2})\])?", re.ASCII | re.IGNORECASE)
_BIT = re.compile(r"\d{1,2}", re.ASCII)
_LONGEST = 250  # its request path then fits the smallest connection


class Part(NamedTuple):
    name: str
    indexes: tuple[int, ...]


class Address(NamedTuple):
    parts: tuple[Part, ...]  # the tag, with its program if it has one, and then members
    bit: int | None


def parse_address(text: str) -> Address:
    text = text.strip()
    if len(text) > _LONGEST:
        raise ValueError(f"a Logix address has at most {_LONGEST} characters")
    if text.isidentifier() and text.isascii():  # as most are
        return Address((Part(text, ()),), None)
    program = scope[0] if (scope := _PROGRAM.match(text)) else ""
    words = text.removeprefix(program).split(".")
    bit = int(words.pop()) if len(words) > 1 and _BIT.fullmatch(words[-1]) else None
    parts: list[Part] = []
    for word in words:
        if not (match := _PART.fullmatch(word)) or word.lower().startswith("program:"):
            raise ValueError(
                f"{text!r} is not a Logix address, such as Count, Row[49], Motor.Speed, Flags.5 or Program:Fill.Level"
            )
        indexes = tuple(map(int, match[2].split(","))) if match[2] else ()
        parts.append(Part(match[1] if parts else program + match[1], indexes))
    if bit is not None and bit > 63:
        raise ValueError(f"{text!r} asks for bit {bit}; the widest integer has bits 0 to 63")
    return Address(tuple(parts), bit)
