"""What each operator and function takes and gives, for one value and for a column of them.

Integers are exact from -2**63 to 2**64 - 1. Columns hold them as int64, and flag the rows that may not fit as UNSURE,
to be worked out again one by one.
"""

import math
import operator
from collections.abc import Callable
from enum import Enum
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pipeline.model.types import ARRAY, DataType

SMALLEST, LARGEST = -(2**63), 2**64 - 1
MAX_TEXT = 65_536  # characters; tags that join each other could otherwise double at every step
FAULT, UNSURE = np.uint8(1), np.uint8(2)

Plain: TypeAlias = bool | int | float | str
Column: TypeAlias = NDArray[Any]


class Kind(Enum):
    BOOL = "true or false"
    INT = "an integer"
    FLOAT = "a float"
    TEXT = "text"
    ARRAY = "an array"  # nothing takes one
    ANY = "a value"  # not known until a device tells

    __hash__ = object.__hash__  # Enum's own is slow

    def fits(self, wanted: "Kind") -> bool:
        return self in (wanted, Kind.ANY) or (self, wanted) in _WIDENINGS

    def can_be_stored_as(self, data_type: DataType) -> bool:
        """An integer tag takes a float, rounded."""
        return self.fits(Kind.FLOAT if data_type.is_whole else kind_of_code(data_type))


B, N, F, T = Kind.BOOL, Kind.INT, Kind.FLOAT, Kind.TEXT
_WIDENINGS = {(B, N), (B, F), (N, F), (N, B)}
PLAIN_TYPES: dict[Kind, type] = {B: bool, N: int, F: float, T: str}


@cache
def kind_of_code(code: int) -> Kind:
    if code & ARRAY:
        return Kind.ARRAY
    special = {DataType.UNKNOWN: Kind.ANY, DataType.BOOL: B, DataType.STRING: T}
    return special.get(DataType(code), F if DataType(code).is_float else N)


def kind_of_value(value: object) -> Kind:
    for kind, plain in PLAIN_TYPES.items():
        if isinstance(value, plain):
            return kind
    return Kind.ARRAY


def in_range(value: Plain) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return len(value) <= MAX_TEXT if isinstance(value, str) else SMALLEST <= value <= LARGEST


class Form(NamedTuple):
    takes: tuple[Kind, ...]
    gives: Kind
    plain: Callable[..., Any]  # raises ArithmeticError or ValueError for a fault
    column: Callable[..., Column] | None = None
    trouble: Callable[..., Column] | None = None  # flags for each row, from the result and the operands
    exact: bool = False  # chosen only if no integer would become a bool


def _place(count: int) -> int:
    if not 0 <= count < 64:
        raise ValueError(count)
    return count


def _bad_place(result: Column, value: Column, count: Column) -> Column:
    return (count.view(np.uint64) > 63) * FAULT


def _bad_divisor(result: Column, left: Column, right: Column) -> Column:
    flags: Column = (right == 0) * FAULT | (left == SMALLEST) * UNSURE
    return flags


def _was_smallest(result: Column, value: Column) -> Column:
    flags: Column = (value == SMALLEST) * UNSURE
    return flags


def _comparison(compare: Callable[[Any, Any], Any]) -> list[Form]:
    return [Form((kind, kind), B, compare, compare) for kind in (N, F, T)]


def _numeric(
    plain: Callable[..., Any], column: Callable[..., Column], trouble: Callable[..., Column] | None = None, of: int = 2
) -> list[Form]:
    return [Form((N,) * of, N, plain, column, trouble), Form((F,) * of, F, plain, column)]


def _bitwise(combine: Callable[[Any, Any], Any]) -> list[Form]:
    return [Form((B, B), B, combine, combine, exact=True), Form((N, N), N, combine, combine)]


def _to_integer(plain: Callable[[float], int], column: Callable[[Column], Column]) -> list[Form]:
    return [
        Form((N,), N, operator.pos, operator.pos),
        Form((F,), N, plain, lambda a: column(a).astype(np.int64), lambda r, a: (abs(a) >= 2.0**63) * UNSURE),
    ]


def _real(plain: Callable[..., float], column: Callable[..., Column], of: int = 1) -> list[Form]:
    return [Form((F,) * of, F, plain, column)]


def _round_to(value: Any, digits: Any) -> Any:
    with np.errstate(all="ignore"):
        scale = np.power(10.0, digits)
        return np.rint(value * scale) / scale


def show(value: Plain) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.7g}" if isinstance(value, float) else str(value)


