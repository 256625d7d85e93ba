"""Tools are plain typed functions. Their schema and the validation of their arguments come from msgspec."""

import copy
import functools
import inspect
import re
import sys
import types
import typing
from collections.abc import Callable, Hashable, Iterable
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Annotated, Any, TypedDict, Unpack, overload

import msgspec

from turnlog._config.settings import Positive, checked
from turnlog._tools import schemas
from turnlog.core.errors import ConfigError
from turnlog.core.log.values import Json, ToolSpec


@dataclass(frozen=True)
class Tool:
    """A function with settings. `turnlog.tool` makes one, and it can still be called as the function."""

    function: Callable[..., Any]
    _: KW_ONLY
    name: str | None = None
    description: str | None = None
    timeout: float = 30
    idempotent: bool = False  # safe to run again after a crash
    approval: bool = False  # each call waits for `session.approve`
    approval_timeout: float = 120
    background: bool = False  # a model that would wait in silence may talk on
    parameters: Json | None = field(default=None, hash=False)  # a JSON Schema, in place of the function's own types

    def __post_init__(self) -> None:
        checked("A tool's name", self.name, str | None)
        checked("A tool's description", self.description, str | None)
        checked("A tool's timeout", self.timeout, Positive)
        checked("A tool's approval_timeout", self.approval_timeout, Positive)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Tool":
        """So that a method can be decorated."""
        if instance is None or not inspect.isfunction(self.function):
            return self
        return replace(self, function=types.MethodType(self.function, instance))


class Settings(TypedDict, total=False):
    name: str | None
    description: str | None
    timeout: float
    idempotent: bool
    approval: bool
    approval_timeout: float
    background: bool
    parameters: Json | None


@overload
def tool(function: Callable[..., Any], /, **settings: Unpack[Settings]) -> Tool: ...
@overload
def tool(**settings: Unpack[Settings]) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(function: Callable[..., Any] | None = None, /, **settings: Unpack[Settings]) -> Tool | Callable[..., Tool]:
    """`Tool` as a decorator: `@turnlog.tool(approval=True)`."""
    return functools.partial(Tool, **settings) if function is None else Tool(function, **settings)


class BoundTool:
    def __init__(self, tool: Tool) -> None:
        self.tool = tool
        inner = tool.function.func if isinstance(tool.function, functools.partial) else tool.function
        name = tool.name or getattr(inner, "__name__", "")
        if not callable(inner) or not re.fullmatch(r"[A-Za-z_][\w-]{0,63}", name, re.ASCII):
            # Not its repr: that of an MCP client, say, has its server's environment.
            what = repr(name) if name else f"An object of type {type(inner).__name__}"
            raise ConfigError(
                f"{what} cannot be a tool. It must be a function with a name of up to 64 letters, digits, "
                "_ and -; turnlog.tool(function, name=...) gives it one."
            )
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise ConfigError(f"The tool {name} is a generator. A tool returns one result.")
        try:
            if tool.parameters is None:
                self._arguments = _arguments_type(tool.function, inner)
                parameters = schemas.of_struct(self._arguments)
            else:
                parameters = schemas.of_dict(tool.parameters)
                self._validate = schemas.validator(parameters)
        except (TypeError, NameError, ValueError) as error:
            raise ConfigError(f"The parameters of the tool {name} have no JSON schema: {error}") from None
        if tool.parameters is not None and (misfit := _misfit(tool.function, parameters.get("properties", ()))):
            raise ConfigError(f"The function of the tool {name} does not fit its parameters=: {misfit}.")
        description = tool.description or inspect.getdoc(inner) or ""
        self.spec = ToolSpec(name, description, parameters, tool.background or tool.approval)

    def bind(self, arguments: Json) -> Callable[[], Any]:
        """Raises if they are not valid. Not strict, since some models write 5 as "5" or 5.0."""
        if self.tool.parameters is not None:
            self._validate(arguments)
            if misfit := _misfit(self.tool.function, arguments):  # a schema allows more names unless it says otherwise
                raise msgspec.ValidationError(misfit)
            return functools.partial(self.tool.function, **copy.deepcopy(arguments))  # history has the original
        parsed = msgspec.convert(arguments, self._arguments, strict=False, dec_hook=schemas.from_json)
        return functools.partial(self.tool.function, **msgspec.structs.asdict(parsed))


def bind_tools(tools: Iterable[Tool | Callable[..., Any]]) -> dict[str, BoundTool]:
    if not isinstance(tools, Iterable) or isinstance(tools, str):
        raise ConfigError("tools= takes a list of functions.")
    by_name: dict[str, BoundTool] = {}
    for given in tools:
        bound = BoundTool(given if isinstance(given, Tool) else Tool(given))
        if by_name.setdefault(bound.spec.name, bound) is not bound:
            raise ConfigError(f"Two tools are named {bound.spec.name}.")
    return by_name


def _already_given(function: Callable[..., Any]) -> Json:
    return function.keywords if isinstance(function, functools.partial) else {}


def _misfit(function: Callable[..., Any], names: Iterable[str]) -> str | None:
    """Why the model may not pass these. What a partial has bound, such as who is calling, is not the model's to set."""
    if taken := next((name for name in names if name in _already_given(function)), None):
        return f"{taken!r} is set by the app"
    try:
        inspect.signature(function).bind_partial(**dict.fromkeys(names))
    except TypeError as error:
        return str(error)
    return None


def _arguments_type(function: Callable[..., Any], inner: Callable[..., Any]) -> type[msgspec.Struct]:
    fields: list[Any] = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"{parameter} cannot be passed by name")
        if name not in _already_given(function):
            fields.append((name, _type_of(parameter, inner), _default_of(parameter)))
    return msgspec.defstruct("ToolArguments", fields, kw_only=True, forbid_unknown_fields=True)


def _type_of(parameter: inspect.Parameter, function: Callable[..., Any]) -> Any:
    """Only the model's parameters are resolved: the others may name types that exist only for a type checker."""
    if parameter.annotation is parameter.empty:
        return Any
    function = inspect.unwrap(function)
    names = getattr(function, "__globals__", None) or getattr(sys.modules.get(function.__module__), "__dict__", {})
    holder = types.SimpleNamespace(__annotations__={"hint": parameter.annotation})
    hint = typing.get_type_hints(holder, names, include_extras=True)["hint"]
    notes = [note for note in getattr(hint, "__metadata__", ()) if isinstance(note, str)]
    return Annotated[hint, msgspec.Meta(description=" ".join(notes))] if notes else hint


def _default_of(parameter: inspect.Parameter) -> Any:
    if parameter.default is parameter.empty:
        return msgspec.field()
    if isinstance(parameter.default, Hashable) and not hasattr(parameter.default, "model_dump"):
        return parameter.default
    return msgspec.field(default_factory=lambda: copy.deepcopy(parameter.default))
