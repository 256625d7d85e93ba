"""The events and fields that our adapters and the vendors' SDKs declare, read from their own classes."""

import ast
import functools
import importlib
import inspect
import re
import textwrap
import typing
from collections.abc import Iterator
from typing import Any

import msgspec

from turnlog.simulation.drift.shapes import Path, is_variant

Field = tuple[type, str]


def _classes(annotation: Any) -> Iterator[type]:
    """The structs and models in an annotation, through unions and lists. A mapping's keys are not fields."""
    if typing.get_origin(annotation) is not dict:
        for argument in typing.get_args(annotation):
            yield from _classes(argument)
    if isinstance(annotation, type) and (
        hasattr(annotation, "__struct_fields__") or hasattr(annotation, "model_fields")
    ):
        yield annotation


@functools.cache
def _fields(shape: Any) -> dict[str, Any]:
    """Annotations by the name on the wire, of a msgspec struct or a pydantic model."""
    if issubclass(shape, msgspec.Struct):
        return {field.encode_name: field.type for field in msgspec.structs.fields(shape)}
    shape.model_rebuild(raise_errors=False)
    return {field.alias or name: field.annotation for name, field in shape.model_fields.items()}


class Declared:
    def __init__(self, events: dict[str, Any]) -> None:
        self.events = events  # the annotation of each one's body

    def __contains__(self, path: Path) -> bool:
        return bool(self.fields_at(path))

    def fields_at(self, path: Path) -> set[Field]:
        """The declarations that a path ends in. That of an event itself is `(object, name)`."""
        if path[0] not in self.events:
            return set()
        found: dict[Field, Any] = {(object, path[0]): self.events[path[0]]}
        for key in (step for step in path[1:] if not is_variant(step)):
            shapes = [shape for annotation in found.values() for shape in _classes(annotation)]
            found = {(shape, key): _fields(shape)[key] for shape in shapes if key in _fields(shape)}
        return set(found)

    def paths(self) -> Iterator[Path]:
        def below(path: Path, annotation: Any, within: tuple[type, ...]) -> Iterator[Path]:
            yield path
            for shape in set(_classes(annotation)) - set(within):
                for key, member in _fields(shape).items():
                    yield from below((*path, key), member, (*within, shape))

        for name, annotation in self.events.items():
            yield from below((name,), annotation, ())


def _by_type(union: Any, prefix: str = "") -> dict[str, Any]:
    return {prefix + name: shape for shape in _classes(union) for name in typing.get_args(_fields(shape)["type"])}


def _by_member(frame: type) -> dict[str, Any]:
    members = dict(_fields(frame))
    [content] = _classes(members.pop("serverContent"))
    return members | {f"serverContent/{key}": member for key, member in _fields(content).items()}


def _load(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def read_by_adapter(protocol: str) -> Declared:
    """The frames that an adapter routes somewhere, and the fields that it decodes them into."""
    package = f"turnlog.adapters.{protocol}"
    frame = _load(f"{package}.wire", "Frame")
    if protocol == "gemini":
        return Declared(_by_member(frame))
    if protocol == "realtime":
        return Declared(dict.fromkeys(_load(f"{package}.adapter", "_ROUTES"), frame))
    own = _events_named_in(_load(package, "ADAPTER").receive)
    backend = (f"response.event/{name}" for name in _events_named_in(importlib.import_module(f"{package}.backend")))
    return Declared(dict.fromkeys(own, frame) | dict.fromkeys(backend, _load(f"{package}.wire", "BackendEvent")))


def _events_named_in(code: Any) -> list[str]:
    """GPT-Live's adapter routes by `match` and `if`, so its source is its table. Frames that it writes are left out."""
    nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(code)))))
    written = {value for node in nodes if isinstance(node, ast.Dict) for value in node.values}
    texts = (str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in written)
    return [text for text in texts if re.fullmatch(r"error|(session|response)\.[a-z_.]+", text)]


SDKS = {"realtime": "openai", "live": "openai", "gemini": "google-genai"}


def declared_by_sdk(protocol: str) -> Declared | None:
    """None if the SDK is not installed, or is too old to know the protocol."""
    try:
        if protocol == "gemini":
            return Declared(_by_member(_load("google.genai.types", "LiveServerMessage")))
        if protocol == "realtime":
            return Declared(_by_type(_load("openai.types.realtime", "RealtimeServerEvent")))
        backend = _by_type(_load("openai.types.responses", "ResponseStreamEvent"), "response.event/")
        return Declared(_by_type(_load("openai.types.live", "ServerEvent")) | backend)
    except (ImportError, AttributeError):
        return None
