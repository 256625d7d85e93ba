"""Tools whose parameters are a JSON Schema or Pydantic models."""

import functools
from collections.abc import Callable
from datetime import date
from typing import Literal

import jsonschema
import pytest
from google.genai import types
from loopback import scripted
from pydantic import BaseModel, Field, create_model, field_validator
from tool_support import everywhere, logged, run_once, taking

import turnlog
from turnlog import events as ev
from turnlog.simulation.world.call import Call

TEXT = {"type": "string"}


def of(**properties):
    return {"type": "object", "properties": properties}


def echo(schema):
    return turnlog.Tool(lambda **arguments: arguments, name="echo", parameters=schema)


def declared(tool, provider="openai"):
    """The parameters as the provider got them."""
    with Call(provider, tools=[tool]) as call:
        [declaration] = call.server.tools.values()
        return declaration.get("parameters", declaration)


def refusal(tool, provider="openai", kind=turnlog.ConfigError):
    with pytest.raises(kind) as error:
        declared(tool, provider)
    return str(error.value)


ORDER = of(lines={"type": "array", "items": {"$ref": "#/$defs/Line"}}, note={"type": ["string", "null"]}) | {
    "$defs": {"Line": of(item=TEXT, count={"type": "integer", "exclusiveMinimum": 0}) | {"required": ["item"]}},
    "required": ["lines"],
}


@everywhere
def test_a_nested_schema_is_offered_and_enforced(provider):
    order = {"lines": [{"item": "tea", "count": 2}], "note": None}
    assert run_once(echo(ORDER), order, provider) == ("ok", order)
    status, output = run_once(echo(ORDER), {"lines": [{"item": "tea", "count": 0}]}, provider)
    assert status == "error" and "not valid" in output["error"] and "$.lines[0].count" in output["error"]


@pytest.mark.parametrize(
    ("schema", "why"),
    [
        ('{"type": "object"}', "takes a dict"),
        (TEXT, "takes a dict"),
        ({"city": TEXT}, "takes a dict"),
        ({"name": "echo", "parameters": of(city=TEXT)}, "takes a dict"),
        (of(city={"type": "str"}), "$.properties.city.type"),
        (of(city=TEXT | {"pattern": "("}), "$.properties.city.pattern"),
        (of(city=TEXT) | {"required": "city"}, "$.required"),
        (of(city=TEXT | {"default": object()}), "type object"),
        (of() | {"$schema": 7}, "$schema"),
        (of(city={"$ref": "#/$defs/City"}), "leads to nothing"),
        (of(city={"$ref": "#/type"}), "not a schema"),
        (functools.reduce(lambda inner, _: of(a=inner), range(100), TEXT), "deep"),
    ],
)
def test_what_is_not_a_schema_is_refused_with_the_reason(schema, why):
    message = refusal(echo(schema))
    assert "the tool echo" in message and why in message


def test_a_reference_is_never_fetched():
    with scripted((404, "")) as server:
        assert "leads to nothing" in refusal(echo(of(city={"$ref": server.url.replace("ws", "http")})))
    assert server.requests == []


def test_a_bad_schema_in_an_update_changes_nothing():
    with Call("openai") as call:

        async def update():
            with pytest.raises(turnlog.ConfigError, match="echo"):
                await call.session.update(tools=[echo({"city": "string"})])

        call.do(update())
        sent = call.send()
        call.heal()
        assert (list(call.server.tools), sent.reply.status) == (["lookup"], "answered")


def test_the_schema_is_copied():
    with Call("openai", tools=[echo(schema := of(city=dict(TEXT)))]) as call:
        schema["properties"]["city"]["type"] = "integer"
        call.drop()
        call.heal()
        assert logged(call, ev.ConnectionDropped) and '"integer"' not in "".join(map(str, call.world.written))


def balance(account, caller=None):
    return [account, caller]


def test_a_function_must_take_what_its_schema_names():
    assert "'iban'" in refusal(turnlog.Tool(balance, parameters=of(iban=TEXT)))
    assert "'caller' is set by the app" in refusal(
        turnlog.Tool(functools.partial(balance, caller="Ada"), parameters=of(caller=TEXT))
    )


