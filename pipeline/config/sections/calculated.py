"""The `calculated` settings."""

from collections.abc import Iterator, Mapping
from functools import cache
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Literal

from pydantic import Field

from pipeline.config.expression_text import ExpressionText
from pipeline.expressions import ExpressionError, Kind, outline, parse
from pipeline.model.settings import AnyCase, Mistake, Settings
from pipeline.model.tag import Tag, TagSpec
from pipeline.model.types import DataType

_TypeName = Literal[
    "bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float32", "float64", "string"
]
_TYPE_OF = {Kind.BOOL: DataType.BOOL, Kind.TEXT: DataType.STRING}


class CalculatedSettings(Settings):
    expression: ExpressionText = Field(description="How the value is worked out from other tags.")
    type: Annotated[_TypeName, AnyCase] | None = Field(
        None, description="The served type. Default: `bool` for a comparison, `string` for text, otherwise `float64`."
    )
    unit: str = Field("", description="The engineering unit.")
    description: str = Field("", description="Shown to OPC UA clients.")
    min: float | None = Field(None, description="The low end of the range that clients see.")
    max: float | None = Field(None, description="The high end of the range that clients see.")
    history: bool = Field(False, description="Whether changes are stored.")
    reset: str | None = Field(None, description="The schedule on which its functions with memory begin anew.")
    reset_when: ExpressionText | None = Field(None, description="They are held at their start while this is true.")
    reset_on_change: ExpressionText | None = Field(
        None, description="They begin anew when this tag or expression changes, such as an order number."
    )
    catch_up: bool = Field(False, description="Whether `increase` adds what its counter gained during an outage.")

    @property
    def names(self) -> list[str]:
        """All that it depends on."""
        texts = filter(None, (self.expression, self.reset_when, self.reset_on_change))
        return [name for text in texts for name in outline(text).names]

    @property
    def data_type(self) -> DataType:
        if self.type:
            return DataType[self.type.upper()]
        return _TYPE_OF.get(outline(self.expression).kind, DataType.FLOAT64)

    def mistakes(self, tags: Mapping[str, Tag]) -> Iterator[Mistake]:
        expression = parse(self.expression)
        for key, wanted in (("reset_when", Kind.BOOL), ("reset_on_change", None)):
            try:
                if text := getattr(self, key):
                    parse(text).check(tags, wanted)
            except ExpressionError as error:
                yield Mistake((key,), str(error))
        for key in ("reset", "reset_when", "reset_on_change", "catch_up"):
            if getattr(self, key) and not expression.has_memory:
                yield Mistake((key,), "this needs an expression with memory, such as count(press.done)")
        try:
            kind, data_type = expression.check(tags, may_remember=True), self.data_type
        except ExpressionError as error:
            yield Mistake(("expression",), str(error))
            return
        if not kind.can_be_stored_as(data_type):
            yield Mistake(("expression",), f"this gives {kind.value}, but the tag's type is {data_type.name.lower()}")


def calculated_tags(settings: Mapping[str, CalculatedSettings]) -> list[Tag]:
    spec = cache(TagSpec)  # like tags share one
    return [
        Tag(
            name,
            one.expression,
            spec(one.data_type, min=one.min, max=one.max, unit=one.unit, history=one.history),
            one.description,
        )
        for name, one in settings.items()
    ]


def cycle_mistakes(settings: Mapping[str, CalculatedSettings], aliases: Mapping[str, str]) -> Iterator[Mistake]:
    """Tags that depend on themselves. The keys are below `calculated`."""
    needs = {name: [aliases.get(used, used) for used in one.names] for name, one in settings.items()}
    chained = {name: others for name, used in needs.items() if (others := [one for one in used if one in needs])}
    try:
        TopologicalSorter(chained).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        yield Mistake((cycle[0], "expression"), f"calculated tags form a cycle: {' needs '.join(cycle)}")
