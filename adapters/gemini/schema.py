"""JSON Schema, turned into the subset of OpenAPI that Gemini reads."""

import itertools
from typing import Any
from urllib.parse import unquote

from turnlog.core.errors import UnsupportedError
from turnlog.core.log.values import Json, ToolSpec

_KEPT = (
    *("description", "title", "required", "format", "pattern", "default"),
    *("minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"),
)
_FORMATS = ("date-time", "date", "time", "duration")
_MOST_PARTS = 10_000  # references are written out, so a short schema can grow without bound


def parameters(tool: ToolSpec) -> Json:
    """Bounds that Gemini lacks are loosened, since arguments are validated again before the tool runs."""

    converted = itertools.count(1)

    def refuse(path: str, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"Gemini cannot express the parameter {path or '(all)'} of the tool {tool.name}: it is {what}."
        )

    def convert(schema: Json | bool, path: str, inside: tuple[str, ...]) -> Json:
        if isinstance(schema, bool):
            raise refuse(path, "untyped")
        if next(converted) > _MOST_PARTS:
            raise refuse(path.partition(".")[0], "too large once its references are written out")
        rest = {key: value for key, value in schema.items() if key not in ("$ref", "allOf")}
        if reference := schema.get("$ref"):
            if reference in ("#", *inside):
                raise refuse(path, "recursive")
            if not isinstance(target := _pointed_at(tool.parameters, reference), dict):
                raise refuse(path, f"a reference to {reference}")
            return convert(target | rest, path, (*inside, reference))
        if parts := schema.get("allOf"):
            if len(parts) > 1 or not isinstance(parts[0], dict):
                raise refuse(path, "an allOf of several schemas")
            return convert(parts[0] | rest, path, inside)
        if isinstance(kinds := schema.get("type"), list):
            schema = {"description": schema.get("description"), "anyOf": [rest | {"type": kind} for kind in kinds]}
        result = {key: schema[key] for key in _KEPT if schema.get(key) not in (None, [])}
        if result.get("format") not in (None, *_FORMATS):
            del result["format"]
        for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if not isinstance(schema.get(exclusive, False), bool):  # in draft 4 it is a flag beside the bound
                result[inclusive] = schema[exclusive]
        if "properties" not in schema and (choices := schema.get("anyOf") or schema.get("oneOf")):
            others = [
                convert(each, path, inside) for each in choices if each in (True, False) or each.get("type") != "null"
            ]
            if not path:
                raise refuse(path, "a choice of several objects")
            if not others:
                raise refuse(path, "always null")
            nullable = {"nullable": True} if len(others) < len(choices) else {}
            return (others[0] if len(others) == 1 else {"anyOf": others}) | result | nullable
        if values := [schema["const"]] if "const" in schema else schema.get("enum"):
            named = [value for value in values if value is not None]
            if not all(isinstance(value, str) for value in named):
                raise refuse(path, "a choice of values that are not strings")
            return result | {"type": "STRING", "enum": named} | ({"nullable": True} if None in values else {})
        if not isinstance(kind := schema.get("type", "object" if "properties" in schema else None), str):
            raise refuse(path, "untyped")
        if "prefixItems" in schema or isinstance(schema.get("items"), list):
            raise refuse(path, "a tuple of fixed length")
        if kind == "array":
            result["items"] = convert(schema.get("items") or {}, f"{path}[]", inside)
        if kind == "object" and "properties" not in schema:
            raise refuse(path, "a mapping with free keys")
        if kind == "object" and path and not schema["properties"]:
            raise refuse(path, "an object with no fields")
        if kind == "object":
            members = schema["properties"].items()
            result["properties"] = {key: convert(value, f"{path}.{key}".lstrip("."), inside) for key, value in members}
            if missing := [key for key in result.get("required", ()) if key not in schema["properties"]]:
                raise refuse(f"{path}.{missing[0]}".lstrip("."), "untyped")
        return result | {"type": kind.upper()}

    root = tool.parameters
    return convert(root if root.keys() & {"$ref", "allOf", "anyOf", "oneOf"} else {"properties": {}} | root, "", ())


def _pointed_at(root: Any, reference: str) -> Any:
    for step in reference.removeprefix("#/").split("/"):
        root = root.get(unquote(step).replace("~1", "/").replace("~0", "~")) if isinstance(root, dict) else None
    return root
