"""Orders and responses between our JSON and the ISA-95 structures."""

import base64
import struct
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import cache, partial
from typing import Any

from asyncua import ua
from asyncua.ua.ua_binary import Primitives, struct_to_binary, variant_to_binary

from pipeline.config.recipe import Recipe
from pipeline.formats.decimals import as_meant
from pipeline.jobs.rules.job import Job, Response
from pipeline.jobs.rules.orders import Order, Parameter, Plain, parse_order, plain_value
from pipeline.jobs.rules.states import JobError, Refusal, State
from pipeline.opcua.encoding.wire import INT32, pack_text
from pipeline.opcua.jobs.model import CHOICES, STRUCTURES

_INFERRED = {bool: "Boolean", int: "Int64", float: "Double"}


def packed(structure: Any) -> ua.ExtensionObject:
    """Encoded now, so that sending it later costs only a copy."""
    if isinstance(structure, ua.ExtensionObject):
        return structure
    return ua.ExtensionObject(ua.typeid_by_extension_objects[type(structure)], struct_to_binary(structure))


def _structure_text(structure: Any) -> str:
    extension = packed(structure)
    return f"{extension.TypeId.to_string()} {base64.b64encode(extension.Body or b'').decode()}"


def _text_structure(text: str) -> ua.ExtensionObject:
    type_id, _, body = text.rpartition(" ")
    return ua.ExtensionObject(ua.NodeId.from_string(type_id), base64.b64decode(body))


# The types that JSON lacks: to text, and back.
_AS_TEXT: dict[str, tuple[Callable[[Any], str], Callable[[str], Any]]] = {
    "String": (lambda text: text or "", str),
    "DateTime": (datetime.isoformat, datetime.fromisoformat),
    "Guid": (str, uuid.UUID),
    "ByteString": (lambda data: base64.b64encode(data or b"").decode(), base64.b64decode),
    "LocalizedText": (lambda text: text.Text or "", ua.LocalizedText),
    "ExtensionObject": (_structure_text, _text_structure),
}


def _each(convert: Callable[[Any], Any], value: Any) -> Any:
    return [convert(item) for item in value] if isinstance(value, list) else convert(value)


def _from_variant(variant: ua.Variant) -> dict[str, Any]:
    name, value = variant.VariantType.name, variant.Value
    if value is None:
        return {}
    is_number = ua.VariantType.Boolean.value <= variant.VariantType.value <= ua.VariantType.Double.value
    if not (is_number or name in _AS_TEXT) or len(variant.Dimensions or ()) > 1:
        raise JobError(Refusal.NOT_ACCEPTED, f"a parameter cannot be a matrix, or of the type {name}")
    if name == "Float":
        value = _each(as_meant, value)
    parameter = Parameter.of("-", value if is_number else _each(_AS_TEXT[name][0], value), name)
    return {"value": parameter.value, "type": name}


def _to_variant(value: Plain, declared: str | None) -> ua.Variant:
    """As the declared type; or, where that cannot hold it, as its own type; or else as text."""
    if value is None:
        return ua.Variant()
    kinds = set(map(type, value if isinstance(value, list) else [value]))
    own = "Double" if kinds == {int, float} else _INFERRED.get(kinds.pop()) if len(kinds) == 1 else None
    for name in filter(None, (declared, own)):
        with suppress(ValueError, TypeError, AttributeError, OverflowError, struct.error, ua.UaError):
            if name != "Boolean" or own == name:  # anything at all can be packed as a truth value
                variant = ua.Variant(
                    _each(_AS_TEXT[name][1], value) if name in _AS_TEXT else value, ua.VariantType[name]
                )
                variant_to_binary(variant)
                return variant
    return ua.Variant(_each(str, value), ua.VariantType.String)


def _from_text(text: ua.LocalizedText) -> dict[str, str]:
    return {"text": text.Text or "", "locale": text.Locale or ""}


def _to_text(text: Mapping[str, str] | None) -> ua.LocalizedText:
    return ua.LocalizedText(text.get("text") or None, text.get("locale") or None) if text else ua.LocalizedText()


def _from_unit(unit: ua.EUInformation) -> dict[str, Any]:
    texts = {"display_name": _from_text(unit.DisplayName), "description": _from_text(unit.Description)}
    return {"namespace_uri": unit.NamespaceUri or "", "unit_id": unit.UnitId, **texts}


def _to_unit(unit: Mapping[str, Any]) -> ua.EUInformation:
    texts = _to_text(unit.get("display_name")), _to_text(unit.get("description"))
    return ua.EUInformation(unit.get("namespace_uri"), unit.get("unit_id", -1), *texts)


