"""How the autopilot picks tools for a message, and makes up their arguments."""

import math
import re
from typing import Any

from turnlog.simulation.servers.truth import Json

_DEPTH = 8  # a schema may refer to itself
_FORMATTED = {
    "date": "2030-01-15",
    "date-time": "2030-01-15T09:00:00Z",
    "time": "09:00:00",
    "duration": "PT1H",
    "uuid": "00000000-0000-4000-8000-000000000001",
}


def calls_for(message: str, tools: dict[str, Json]) -> list[tuple[str, Json]]:
    """A call of each tool that has a word of its name in the message, unless another has those words and more."""
    said = set(_words(message))
    matches = {name: said.intersection(_words(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))) for name in tools}
    chosen = [name for name, words in matches.items() if words and not any(words < m for m in matches.values())]
    return [(name, _Filler(message, tools[name]).members(tools[name], 0)) for name in chosen]


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.casefold())


class _Filler:
    """Strings are the message's names in order, or else its last word. Numbers are its numbers in order."""

    def __init__(self, message: str, root: Json) -> None:
        self._message, self._definitions = message.casefold(), root.get("$defs", {})
        words = re.findall(r"[\w-]+", message)
        names = [word for word in re.findall(r"(?<=[^.!?\s])\s+([\w-]+)", message) if word[0].isupper() and word != "I"]
        self._strings = names or words[-1:]
        self._numbers = [float(number) for number in re.findall(r"\d{1,15}(?:\.\d+)?", message)] or [1.0]

    def members(self, schema: Json, depth: int) -> Json:
        properties = schema.get("properties", {})
        return {name: self._value(properties.get(name, {}), depth + 1) for name in schema.get("required", ())}

    def _value(self, schema: Any, depth: int) -> Any:
        if depth > _DEPTH or not isinstance(schema, dict):
            return None
        if reference := schema.get("$ref"):
            return self._value(self._definitions.get(reference.rpartition("/")[2], {}), depth + 1)
        if options := schema.get("anyOf") or schema.get("oneOf"):
            return self._value(next((o for o in options if o != {"type": "null"}), options[0]), depth + 1)
        if choices := [schema["const"]] if "const" in schema else schema.get("enum"):
            return next((choice for choice in choices if str(choice).casefold() in self._message), choices[0])
        kind = schema.get("type", "string")
        match str(kind[0] if isinstance(kind, list) else kind).lower():
            case "object":
                return self.members(schema, depth)
            case "array":
                items = schema.get("prefixItems") or [schema.get("items", {})] * max(1, int(schema.get("minItems", 1)))
                return [self._value(item, depth + 1) for item in items]
            case "boolean":
                return True
            case "integer":
                return math.ceil(self._number(schema))
            case "number":
                return self._number(schema)
            case "null":
                return None
        return _FORMATTED.get(schema.get("format", "")) or _next(self._strings)

    def _number(self, schema: Json) -> float:
        lowest = schema.get("minimum", schema.get("exclusiveMinimum", -math.inf) + 1)
        highest = schema.get("maximum", schema.get("exclusiveMaximum", math.inf) - 1)
        return float(min(max(_next(self._numbers), lowest), highest))


def _next(values: list[Any]) -> Any:
    """The last one is used again and again."""
    return values.pop(0) if len(values) > 1 else values[0]
