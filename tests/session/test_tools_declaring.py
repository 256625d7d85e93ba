"""From a function to a schema, and from arguments back to its types."""

import dataclasses
import datetime
import enum
import functools
import threading
from typing import Annotated, Any, Literal

import msgspec
import pytest
from tool_support import (
    add,
    everywhere,
    logged,
    run_once,
    taking,
)

import turnlog
from turnlog import events as ev
from turnlog.simulation.world.call import Call


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


class Address(msgspec.Struct):
    street: str
    floor: int | None = None


@dataclasses.dataclass
class Line:
    size: Size
    count: Annotated[int, msgspec.Meta(gt=0, description="How many")] = 1


class Tree(msgspec.Struct):
    children: "list[Tree]"


class Empty(msgspec.Struct):
    pass


def order(
    lines: list[Line], to: Address | None, note: Annotated[str, "For the driver"] = "", day: datetime.date | None = None
):
    """Order pizza."""
    return repr((lines, to, note, day))


def declared(tool, provider="openai"):
    with Call(provider, tools=[tool]) as call:
        [parameters] = call.server.tools.values()
        return parameters


def test_the_provider_is_given_the_name_the_docstring_and_the_schema():
    with Call("openai", tools=[order]) as call:
        [spec] = logged(call, ev.SessionConfigured)[0].setup.tools
        schema = call.server.tools["order"]
    assert (spec.description, schema["required"]) == ("Order pizza.", ["lines", "to"])
    assert schema["properties"]["note"] == {"type": "string", "description": "For the driver", "default": ""}
    assert schema["$defs"]["Line"]["properties"]["count"]["description"] == "How many"
    assert sorted(schema["$defs"]["Size"]["enum"]) == ["large", "small"]


@everywhere
def test_arguments_arrive_as_their_declared_types(provider):
    arguments = {"lines": [{"size": "large", "count": 2.0}], "to": {"street": "Elm", "floor": "3"}, "day": "2030-01-02"}
    expected = ([Line(Size.LARGE, 2)], Address("Elm", 3), "", datetime.date(2030, 1, 2))
    assert run_once(order, arguments, provider) == ("ok", repr(expected))


class Shop:
    stock = 5

    def count(self, sold: int):
        return self.stock - sold

    @turnlog.tool(timeout=5)
    async def decorated(self, sold: int):
        return self.stock - sold

    async def __call__(self, sold: "int"):
        return self.stock - sold


def with_database(database: "OnlyForTypeCheckers", sold: "int") -> "OnlyForTypeCheckers":  # noqa: F821
    return database - sold


def logs_calls(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@pytest.mark.parametrize(
    "tool",
    [
        Shop().count,
        Shop().decorated,
        turnlog.tool(Shop(), name="shop"),
        functools.partial(with_database, 5),
        functools.partial(with_database, database=5),
        logs_calls(Shop().__call__),
    ],
    ids=["method", "decorated method", "callable", "partial", "partial by keyword", "wrapped coroutine"],
)
def test_what_is_bound_already_is_hidden_from_the_model(tool):
    assert declared(tool)["properties"] == {"sold": {"type": "integer"}}
    assert run_once(tool, {"sold": "2"}) == ("ok", 3)


def test_the_model_cannot_replace_what_a_partial_has_bound():
    status, output = run_once(functools.partial(with_database, database=5), {"sold": 1, "database": 900})
    assert (status, "database" in output["error"]) == ("error", True)


def test_a_mutable_default_is_not_shared_between_calls():
    def tag(tags: list[str] = ["new"]):  # noqa: B006
        tags.append("seen")
        return tags

    assert [run_once(tag, {}) for _ in range(2)] == [("ok", ["new", "seen"])] * 2


def test_a_decorated_function_can_still_be_called():
    assert turnlog.tool(approval=True)(add)(2, b=3) == 5


def stream_of_results():
    yield 1


def any_number(*numbers: int):
    return numbers


@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        ([lambda: 1], "<lambda>"),
        ([5], "type int cannot be a tool"),
        ([{"env": "a secret"}], "^An object of type dict cannot be a tool"),
        (add, "list"),
        ([add, add], "Two tools are named add"),
        ([any_number], r"any_number.*\*numbers"),
        ([stream_of_results], "generator"),
        ([taking(threading.Thread)], "pick"),
        ([taking("Missing")], "pick.*Missing"),
    ],
)
def test_what_cannot_be_a_tool_is_refused_before_dialling(tools, cause):
    with pytest.raises(turnlog.ConfigError, match=cause):
        Call("openai", tools=tools)


@pytest.mark.parametrize("setting", [{"timeout": 0}, {"approval_timeout": "soon"}, {"name": 5}, {"description": 5}])
def test_settings_are_checked(setting):
    with pytest.raises(turnlog.ConfigError, match=next(iter(setting))):
        turnlog.tool(add, **setting)


def test_gemini_gets_its_own_subset_with_nothing_by_reference():
    line, to, note, day = declared(order, "gemini")["properties"].values()
    size, count = line["items"]["properties"].values()
    assert (line["type"], size["type"], sorted(size["enum"])) == ("ARRAY", "STRING", ["large", "small"])
    assert count == {"type": "INTEGER", "description": "How many", "minimum": 0, "default": 1}
    assert (to["type"], to["nullable"], to["required"]) == ("OBJECT", True, ["street"])
    assert to["properties"]["floor"] == {"type": "INTEGER", "nullable": True}
    assert note["description"] == "For the driver"
    assert day == {"type": "STRING", "format": "date", "nullable": True}


@pytest.mark.parametrize(
    ("annotation", "schema"),
    [
        (Literal["a", None], {"type": "STRING", "enum": ["a"], "nullable": True}),
        (int | str | None, {"anyOf": [{"type": "INTEGER"}, {"type": "STRING"}], "nullable": True}),
        (set[bool], {"type": "ARRAY", "items": {"type": "BOOLEAN"}}),
        (tuple[float, ...], {"type": "ARRAY", "items": {"type": "NUMBER"}}),
    ],
)
def test_gemini_types(annotation, schema):
    assert declared(taking(annotation), "gemini")["properties"]["choice"] == schema


def test_a_bound_that_gemini_lacks_is_still_enforced():
    status, output = run_once(order, {"lines": [{"size": "small", "count": 0}], "to": None}, "gemini")
    assert (status, "lines[0].count" in output["error"]) == ("error", True)


@pytest.mark.parametrize(
    ("annotation", "cause"),
    [
        (Tree, r"choice\.children\[\] .* recursive"),
        (dict[str, int], "choice .* free keys"),
        (tuple[int, str], "choice .* tuple"),
        (Literal[1, 2], "choice .* not strings"),
        (Any, "choice .* untyped"),
        (list, r"choice\[\] .* untyped"),
        (Empty, "choice .* no fields"),
    ],
)
def test_what_gemini_cannot_express_is_refused_by_name(annotation, cause):
    with pytest.raises(turnlog.UnsupportedError, match=cause) as refused:
        Call(["openai", "gemini"], tools=[taking(annotation)])
    assert "pick" in str(refused.value)
    assert "choice" in declared(taking(annotation))["properties"]
