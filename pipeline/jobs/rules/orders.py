"""A job order in its JSON form, which holds all that ISA95JobOrderDataType does."""

import json
import math
from typing import Annotated, Any, Literal, Self, TypeAlias, get_args

from pydantic import AwareDatetime, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from pipeline.jobs.rules.states import JobError, Refusal
from pipeline.model.wording import in_plain_words
from pipeline.runtime.tasks import paused_collector

MAX_ORDER_BYTES = 256 * 1024
MAX_ORDER_PARTS = 5000  # the time to read or encode an order grows with these
PARAMETER_KEYS = ("parameters", "properties", "children")

Scalar: TypeAlias = bool | int | float | str
Plain: TypeAlias = Scalar | list[Scalar] | None
TypeName: TypeAlias = Literal[
    "Boolean", "SByte", "Byte", "Int16", "UInt16", "Int32", "UInt32", "Int64", "UInt64", "Float", "Double", "String",
    "DateTime", "Guid", "ByteString", "LocalizedText", "ExtensionObject",
]  # fmt: skip
_NUMBERS = get_args(TypeName)[1:11]
Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]


class JsonModel(BaseModel):
    # Ids never come again, so caching them would only fill memory.
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True, cache_strings="keys")

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)


class _Text(JsonModel):
    text: str = ""
    locale: str = ""


def _one_or_many(value: object) -> object:
    return [value] if isinstance(value, str | dict) else value


Text = Annotated[_Text, BeforeValidator(lambda value: {"text": value} if isinstance(value, str) else value)]
Texts = Annotated[list[Text], BeforeValidator(_one_or_many)]


class Unit(JsonModel):
    namespace_uri: str = ""
    unit_id: int = Field(-1, ge=-(2**31), lt=2**31)
    display_name: Text | None = None
    description: Text | None = None


def _by_name(value: object) -> object:
    """`{"temp": 180}` is short for `[{"id": "temp", "value": 180}]`."""
    return [{"id": name, "value": item} for name, item in value.items()] if isinstance(value, dict) else value


def plain_value(value: Plain, type_name: str | None) -> Plain:
    """Of a parameter, with the numbers that were kept as text."""
    if value is None or type_name not in _NUMBERS:
        return value
    number = float if type_name in ("Float", "Double") else int
    if isinstance(value, list):
        return [number(item) if isinstance(item, str) else item for item in value]
    return number(value) if isinstance(value, str) else value


class Parameter(JsonModel):
    """`type` keeps the OPC UA type. Numbers that JSON cannot hold are text, and need it."""

    id: Name
    value: Plain = None
    type: TypeName | None = None
    description: Texts = Field(default_factory=list)
    unit: Unit | None = None
    children: Annotated[list["Parameter"], BeforeValidator(_by_name)] = Field(default_factory=list)

    @classmethod
    def of(cls, name: str, value: Plain, type_name: TypeName | None = None) -> Self:
        items = value if isinstance(value, list) else [value]
        if any(isinstance(item, float) and not math.isfinite(item) for item in items):
            type_name = type_name or "Double"
        elif large := [item for item in items if isinstance(item, int) and abs(item) > 2**53]:
            type_name = type_name or ("UInt64" if max(large) >= 2**63 else "Int64")
        else:
            return cls(id=name, value=value, type=type_name)
        texts: list[Scalar] = [json.dumps(item) for item in items]
        return cls(id=name, value=texts if isinstance(value, list) else texts[0], type=type_name)

    @property
    def plain(self) -> Plain:
        return plain_value(self.value, self.type)

    @property
    def text(self) -> str:
        """What a query compares: 180, 180.0 and "180" are the same."""
        value = self.plain
        if type(value) is int or (isinstance(value, float) and value.is_integer()):
            return str(int(value))
        return value if isinstance(value, str) else json.dumps(value)

    @model_validator(mode="after")
    def _numbers_can_be_read(self) -> Self:
        _ = self.plain
        return self


Parameters = Annotated[list[Parameter], BeforeValidator(_by_name), Field(max_length=1000)]


class WorkMaster(JsonModel):
    id: Name
    description: Text | None = None
    parameters: Parameters = Field(default_factory=list)


class _Requirement(JsonModel):
    description: Texts = Field(default_factory=list)
    use: str | None = None
    quantity: str | None = Field(None, coerce_numbers_to_str=True)
    unit: Unit | None = None
    properties: Parameters = Field(default_factory=list)


