"""Hands a part of the document to its pydantic model, and turns what comes back into mistakes with lines."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from secrets import token_hex
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, SecretStr, ValidationError
from pydantic_core import ErrorDetails

from pipeline.config.document import Map, Seq, locate
from pipeline.config.environment import read_secret
from pipeline.config.hints import key_hint
from pipeline.config.report import Line, Report, shown
from pipeline.config.tag_keys import TAG_KEYS
from pipeline.model.settings import Mistake, Settings
from pipeline.model.tag import Tag

M = TypeVar("M", bound=BaseModel)
Keys = tuple[str | int, ...]

_NEEDS_MAPPING = "needs `key: value` lines below it"
_NEEDS_LIST = "needs a list, as in [a, b]"
_LEAVES = frozenset({NoneType, bool, int, float, str})
_WORDING = {
    "model_type": _NEEDS_MAPPING,
    "dict_type": _NEEDS_MAPPING,
    "list_type": _NEEDS_LIST,
    "tuple_type": _NEEDS_LIST,
    "frozen_set_type": _NEEDS_LIST,
    "string_type": "needs text; put it in quotes if it starts with { or [",
    "int_parsing": "needs a whole number",
    "float_parsing": "needs a number",
    "bool_parsing": "needs true or false",
}


def alternatives(annotation: Any) -> list[Any]:
    """The types that an annotation allows, apart from None."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return alternatives(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return [kind for member in get_args(annotation) for kind in alternatives(member)]
    return [] if annotation is NoneType else [annotation]


@cache
def fields_of(model: type[BaseModel]) -> dict[str, Any]:
    """Annotations, by the key that users write."""
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


@cache
def _keys_of(model: type[BaseModel]) -> list[tuple[str, str]]:
    return list(zip(model.model_fields, fields_of(model), strict=True))


def is_model(kind: Any) -> bool:
    return get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, BaseModel)


def is_mapping(kind: Any) -> bool:
    return get_origin(kind) in (dict, Mapping)


def is_list(kind: Any) -> bool:
    return get_origin(kind) in (list, tuple, set, frozenset, Sequence)


def _below(annotation: Any, key: str | int) -> Any:
    for kind in alternatives(annotation):
        if isinstance(key, int):
            if is_list(kind):
                return get_args(kind)[0]
        elif is_model(kind):
            return fields_of(kind).get(key)
        elif is_mapping(kind):
            return get_args(kind)[1]
    return None


class _Form:
    """What an annotation allows, worked out once, since that is slow."""

    def __init__(self, annotation: Any) -> None:
        self._annotation = annotation
        self._below: dict[str | int, _Form | None] = {}
        kinds = alternatives(annotation)
        self.has_defaults = any(map(is_model, kinds))
        self.is_section = self.has_defaults or any(map(is_mapping, kinds))
        self.is_secret = SecretStr in kinds
        self.is_list = bool(kinds) and all(map(is_list, kinds))
        self.choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]

    def below(self, key: str | int) -> "_Form | None":
        if isinstance(key, str) and not self.has_defaults:
            key = ""  # all entries of a mapping are alike
        if key not in self._below:
            if not (annotation := _below(self._annotation, key)):
                return None
            self._below[key] = _Form(annotation)
        return self._below[key]


_form_of = cache(_Form)


def _dotted(keys: Iterable[str | int]) -> str:
    return ".".join(key if key.isprintable() and len(key) <= 80 else shown(key) for key in map(str, keys))