# The first form that fits is taken.
OPERATIONS: dict[str, list[Form]] = {
    "+": [
        *_numeric(operator.add, np.add, lambda r, a, b: ((a ^ r) & (b ^ r) < 0) * UNSURE),
        *_numeric(operator.pos, np.positive, of=1),
        Form((T, T), T, operator.add),
    ],
    "-": [
        *_numeric(operator.sub, np.subtract, lambda r, a, b: ((a ^ b) & (a ^ r) < 0) * UNSURE),
        *_numeric(operator.neg, np.negative, _was_smallest, of=1),
    ],
    "*": _numeric(operator.mul, np.multiply, lambda r, a, b: (abs(a.astype(np.float64) * b) >= 2.0**62) * UNSURE),
    "/": _real(operator.truediv, np.divide, of=2),
    "//": _numeric(operator.floordiv, np.floor_divide, _bad_divisor),
    "%": _numeric(operator.mod, np.remainder, _bad_divisor),
    "**": _real(math.pow, np.power, of=2),
    "<": _comparison(operator.lt),
    "<=": _comparison(operator.le),
    ">": _comparison(operator.gt),
    ">=": _comparison(operator.ge),
    "==": _comparison(operator.eq),
    "!=": _comparison(operator.ne),
    "&": _bitwise(operator.and_),
    "|": _bitwise(operator.or_),
    "^": _bitwise(operator.xor),
    "~": [Form((B,), B, operator.not_, np.logical_not, exact=True), Form((N,), N, operator.invert, np.invert)],
    "<<": [
        Form(
            (N, N),
            N,
            lambda a, b: a << _place(b),
            np.left_shift,
            lambda r, a, b: _bad_place(r, a, b) | (r >> b != a) * UNSURE,
        )
    ],
    ">>": [Form((N, N), N, lambda a, b: a >> _place(b), np.right_shift, _bad_place)],
    "bit": [Form((N, N), B, lambda a, b: a >> _place(b) & 1, lambda a, b: a >> b & 1 != 0, _bad_place)],
    "not": [Form((B,), B, operator.not_, np.logical_not)],
    "and": [Form((B, B), B, operator.and_, np.logical_and)],
    "or": [Form((B, B), B, operator.or_, np.logical_or)],
    "if": [Form((B, kind, kind), kind, lambda c, a, b: a if c else b, np.where, exact=True) for kind in (B, N, F, T)],
    "abs": _numeric(abs, np.abs, _was_smallest, of=1),
    "min": _numeric(min, np.minimum),
    "max": _numeric(max, np.maximum),
    "round": [*_to_integer(round, np.rint), *_real(_round_to, _round_to, of=2)],
    "floor": _to_integer(math.floor, np.floor),
    "ceil": _to_integer(math.ceil, np.ceil),
    "int": _to_integer(math.trunc, np.trunc),
    "float": _real(operator.pos, np.positive),
    "sqrt": _real(math.sqrt, np.sqrt),
    "exp": _real(math.exp, np.exp),
    "ln": _real(math.log, np.log),
    "log10": _real(math.log10, np.log10),
    "sin": _real(math.sin, np.sin),
    "cos": _real(math.cos, np.cos),
    "tan": _real(math.tan, np.tan),
    "asin": _real(math.asin, np.arcsin),
    "acos": _real(math.acos, np.arccos),
    "atan": _real(math.atan, np.arctan),
    "atan2": _real(math.atan2, np.arctan2, of=2),
    "len": [Form((T,), N, len)],
    "contains": [Form((T, T), B, operator.contains)],
    "startswith": [Form((T, T), B, str.startswith)],
    "endswith": [Form((T, T), B, str.endswith)],
    "text": [Form((kind,), T, show, exact=True) for kind in (B, N, F, T)],
}


class Signature(NamedTuple):
    takes: Kind | None  # None if it has no argument
    gives: Kind | None  # None for the kind of its argument
    default: float | None  # of the constant that may follow the argument; None if it must be given
    example: str


# The functions with memory. `pipeline.logic.stateful` works them out.
STATEFUL = {
    "count": Signature(B, N, 0.0, "count(press.done)"),
    "runtime": Signature(B, F, 1.0, "runtime(press.running)"),
    "elapsed": Signature(None, F, 0.0, "elapsed()"),
    "total": Signature(F, F, 1.0, "total(pump.flow, 1min)"),
    "increase": Signature(F, F, 0.0, "increase(press.strokes) or increase(press.strokes, 10000)"),
    "rate": Signature(F, F, 10.0, "rate(tank.level, 10s)"),
    "previous": Signature(F, None, 0.0, "previous(press.step)"),
    "on_delay": Signature(B, B, None, "on_delay(press.jam, 5s)"),
    "off_delay": Signature(B, B, None, "off_delay(press.running, 5s)"),
}
