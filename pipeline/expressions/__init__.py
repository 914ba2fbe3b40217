"""The expression language of calculated tags, alarms and recipes. Nothing in it loops, calls out or has an effect."""

from pipeline.expressions.elements import tag_of
from pipeline.expressions.language import Expression, Lookup, Outline, outline, parse, parsing_once
from pipeline.expressions.operations import Kind, Plain, kind_of_code
from pipeline.expressions.syntax import ExpressionError
from pipeline.expressions.template import Template

__all__ = [
    "Expression",
    "ExpressionError",
    "Kind",
    "Lookup",
    "Outline",
    "Plain",
    "Template",
    "kind_of_code",
    "outline",
    "parse",
    "parsing_once",
    "tag_of",
]