class Resource(_Requirement):
    """A person, a piece of equipment or a physical asset."""

    id: str = ""


class Material(_Requirement):
    class_id: str | None = None
    definition_id: str | None = None
    lot_id: str | None = None
    sublot_id: str | None = None


WorkMasters = Annotated[
    list[Annotated[WorkMaster, BeforeValidator(lambda value: {"id": value} if isinstance(value, str) else value)]],
    BeforeValidator(_one_or_many),
    Field(max_length=16),
]


class Order(JsonModel):
    id: Name
    description: Texts = Field(default_factory=list)
    work_master: WorkMasters = Field(default_factory=list)
    start_time: AwareDatetime | None = None
    end_time: AwareDatetime | None = None
    priority: int | None = Field(None, ge=-(2**15), lt=2**15)
    parameters: Parameters = Field(default_factory=list)
    personnel: list[Resource] = Field(default_factory=list)
    equipment: list[Resource] = Field(default_factory=list)
    physical_assets: list[Resource] = Field(default_factory=list)
    materials: list[Material] = Field(default_factory=list)

    @model_validator(mode="after")
    def _names_are_unique(self) -> Self:
        seen = set()
        for parameter in self.parameters:
            if parameter.id in seen:
                raise ValueError(f"the parameter {parameter.id!r} is given twice")
            seen.add(parameter.id)
        return self


@paused_collector()  # or a full pass could fall within one long call of pydantic, which no other thread interrupts
def parse_order(data: object) -> Order:
    """An order from decoded JSON. Raises JobError."""
    try:
        if len(json.dumps(data, default=str)) > MAX_ORDER_BYTES:
            raise ValueError(f"it is larger than {MAX_ORDER_BYTES // 1024} KiB")
        data = _without_nulls(data)
        if _parts(data) > MAX_ORDER_PARTS:
            raise ValueError(f"it has more than {MAX_ORDER_PARTS:,} parameters, resources, units and descriptions")
        order = Order.model_validate(data)
        # What is stored must be readable again: this bounds nesting, and refuses text that is not Unicode.
        Order.model_validate_json(record := order.model_dump_json(exclude_defaults=True))
        if _depth(json.loads(record)) > 40:
            raise ValueError("it is nested too deeply")
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(str(key)[:60] for key in first["loc"][:8])
        why = "is not a key of a job order" if first["type"] == "extra_forbidden" else in_plain_words(first)
        if first["loc"][-2:] == ("value", "bool"):  # the first of the types that were tried
            where, why = where.removesuffix(".bool"), "needs a finite number, text, true, false or a list of these"
        raise JobError(Refusal.NOT_ACCEPTED, f"the job order is wrong: {where}{': ' if where else ''}{why}") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise JobError(Refusal.NOT_ACCEPTED, f"the job order is wrong: {error}") from None
    return order


def _without_nulls(data: Any) -> Any:
    """Many programs write null for what they leave out. A parameter that is null is still given."""
    if isinstance(data, list):
        return [_without_nulls(item) for item in data]
    if not isinstance(data, dict):
        return data
    return {
        key: value if isinstance(value, str) else _without_nulls(_by_name(value) if key in PARAMETER_KEYS else value)
        for key, value in data.items()
        if value is not None
    }


def _parts(data: object, are_texts: bool = False) -> int:
    if isinstance(data, dict):
        count = 1
        for key, value in data.items():
            if not isinstance(value, str):
                count += _parts(value, key == "description")
        return count
    if isinstance(data, list):
        return len(data) if are_texts else sum(map(_parts, data))
    return 0


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level:
        groups = (group.values() if isinstance(group, dict) else group for group in level)
        depth, level = depth + 1, [item for group in groups for item in group if isinstance(item, (dict, list))]
    return depth


def storable(text: str) -> str:
    """JSON and command lines can carry half of a surrogate pair, which UTF-8 cannot. It becomes an escape."""
    return text.encode(errors="backslashreplace").decode()


def guess_type(text: str) -> Scalar:
    """A number or a truth value where that loses nothing. `007` and `1.10` stay text, for the recipe to read."""
    try:
        value = json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        return text
    return value if isinstance(value, int | float) and json.dumps(value) == text else text
