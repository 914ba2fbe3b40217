"""The JSON Schema of a config file, for editors. It is as lenient as it must be to accept what the loader does."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, models_json_schema
from pydantic_core import to_jsonable_python

from pipeline.config.devices import DEVICE_KEYS
from pipeline.config.environment import SECRET_SOURCES
from pipeline.config.sections.gateway import COMPILED_KEYS, GatewaySettings
from pipeline.config.tag_keys import TAG_KEYS, TYPES
from pipeline.model.driver import driver_names, load_driver
from pipeline.model.output import OutputSettings, load_output, output_names

Schema = dict[str, Any]

_TEXT: Schema = {"type": ["string", "number", "boolean"]}  # what YAML makes of text such as 010 and on


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def encode_default(self, dft: Any) -> Any:
        """Pydantic would build a serializer for each."""
        return to_jsonable_python(dft)


def config_schema() -> Schema:
    drivers = {name: load_driver(name).settings for name in driver_names()}
    outputs = {name: load_output(name).settings_model for name in output_names()}
    models: list[type[BaseModel]] = [GatewaySettings, *drivers.values(), *outputs.values()]
    references, found = models_json_schema([(model, "validation") for model in models], schema_generator=_Generator)
    definitions: Schema = _as_typed(found["$defs"])
    for settings in drivers.values():
        definition = definitions[settings.__name__]
        definition.pop("required", None)  # a template may supply them
        definition["properties"] |= dict.fromkeys(DEVICE_KEYS, True)
    definitions["CalculatedSettings"].pop("required", None)  # likewise
    root: Schema = definitions.pop(GatewaySettings.__name__)
    del root["required"]
    definitions["Tag"] = _tag()
    definitions["Device"] = _device({name: settings.__name__ for name, settings in drivers.items()})
    definitions[OutputSettings.__name__] = _output(
        {name: references[settings, "validation"] for name, settings in outputs.items()}
    )
    for key, description in COMPILED_KEYS.items():
        root["properties"][key] = _named(_TEXT if key == "aliases" else _ref("Device")) | {"description": description}
    return {"$schema": "http://json-schema.org/draft-07/schema#", **root, "title": "Ringway", "$defs": definitions}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _named(entry: Schema) -> Schema:
    return {"type": ["object", "null"], "additionalProperties": entry}


def _closed(properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _as_typed(node: Any) -> Any:
    """Pydantic describes the values that come out. This describes what users may type."""
    if isinstance(node, list):
        return [_as_typed(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: _as_typed(value) for key, value in node.items()}
    kind = node.get("type")
    if kind == "string" and not isinstance(node.get("default", ""), str):
        del node["default"]  # seconds or bytes, which users write with a unit
    if node.get("format") == "password":
        return {"anyOf": [_TEXT, _closed(dict.fromkeys(SECRET_SOURCES, _TEXT))]}
    if kind == "object":
        node["type"] = ["object", "null"]
    elif kind == "array" and "items" in node:
        return {"anyOf": [node, node["items"]], "description": node.get("description", "")}
    elif kind == "string":
        node |= _TEXT
    return node


def _tag() -> Schema:
    keys: Schema = {
        name: (_TEXT if key.kind == "string" else {"type": key.kind}) | {"description": key.description}
        for name, key in TAG_KEYS.items()
    }
    keys["type"]["examples"] = list(TYPES)
    keys["invalid"] |= {"type": [*_TEXT["type"], "array"], "items": _TEXT}
    return {"anyOf": [_closed(keys), _TEXT]}


def _output(reference_of: dict[str, Schema]) -> Schema:
    cases = [{"if": {"properties": {"type": {"const": name}}}, "then": to} for name, to in reference_of.items()]
    kinds = {"type": "object", "properties": {"type": {"enum": list(reference_of)}}, "required": ["type"]}
    return {"allOf": [kinds, *cases]}


def _device(definition_of: dict[str, str]) -> Schema:
    kinds = {
        "driver": {"enum": list(definition_of)},
        "tags": _named(_ref("Tag")),
        "tags_file": {"type": ["string", "array"], "items": {"type": "string"}},
        "enabled": {"type": "boolean"},
        "vars": _named(_TEXT),
        "memory": _named({"anyOf": [_ref("MemorySettings"), _TEXT]}),
        "links": _named({"anyOf": [_ref("LinkSettings"), _TEXT]}),
        "defaults": _ref("Tag"),
        "calculated": _named({"anyOf": [_ref("CalculatedSettings"), _TEXT]}),
        "alarms": _named({"anyOf": [_ref("AlarmSettings"), _TEXT]}),
    }
    return {
        "type": "object",
        "properties": {key: kinds.get(key, _TEXT) | {"description": text} for key, text in DEVICE_KEYS.items()},
        "allOf": [
            {"if": {"properties": {"driver": {"const": driver}}, "required": ["driver"]}, "then": _ref(definition)}
            for driver, definition in definition_of.items()
        ],
    }