@dataclass(frozen=True)
class Validator:
    report: Report
    directory: Path  # relative paths start here
    needs_secrets: bool = True
    state_dir: Path | None = None  # for drivers that keep files

    def validate(
        self, model: type[M], node: Map, line: Line, above: Keys = (), other_keys: Iterable[str] = ()
    ) -> M | None:
        """Reports the mistakes. So that later checks can run, it then returns the model of what is right, if any."""
        values = self._prepare(_form_of(model), node, line, above)
        context = {"directory": self.directory, "state_dir": self.state_dir}
        try:
            return model.model_validate(values, context=context)
        except ValidationError as failure:
            errors = failure.errors(include_url=False)
        for error in errors:
            self.report.add(locate(node, error["loc"], line), _explain(error, model, above, other_keys))
        for error in errors:
            match error["loc"]:
                case (str(key), entry, *_) if is_mapping(fields_of(model).get(key)):
                    values.get(key, {}).pop(entry, None)
                case (key, *_):
                    values.pop(key, None)
        try:
            return model.model_validate(values, context=context)
        except ValidationError:
            return None

    def _prepare(self, form: _Form, value: Any, line: Line, keys: Keys) -> Any:
        """Resolves secrets, fills empty sections, and leaves out keys with no value so that they take their default."""
        if value is None:
            return {} if form.is_section else None
        if form.is_secret:
            return SecretStr(self._secret(value, line, keys))
        if isinstance(value, Map):
            prepared = {}
            for key, item in value.items():
                below = form.below(key)
                item = self._prepare(below, item, value.line_of(key), (*keys, key)) if below else item
                if item is not None or not (below and form.has_defaults):
                    prepared[key] = item
            return prepared
        if isinstance(value, Seq):
            below = form.below(0)
            return (
                [self._prepare(below, *item, keys) for item in zip(value, value.lines, strict=True)] if below else value
            )
        if isinstance(line, str) and form.is_list and (below := form.below(0)):  # the environment has only text
            items = filter(None, (item.strip(" \"'") for item in value.strip("[] ").split(",")))
            return [self._prepare(below, item, line, keys) for item in items]
        for choice in form.choices:
            if str(choice).lower() == value.lower():
                return choice
        return value

    def _secret(self, value: object, line: Line, keys: Keys) -> str:
        if isinstance(value, str):
            return value
        try:
            return read_secret(value if isinstance(value, Map) else Map(), self.directory)
        except ValueError as error:
            if self.needs_secrets:
                self.report.add(line, f"{_dotted(keys)}: {error}")
            return token_hex()  # matches nothing

    def cross_check(
        self, settings: Settings, tags: Mapping[str, Tag], node: Map, above: Keys = (), passed: Container[int] = ()
    ) -> None:
        for keys, message in mistakes_below(settings, tags, (), passed):
            self.report.add(locate(node, keys, node.line), f"{_dotted((*above, *keys))}: {message}")


def mistakes_below(
    value: object, tags: Mapping[str, Tag], keys: Keys = (), passed: Container[int] = ()
) -> Iterator[Mistake]:
    """`passed` has the ids of parts that are known to be right."""
    below: Iterable[tuple[Any, object]] = ()
    if isinstance(value, Settings):
        yield from (Mistake((*keys, *found.keys), found.message) for found in value.mistakes(tags))
        below = ((key, getattr(value, name)) for name, key in _keys_of(type(value)))
    elif isinstance(value, dict):
        below = value.items()
    elif isinstance(value, list | tuple):
        below = enumerate(value)
    for key, item in below:
        if type(item) not in _LEAVES and id(item) not in passed:
            yield from mistakes_below(item, tags, (*keys, key), passed)


def _explain(error: ErrorDetails, model: type[BaseModel], above: Keys, other_keys: Iterable[str]) -> str:
    kind, keys, given = error["type"], error["loc"], error["input"]
    if kind == "extra_forbidden":
        parent: Any = model
        for key in keys[:-1]:
            parent = _below(parent, key)
        known = {
            key: field for kind in alternatives(parent) if is_model(kind) for key, field in fields_of(kind).items()
        }
        hint = key_hint(str(keys[-1]), known if keys[:-1] else [*known, *other_keys])
        if "defaults" in other_keys and keys[0] in TAG_KEYS.keys() - {"address", "description", "type", "unit"}:
            hint = "; it is a key of tags, so put it on each tag or under `defaults`"
        keys, message = keys[:-1], f"unknown key {shown(str(keys[-1]))}{hint}"
        if given is None and any(SecretStr in alternatives(field) for field in known.values()):
            message = "unknown key with no value; put a secret that holds a comma in quotes"  # it may be a part of one
    elif kind == "missing":
        keys, message = keys[:-1], f"the key {keys[-1]!r} is missing; add it"
    elif kind == "value_error":
        message = error["msg"].removeprefix("Value error, ")
    else:
        message = _WORDING.get(kind) or error["msg"].removeprefix("Input ").removeprefix("String ")
        if isinstance(given, str) and not kind.endswith("_type"):  # misplaced text may be a secret
            message += f", not {shown(given)}"
    where = _dotted(key for key in (*above, *keys) if key != "[key]")
    return f"{where}: {message}" if where else message
