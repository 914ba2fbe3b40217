"""Text to a flat list of steps, so that a long sum needs no recursion to evaluate.

Registers hold the operands, then the constants, then the result of each step. The last register is the result. Steps
hold no name and no constant, so like expressions have equal steps. An operand is a name, or a call of a function with
memory, whose argument has registers of its own.
"""

import math
import re
from functools import lru_cache, reduce
from typing import NamedTuple

from pipeline.expressions.operations import LARGEST, OPERATIONS, STATEFUL, Plain

MAX_LENGTH = 20_000
MAX_NESTING = 100
MAX_CALL_NESTING = 10  # of functions with memory

_PART = r"\w*(?:\[\d+(?:,\d+)*\])*"
_TEXT = r""""[^"]*"|'[^']*'"""
_TOKEN = re.compile(
    rf"""\s*(?:
      (?P<number>(?:0[xX][0-9a-fA-F]+|0[bB][01]+|(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)(?![\w.]))
    | (?P<duration>(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?i:ms|s|min|m|h|d)(?![\w.]))
    | tag\(\s*(?P<quoted>{_TEXT})\s*\)
    | (?P<name>[^\W\d]{_PART}(?:[.:]\w{_PART})*)
    | (?P<text>{_TEXT})
    | (?P<symbol>\*\*|//|<<|>>|<=|>=|==|!=|<>|&&|\|\||\w+|\S)
    )""",
    re.VERBOSE,
)
_WORDS = {"and", "or", "not", "if", "else"}
_TRUTHS = {"true": True, "false": False}
_LEVELS = ("if", "or", "and", "not", "< <= > >= == !=", "|", "^", "&", "<< >>", "+ -", "* / // %", "~", "**")
_POWER = {symbol: level for level, symbols in enumerate(_LEVELS, 1) for symbol in symbols.split()}
_COMPARISON = _POWER["<"]
_HINTS = {
    "=": "compare with ==",
    "<>": "write !=",
    "&&": "write and",
    "||": "write or",
    "!": "write not",
    "?": "write A if CONDITION else B",
    "[": "an index is a plain number, as in row[2]",
    '"': "the quote is not closed",
    "'": "the quote is not closed",
}
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_FOLDED = {"min": "min", "max": "max", "sum": "+", "avg": "+"}  # these take any number of arguments

Step = tuple[str, tuple[int, ...]]  # an operation, and the registers of its operands
_Register = tuple[int, int]  # which list (operands, constants, steps), and where in it


class Call(NamedTuple):
    """Of a function with memory."""

    function: str
    argument: "Parts | None"
    parameter: float


class Parts(NamedTuple):
    operands: tuple[str | Call, ...]  # each once
    constants: tuple[Plain, ...]
    steps: tuple[Step, ...]


class ExpressionError(ValueError):
    def __init__(self, cause: str, position: int | None = None) -> None:
        super().__init__(cause if position is None else f"{cause} (at character {position + 1})")


class _Token(NamedTuple):
    kind: str
    text: str
    position: int


def _tokens(text: str) -> list[_Token]:
    tokens = []
    for match in _TOKEN.finditer(text.rstrip()):
        kind = match.lastgroup or ""
        word, position = match[kind], match.start(kind)
        if kind == "name" and word.lower() in _WORDS:
            kind, word = "symbol", word.lower()
        tokens.append(_Token(kind, word, position))
    tokens.append(_Token("end", "", len(text)))
    return tokens


def read(text: str) -> tuple[tuple[str, ...], Parts]:
    """With all names, also those inside calls."""
    if len(text) > MAX_LENGTH:
        raise ExpressionError(f"an expression may have at most {MAX_LENGTH} characters", MAX_LENGTH)
    parser = _Parser(text)
    parser.expression(0)
    parser.expect("")
    return tuple(parser.names), parser.parts()


