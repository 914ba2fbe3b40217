"""A parsed expression: its types, and its value for plain Python values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from typing import NamedTuple

from pipeline.expressions.elements import element_of, element_value
from pipeline.expressions.operations import (
    OPERATIONS,
    PLAIN_TYPES,
    STATEFUL,
    Form,
    Kind,
    Plain,
    in_range,
    kind_of_code,
    kind_of_value,
)
from pipeline.expressions.syntax import Call, ExpressionError, Parts, Step, read
from pipeline.model.tag import Tag
from pipeline.model.types import DataType, element_type

Lookup = Callable[[str], object]

_WHOLE_ARRAY = "an expression cannot use a whole array: name an element, as in row[0]"


class Program(NamedTuple):
    """Steps whose operands' kinds are known."""

    steps: tuple[tuple[str, Form, tuple[int, ...]], ...]
    kinds: tuple[Kind, ...]  # of every register

    def run(self, inputs: Sequence[Plain | None]) -> Plain | None:
        """None stands for a fault. One that cannot change the result of `if`, `and` or `or` does no harm."""
        registers = [value if value is not None and in_range(value) else None for value in inputs]
        for name, form, places in self.steps:
            operands = [registers[place] for place in places]
            first = operands[0]
            if first is not None and name == "if":
                operands[1:] = [operands[1 if first else 2]] * 2
            elif name in ("and", "or"):
                deciding = [one for one in operands if one is not None and bool(one) == (name == "or")]
                operands = [deciding[0]] * 2 if deciding else operands
            registers.append(None if None in operands else _apply(form, operands))
        return registers[-1]


def _apply(form: Form, operands: Sequence[object]) -> Plain | None:
    try:
        converted = [PLAIN_TYPES[kind](operand) for kind, operand in zip(form.takes, operands, strict=True)]
        result: Plain = PLAIN_TYPES[form.gives](form.plain(*converted))
    except (ArithmeticError, ValueError):
        return None
    return result if in_range(result) else None


@lru_cache(maxsize=4096)
def resolve(steps: tuple[Step, ...], inputs: tuple[Kind, ...]) -> Program:
    """Choose the form of each step. Raises ExpressionError."""
    if Kind.ARRAY in inputs:
        raise ExpressionError(_WHOLE_ARRAY)
    kinds, chosen = list(inputs), []
    for name, places in steps:
        given = [kinds[place] for place in places]
        forms = [form for form in OPERATIONS[name] if _accepts(name, form, given)]
        if not forms:
            raise ExpressionError(f"'{name}' cannot take {' and '.join(kind.value for kind in given)}")
        chosen.append((name, forms[0], places))
        undecided = Kind.ANY in given and any(form.gives is not forms[0].gives for form in forms)
        kinds.append(Kind.ANY if undecided else forms[0].gives)
    return Program(tuple(chosen), tuple(kinds))


def _accepts(name: str, form: Form, given: Sequence[Kind]) -> bool:
    if len(form.takes) != len(given):
        return False
    pairs = list(zip(given, form.takes, strict=True))
    values = pairs[1:] if name == "if" else pairs
    return all(kind.fits(wanted) for kind, wanted in pairs) and not (form.exact and (Kind.INT, Kind.BOOL) in values)


