"""What pydantic finds wrong with a request, in words for whoever sent it."""

from pydantic_core import ErrorDetails

_BY_WORDING = {
    "is missing": ("missing",),
    "is not a known key": ("extra_forbidden",),
    "must be an object": ("model_type", "dict_type"),
    "must be a list": ("list_type", "tuple_type"),
    "must be text": ("string_type",),
    "must be a whole number": ("int_type", "int_parsing", "int_from_float"),
    "must be a number": ("float_type", "float_parsing", "finite_number"),
    "must be true or false": ("bool_type", "bool_parsing"),
    "must be {expected}": ("literal_error", "enum"),
    "must be {ge:,} or more": ("greater_than_equal",),
    "must be {le:,} or less": ("less_than_equal",),
    "must be more than {gt:,}": ("greater_than",),
    "must be less than {lt:,}": ("less_than",),
    "{actual_length} are given, and the limit is {max_length:,}": ("too_long",),
    "needs at least {min_length:,}": ("too_short",),
    "is longer than {max_length:,} characters": ("string_too_long",),
    "is too short": ("string_too_short",),
    "does not have the right form": ("string_pattern_mismatch",),
    "{error}": ("value_error",),
}
_WORDING = {kind: words for words, kinds in _BY_WORDING.items() for kind in kinds}


def in_plain_words(fault: ErrorDetails) -> str:
    """To follow the name of the key."""
    words = _WORDING.get(fault["type"])
    return words.format_map(fault.get("ctx", {})) if words else fault["msg"]