@pytest.mark.parametrize("extra", ["caller", "unknown"])
def test_the_model_cannot_set_what_a_partial_has_bound_or_the_function_lacks(extra):
    tool = turnlog.Tool(functools.partial(balance, caller="Ada"), parameters=of(account=TEXT))
    assert run_once(tool, {"account": "a"}) == ("ok", ["a", "Ada"])
    status, output = run_once(tool, {"account": "a", extra: "Eve"})
    assert status == "error" and "not valid" in output["error"] and extra in output["error"]


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"allOf": [TEXT], "description": "d"}, {"type": "STRING", "description": "d"}),
        ({"type": ["string", "null"], "enum": ["a", None]}, {"type": "STRING", "enum": ["a"], "nullable": True}),
        ({"oneOf": [TEXT, {"type": "number"}]}, {"anyOf": [{"type": "STRING"}, {"type": "NUMBER"}]}),
        ({"properties": {"b": TEXT}}, {"type": "OBJECT", "properties": {"b": {"type": "STRING"}}}),
        ({"type": "number", "minimum": 5, "exclusiveMinimum": True}, {"type": "NUMBER", "minimum": 5}),
        ({"$ref": "#/definitions/a~1b"}, {"type": "STRING"}),
    ],
)
def test_gemini_is_given_its_own_subset(schema, expected):
    root = of(a=schema) | {"$schema": "http://json-schema.org/draft-04/schema#", "definitions": {"a/b": TEXT}}
    given = declared(echo(root), "gemini")
    assert given["properties"] == {"a": expected}
    types.Schema.model_validate(given)


DOUBLING = {f"d{n}": of(x={"$ref": f"#/$defs/d{n + 1}"}, y={"$ref": f"#/$defs/d{n + 1}"}) for n in range(40)}


@pytest.mark.parametrize(
    ("schema", "name", "why"),
    [
        (of(a=of(b={"type": "array", "items": {"$ref": "#"}})), "a.b[]", "recursive"),
        (of(a=of(b={"type": "object"})), "a.b", "free keys"),
        (of(a=True), "a", "untyped"),
        (of(a=of(b=TEXT) | {"required": ["c"]}), "a.c", "untyped"),
        (of(a={"allOf": [of(b=TEXT), of(c=TEXT)]}), "a", "allOf"),
        (of(a={"anyOf": [{"type": "null"}]}), "a", "always null"),
        ({"oneOf": [of(a=TEXT), of(b=TEXT)]}, "(all)", "a choice"),
        (of(a={"$ref": "#/$defs/d0"}) | {"$defs": DOUBLING | {"d40": TEXT}}, "a", "too large"),
    ],
)
def test_what_gemini_cannot_express_is_refused_by_name(schema, name, why):
    message = refusal(echo(schema), "gemini", turnlog.UnsupportedError)
    assert f"the parameter {name} of the tool echo" in message and why in message
    assert declared(echo(schema)) == {"type": "object"} | schema


class Patient(BaseModel, frozen=True):
    name: str = Field(alias="fullName")

    @field_validator("name")
    @classmethod
    def is_known(cls, name):
        if name == "Nobody":
            raise ValueError("no such patient")
        return name


class Visit(BaseModel, strict=True):
    patient: Patient
    day: date
    kind: Literal["first", "repeat"] = "first"
    minutes: int = Field(15, gt=0)


VISIT = {"patient": {"fullName": "Ada"}, "day": "2027-01-05"}


@everywhere
def test_models_are_parameters_and_results(provider):
    def book(visits: list[Visit], escort: Patient | None = None) -> dict:
        return {"first": visits[0], "weekday": visits[0].day.isoweekday(), "escort": escort}

    first = {"patient": {"name": "Ada"}, "day": "2027-01-05", "kind": "first", "minutes": 15}
    assert run_once(book, {"visits": [VISIT]}, provider) == ("ok", {"first": first, "weekday": 2, "escort": None})


@pytest.mark.parametrize(
    ("change", "why"), [({"minutes": 0}, "greater than 0"), ({"patient": {"fullName": "Nobody"}}, "no such patient")]
)
def test_a_models_own_validation_runs_first(change, why):
    status, output = run_once(taking(Visit), {"choice": VISIT | change})
    assert status == "error" and "not valid" in output["error"] and why in output["error"]


def test_a_model_can_be_a_default():
    ada = Patient(fullName="Ada")

    def greet(patient: Patient = ada) -> str:
        return patient.name

    assert run_once(greet, {}) == ("ok", "Ada")


def test_nested_models_of_the_same_name_stay_apart():
    home = create_model("Home", address=create_model("Address", street=str))
    mail = create_model("Mail", address=create_model("Address", host=str))

    def write(home: home, mail: mail): ...

    jsonschema.validate({"home": {"address": {"street": "s"}}, "mail": {"address": {"host": "h"}}}, declared(write))


class Tree(BaseModel):
    branches: list["Tree"] = []


def test_a_recursive_model_works_except_on_gemini():
    assert run_once(taking(Tree), {"choice": {"branches": [{}]}}) == ("ok", {"branches": [{"branches": []}]})
    assert "choice.branches[] of the tool pick" in refusal(taking(Tree), "gemini", turnlog.UnsupportedError)


def test_a_model_without_a_schema_is_refused():
    assert "the tool pick" in refusal(taking(create_model("Hook", run=Callable)))


def test_gemini_is_given_only_the_formats_that_it_knows():
    schema = of(when=TEXT | {"format": "date-time"}, whom=TEXT | {"format": "email"})
    properties = declared(echo(schema), "gemini")["properties"]
    assert [each.get("format") for each in properties.values()] == ["date-time", None]