class Expression(NamedTuple):
    text: str
    names: tuple[str, ...]  # each once, in the order in which they first appear
    operands: tuple[str | Call, ...]  # the names, unless it has memory
    constants: tuple[Plain, ...]
    steps: tuple[Step, ...]

    @property
    def parts(self) -> Parts:
        return Parts(self.operands, self.constants, self.steps)

    @property
    def has_memory(self) -> bool:
        return self.operands != self.names

    def evaluate(self, lookup: Lookup) -> Plain | None:
        """The value, or None if any name is None, the types do not fit, or the arithmetic fails."""
        if self.has_memory:
            return None
        values = [element_value(name, lookup) if (value := lookup(name)) is None else value for name in self.names]
        inputs = [value for value in values if isinstance(value, Plain)]
        if len(inputs) < len(values):
            return None
        if inputs and not self.steps:  # a bare name, as most fields of a message are
            return inputs[0] if in_range(inputs[0]) else None
        try:
            program = program_of(self.parts, [kind_of_value(value) for value in inputs])
        except ExpressionError:
            return None
        return program.run([*inputs, *self.constants])

    def margin(self) -> tuple["Expression", str] | None:
        """For `a > b` and its like: `a - b`, and the operator."""
        if not self.steps or self.steps[-1][0] not in ("<", "<=", ">", ">="):
            return None
        name, places = self.steps[-1]
        return self._replace(steps=(*self.steps[:-1], ("-", places))), name

    def program(self, kinds: Sequence[Kind]) -> Program:
        return program_of(self.parts, kinds)

    def kind(self, of_name: Callable[[str], Kind]) -> Kind:
        """Of the result. Raises ExpressionError."""
        return _kind(self.parts, of_name)

    def check(self, tags: Mapping[str, Tag], wanted: Kind | None = None, may_remember: bool = False) -> Kind:
        """The kind of the result. Raises ExpressionError for an unknown name, or for types that do not fit."""
        if self.has_memory and not may_remember:
            function = next(one.function for one in self.operands if isinstance(one, Call))
            raise ExpressionError(
                f"{function}() has memory, which only the `expression` of a calculated tag can have: "
                "make such a tag, and use its name here"
            )
        if unknown := [name for name in self.names if name not in tags and not element_of(name, tags)]:
            odd = any(mark in self.text for mark in "/-") and any("." not in name for name in unknown)
            hint = '. Write a path, or a name with a dash, as tag("NAME")' if odd else ""
            raise ExpressionError(f"there is no tag {', '.join(map(repr, unknown[:5]))}{hint}")
        kind = self.kind(lambda name: _kind_of_name(name, tags))
        if wanted and not kind.fits(wanted):
            raise ExpressionError(f"this gives {kind.value}, where {wanted.value} is needed")
        return kind


def program_of(parts: Parts, kinds: Sequence[Kind]) -> Program:
    """For operands of these kinds."""
    return resolve(parts.steps, (*kinds, *map(kind_of_value, parts.constants)))


def _kind(parts: Parts, of_name: Callable[[str], Kind]) -> Kind:
    kinds = [of_name(one) if isinstance(one, str) else _kind_of_call(one, of_name) for one in parts.operands]
    return program_of(parts, kinds).kinds[-1]


def _kind_of_call(call: Call, of_name: Callable[[str], Kind]) -> Kind:
    takes, gives, _, _ = STATEFUL[call.function]
    given = _kind(call.argument, of_name) if call.argument else Kind.ANY
    if takes and not given.fits(takes):
        wanted = "a condition, such as x > 0" if takes is Kind.BOOL else "a number"
        raise ExpressionError(f"{call.function} cannot take {given.value}: it needs {wanted}")
    return gives or given


def _kind_of_name(name: str, tags: Mapping[str, Tag]) -> Kind:
    if not (element := element_of(name, tags)):
        return kind_of_code(tags[name].spec.served_code)
    spec = tags[element.tag].spec
    if spec.count and element.place >= spec.count:
        raise ExpressionError(f"there is no {name}: {element.tag} has the elements 0 to {spec.count - 1}")
    if not spec.count and spec.type is not DataType.UNKNOWN:
        raise ExpressionError(f"there is no {name}: {element.tag} is not an array. For a bit, write bit(x, n)")
    return kind_of_code(element_type(spec.served_code))


class Outline(NamedTuple):
    """What an expression's text alone tells, in far less memory than the expression."""

    names: tuple[str, ...]
    kind: Kind


class _Known(NamedTuple):
    parsed: dict[str, Expression]
    outlines: dict[str, Outline]
    earlier: Mapping[str, Outline]


_known: ContextVar[_Known | None] = ContextVar("known", default=None)


@contextmanager
def parsing_once(earlier: Mapping[str, Outline]) -> Iterator[dict[str, Outline]]:
    """For checking a config, which looks at each expression several times. Gives the outlines that are asked for."""
    token = _known.set(known := _Known({}, {}, earlier))
    try:
        yield known.outlines
    finally:
        _known.reset(token)


def parse(text: str) -> Expression:
    """Raises ExpressionError, with the cause and the position."""
    parsed = known.parsed if (known := _known.get()) else {}
    if text not in parsed:
        names, parts = read(text)
        parsed[text] = Expression(text, names, *parts)
    return parsed[text]


def outline(text: str) -> Outline:
    """Its kind is ANY if only the tags can tell, or if the types do not fit."""
    _, outlines, earlier = _known.get() or _Known({}, {}, {})
    if not (found := outlines.get(text) or earlier.get(text)):
        expression, kind = parse(text), Kind.ANY
        with suppress(ExpressionError):
            kind = expression.kind(lambda _: Kind.ANY)
        found = Outline(expression.names, kind)
    outlines[text] = found
    return found