class _Parser:
    def __init__(self, text: str) -> None:
        self._ahead = _tokens(text)[::-1]
        self._depth = self._call_depth = 0
        self.names: dict[str, None] = {}
        self.operands: dict[str | Call, int] = {}
        self.constants: list[Plain] = []
        self.steps: list[tuple[str, tuple[_Register, ...]]] = []

    def parts(self) -> Parts:
        starts = (0, len(self.operands), len(self.operands) + len(self.constants))
        return Parts(tuple(self.operands), tuple(self.constants), _numbered(tuple(self.steps), starts))

    def expression(self, floor: int) -> _Register:
        """Read operators that bind tighter than `floor`."""
        self._depth += 1
        if self._depth > MAX_NESTING:
            raise ExpressionError(f"nested more than {MAX_NESTING} deep", self._ahead[-1].position)
        left = self._operand()
        compared = None  # the b of a < b, in case < c follows
        while (symbol := self._ahead[-1].text) not in ("not", "~") and (power := _POWER.get(symbol, 0)) > floor:
            self._ahead.pop()
            if symbol == "if":
                condition = self.expression(power)
                self.expect("else")
                left = self._step("if", condition, left, self.expression(0))
                continue
            right = self.expression(power - 1 if symbol == "**" else power)
            if power == _COMPARISON and compared:
                left = self._step("and", left, self._step(symbol, compared, right))
            else:
                left = self._step(symbol, left, right)
            compared = right if power == _COMPARISON else None
        self._depth -= 1
        return left

    def expect(self, text: str) -> None:
        if not self._take(text):
            raise _unexpected(self._ahead[-1], repr(text) if text else "an operator")

    def _take(self, text: str) -> bool:
        found = self._ahead[-1].text == text
        if found:
            self._ahead.pop()
        return found

    def _operand(self) -> _Register:
        token = self._ahead.pop()
        kind, text, _ = token
        if kind == "number":
            return self._constant(_number(token))
        if kind == "duration":
            return self._constant(_duration(token))
        if kind == "text":
            return self._constant(text[1:-1])
        if kind == "quoted":
            return self._name(text[1:-1])
        if kind == "name":
            if self._take("("):
                return self._call(token)
            return self._constant(_TRUTHS[text.lower()]) if text.lower() in _TRUTHS else self._name(text)
        if text == "(":
            inner = self.expression(0)
            self.expect(")")
            return inner
        if text == "not":
            return self._step("not", self.expression(_POWER["not"]))
        if text in ("-", "+", "~"):
            return self._step(text, self.expression(_POWER["~"]))
        raise _unexpected(token, "a value")

    def _call(self, token: _Token) -> _Register:
        name = token.text.lower()
        if name in STATEFUL:
            return self._stateful_call(name, token.position)
        functions = sorted({*_FOLDED, *STATEFUL, "clamp", *(key for key in OPERATIONS if key not in _POWER)})
        if name not in functions:
            cure = 'write tag("NAME")' if name == "tag" else f"the functions are {', '.join(functions)}"
            raise ExpressionError(f"cannot call {token.text!r}: {cure}", token.position)
        arguments = [self.expression(0)]
        while self._take(","):
            arguments.append(self.expression(0))
        self.expect(")")
        if name in _FOLDED:
            folded = reduce(lambda left, right: self._step(_FOLDED[name], left, right), arguments)
            return self._step("/", folded, self._constant(len(arguments))) if name == "avg" else folded
        counts = [3] if name == "clamp" else sorted({len(form.takes) for form in OPERATIONS[name]})
        if len(arguments) not in counts:
            wanted = " or ".join(map(str, counts))
            raise ExpressionError(f"{name} takes {wanted} argument(s), not {len(arguments)}", token.position)
        if name == "clamp":
            return self._step("min", self._step("max", *arguments[:2]), arguments[2])
        return self._step(name, *arguments)

    def _stateful_call(self, name: str, position: int) -> _Register:
        takes, _, parameter, example = STATEFUL[name]
        misuse = ExpressionError(f"write {name} as in {example}", position)
        if takes and self._ahead[-1].text == ")":
            raise misuse
        argument = self._argument(position) if takes else None
        if "," in example and self._take(","):
            token = self._ahead.pop()
            if token.kind not in ("number", "duration"):
                raise misuse
            parameter = _duration(token) if token.kind == "duration" else float(_number(token))
            if not parameter:
                raise ExpressionError(f"the second argument of {name} must be above 0", token.position)
        if self._ahead[-1].kind == "end":
            raise ExpressionError(f"{name}( is not closed. Inside {{ }}, quote an expression with a comma", position)
        if parameter is None or self._ahead[-1].text == "," or (not takes and self._ahead[-1].text != ")"):
            raise misuse
        self.expect(")")
        return 0, self.operands.setdefault(Call(name, argument, parameter), len(self.operands))

    def _argument(self, position: int) -> Parts:
        self._call_depth += 1
        if self._call_depth > MAX_CALL_NESTING:
            raise ExpressionError(f"functions with memory are nested more than {MAX_CALL_NESTING} deep", position)
        outer = self.operands, self.constants, self.steps
        self.operands, self.constants, self.steps = {}, [], []
        self.expression(0)
        argument = self.parts()
        self.operands, self.constants, self.steps = outer
        self._call_depth -= 1
        return argument

    def _name(self, name: str) -> _Register:
        self.names[name] = None
        return 0, self.operands.setdefault(name, len(self.operands))

    def _constant(self, value: Plain) -> _Register:
        self.constants.append(value)
        return 1, len(self.constants) - 1

    def _step(self, name: str, *operands: _Register) -> _Register:
        self.steps.append((name, operands))
        return 2, len(self.steps) - 1


@lru_cache(maxsize=256)  # so like expressions share their steps
def _numbered(steps: tuple[tuple[str, tuple[_Register, ...]], ...], starts: tuple[int, ...]) -> tuple[Step, ...]:
    return tuple((name, tuple(starts[part] + at for part, at in operands)) for name, operands in steps)


def _number(token: _Token) -> int | float:
    text = token.text.lower()
    base = {"0x": 16, "0b": 2}.get(text[:2], 10)
    if base == 10 and not text.isdigit():
        if math.isfinite(float(text)):
            return float(text)
    elif len(text) < 100 and int(text, base) <= LARGEST:
        return int(text, base)
    raise ExpressionError("the number is too large", token.position)


def _duration(token: _Token) -> float:
    number = token.text.lower().rstrip("mindhs")
    if not math.isfinite(seconds := float(number) * _SECONDS[token.text[len(number) :].lower()]):
        raise ExpressionError("the number is too large", token.position)
    return seconds


def _unexpected(token: _Token, wanted: str) -> ExpressionError:
    found = "the end" if token.kind == "end" else repr(token.text[:40])
    hint = _HINTS.get(token.text)
    if token.kind == "symbol" and token.text[0].isdigit():
        hint = 'write a name that starts with a digit as tag("NAME")'
    return ExpressionError(f"expected {wanted} but found {found}" + (f": {hint}" if hint else ""), token.position)
