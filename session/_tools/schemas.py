"""A tool's parameters as JSON Schema: made from its types, which may be Pydantic models, or given by the app."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from turnlog.core import jsontext, limits
from turnlog.core.log.values import Json

_SHAPING = {"properties", "$ref", "allOf", "anyOf", "oneOf"}


def of_struct(arguments: type[msgspec.Struct]) -> Json:
    of_models: Json = {}
    prefixes: dict[type, str] = {}  # two models may each have an `Address` of their own

    def of_model(kind: type) -> Json:
        if not hasattr(kind, "model_json_schema"):
            raise NotImplementedError
        prefix = prefixes.setdefault(kind, f"Model{len(prefixes) + 1}_")
        try:
            schema: Json = kind.model_json_schema(ref_template=f"#/$defs/{prefix}{{model}}")
        except RuntimeError as error:  # as Pydantic's are
            raise ValueError(str(error).partition("\n")[0]) from None
        of_models.update({prefix + name: part for name, part in schema.pop("$defs", {}).items()})
        return schema

    definitions = msgspec.json.schema(arguments, schema_hook=of_model)["$defs"]
    schema: Json = definitions.pop(arguments.__name__)
    del schema["title"]
    return schema | ({"$defs": definitions | of_models} if definitions or of_models else {})


def from_json(kind: Any, value: Any) -> Any:
    return kind.model_validate_json(msgspec.json.encode(value))  # a strict model takes a date's text only from JSON


def to_json(value: Any) -> Any:
    if not hasattr(value, "model_dump"):
        raise TypeError(f"Encoding objects of type {type(value).__name__} is unsupported")
    return value.model_dump(mode="json")


def of_dict(schema: object) -> Json:
    """A copy, as the log will hold it."""
    # To JSON Schema, a dict of unknown words such as {"city": "string"} is a schema that allows anything.
    is_one = isinstance(schema, dict) and (schema["type"] == "object" if "type" in schema else _SHAPING & schema.keys())
    if not is_one and schema != {}:
        raise ValueError('parameters= takes a dict such as {"type": "object", "properties": {...}}.')
    if jsontext.too_deep(schema) or len(encoded := msgspec.json.encode(schema)) > limits.TEXT_CHARS:
        raise ValueError(f"it is over {limits.TEXT_CHARS} bytes, or nested more than {limits.NESTING} deep.")
    return {"type": "object", **msgspec.json.decode(encoded)}


def validator(schema: Json) -> Callable[[Json], None]:
    """Raises `ValueError` for a schema that is not valid. What it returns raises for bad arguments."""
    import jsonschema  # it takes as long to import as all the rest
    import referencing
    from referencing.jsonschema import DRAFT202012

    if not isinstance(schema.get("$schema", ""), str):
        raise ValueError("its $schema is not a string.")
    try:
        kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
        kind.check_schema(schema)
        resolver = referencing.Registry[Any]().resolver_with_root(DRAFT202012.create_resource(schema))
        for reference in _references(schema):
            if not isinstance(resolver.lookup(reference).contents, dict | bool):
                raise ValueError(f"the reference {reference!r} leads to something that is not a schema.")
    except jsonschema.SchemaError as error:
        raise ValueError(f"at {error.json_path}, {error.message}.") from None
    except referencing.exceptions.Unresolvable as error:
        raise ValueError(f"the reference {error.ref!r} leads to nothing within it.") from None
    checker = kind(schema, registry=referencing.Registry())  # with the default one it would fetch what a schema names

    def validate(arguments: Json) -> None:
        if error := jsonschema.exceptions.best_match(checker.iter_errors(arguments)):
            raise msgspec.ValidationError(f"{error.message} - at `{error.json_path}`")

    return validate


def _references(value: object) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("$ref"), str):
        yield value["$ref"]
    for member in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _references(member)