_READERS: dict[str, Callable[[Any], Any]] = {"LocalizedText": _from_text, "EUInformation": _from_unit}
_WRITERS: dict[str, Callable[[Any], bytes]] = {
    "String": pack_text,
    "DecimalString": pack_text,
    "Int16": Primitives.Int16.pack,
    "UInt32": Primitives.UInt32.pack,
    "LocalizedText": lambda text: struct_to_binary(_to_text(text)),
    "EUInformation": lambda unit: struct_to_binary(_to_unit(unit)),
    "DateTime": lambda text: Primitives.DateTime.pack(datetime.fromisoformat(text)),
}


def _to_json(structure: Any) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for field in STRUCTURES[type(structure).__name__].fields:
        value = getattr(structure, field.name)
        if field.type == "BaseDataType":
            data |= _from_variant(value)
        elif value is not None:
            read = _to_json if field.type in STRUCTURES else _READERS.get(field.type)
            data[field.key] = _each(read, value) if read else value
    return data


@cache
def _layout(name: str) -> tuple[list[tuple[str, int, str, bool]], bool]:
    """Each field's key, bit in the mask if it is optional, type and whether it is an array; and if there is a mask."""
    fields, bit = [], 1
    for field in STRUCTURES[name].fields:
        fields.append((field.key, bit * field.optional, field.type, field.array))
        bit <<= field.optional
    return fields, bit > 1


def _to_binary(name: str, data: Mapping[str, Any]) -> bytes:
    """Straight from the JSON, with no object for each of an order's parts."""
    (fields, has_mask), parts, mask = _layout(name), [b""], 0
    for key, bit, kind, is_array in fields:
        if bit and (key not in data or data[key] is None):
            continue
        value, mask = data.get(key), mask | bit
        if kind == "BaseDataType":
            declared = data.get("type")
            parts.append(variant_to_binary(_to_variant(plain_value(value, declared), declared)))
        elif value is None:
            parts.append(INT32.pack(0))  # an empty array, text or path
        else:
            write = _WRITERS.get(kind) or partial(_to_binary, kind)
            parts += (INT32.pack(len(value)), *map(write, value)) if is_array else (write(value),)
    if has_mask:
        parts[0] = INT32.pack(mask)
    return b"".join(parts)


def _state(state: State) -> list[dict[str, Any]]:
    return [{"text": {"text": state.name, "locale": "en"}, "number": state.value}]


class Converter:
    def __init__(self, classes: Mapping[str, Any]) -> None:
        self._classes = classes

    def read_order(self, structure: Any) -> Order:
        if not isinstance(structure, self._classes["ISA95JobOrderDataType"]):
            raise ua.UaStatusCodeError(ua.StatusCodes.BadInvalidArgument)
        return parse_order(_to_json(structure))

    def order(self, job: Job) -> ua.ExtensionObject:
        return self._packed("ISA95JobOrderDataType", job.order.as_json())

    def state(self, job: Job) -> ua.ExtensionObject:
        return self._packed("ISA95StateDataType", _state(job.state)[0])

    def order_and_state(self, job: Job) -> ua.ExtensionObject:
        return self._packed("ISA95JobOrderAndStateDataType", {"order": job.order.as_json(), "state": _state(job.state)})

    def response(self, response: Response | None) -> ua.ExtensionObject:
        if response is None:
            return self._packed("ISA95JobResponseDataType", {})
        job = response.job
        result = {"id": "JobResult", "value": CHOICES["JobResult"].names.index(job.result.title()), "type": "Int32"}
        values = {"JobResult": result} | {name: item.as_json() for name, item in response.values.items()}
        data = {
            "id": job.id,
            "description": {"text": job.reason} if job.reason else None,
            "start_time": job.started_at and job.started_at.isoformat(),
            "end_time": job.ended_at and job.ended_at.isoformat(),
            "state": _state(job.state),
            "values": list(values.values()),
        }
        return self._packed("ISA95JobResponseDataType", data)

    def work_master(self, recipe: Recipe) -> ua.ExtensionObject:
        parameters = [
            {
                "id": name,
                "value": None if parameter.default is None else parameter.convert(parameter.default),
                "description": [{"text": parameter.description}] if parameter.description else None,
            }
            for name, parameter in recipe.parameters.items()
        ]
        data = {"id": recipe.id, "description": {"text": recipe.description}, "parameters": parameters}
        return self._packed("ISA95WorkMasterDataType", data)

    def _packed(self, name: str, data: Mapping[str, Any]) -> ua.ExtensionObject:
        return ua.ExtensionObject(ua.typeid_by_extension_objects[self._classes[name]], _to_binary(name, data))
