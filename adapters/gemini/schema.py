"""JSON Schema, turned into the subset of OpenAPI that Gemini reads."""

from turnlog.core.errors import UnsupportedError
from turnlog.core.log.values import Json, ToolSpec

_KEPT = (
    *("description", "title", "required", "format", "pattern", "default"),
    *("minimum", "maximum", "minLength", "maxLength", "minItems", "maxItems"),
)
_FORMATS = ("date-time", "date", "time", "duration")


def parameters(tool: ToolSpec) -> Json:
    """Bounds that Gemini lacks are loosened, since arguments are validated again before the tool runs."""
    definitions = tool.parameters.get("$defs", {})

    def refuse(path: str, what: str) -> UnsupportedError:
        return UnsupportedError(f"Gemini cannot express the parameter {path} of the tool {tool.name}: it is {what}.")

    def convert(schema: Json, path: str, inside: tuple[str, ...]) -> Json:
        if reference := schema.get("$ref"):
            name = reference.rpartition("/")[2]
            if name in inside:
                raise refuse(path, "recursive")
            rest = {key: value for key, value in schema.items() if key != "$ref"}
            return convert(definitions[name] | rest, path, (*inside, name))
        result = {key: schema[key] for key in _KEPT if schema.get(key) not in (None, [])}
        if result.get("format") not in (None, *_FORMATS):
            del result["format"]
        for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if exclusive in schema:
                result[inclusive] = schema[exclusive]
        if choices := schema.get("anyOf") or schema.get("oneOf"):
            others = [convert(choice, path, inside) for choice in choices if choice.get("type") != "null"]
            nullable = {"nullable": True} if len(others) < len(choices) else {}
            return (others[0] if len(others) == 1 else {"anyOf": others}) | result | nullable
        if values := [schema["const"]] if "const" in schema else schema.get("enum"):
            named = [value for value in values if value is not None]
            if not all(isinstance(value, str) for value in named):
                raise refuse(path, "a choice of values that are not strings")
            return result | {"type": "STRING", "enum": named} | ({"nullable": True} if None in values else {})
        if not isinstance(kind := schema.get("type"), str):
            raise refuse(path, "untyped")
        if "prefixItems" in schema:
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
        return result | {"type": kind.upper()}

    return convert(tool.parameters, "", ())
