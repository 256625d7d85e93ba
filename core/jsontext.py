"""JSON from sources that we do not control."""

import functools
import math
import re
from collections.abc import Container, Iterator
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

import msgspec

from turnlog.core import limits

T = TypeVar("T")

encode = msgspec.json.Encoder().encode
ANY = msgspec.json.Decoder()
_fields = functools.cache(msgspec.structs.fields)

# An escaped backslash or a whole pair is matched first, and kept.
_SURROGATES = re.compile(rb"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f]\w\w", re.IGNORECASE)
_SHORTENED = " [shortened from "


class Malformed(ValueError):
    """Not JSON, or not of the expected shape."""


def decode(decoder: msgspec.json.Decoder[T], data: bytes) -> T:
    try:
        return decoder.decode(data)
    except (ValueError, msgspec.DecodeError) as error:
        # Servers that slice text by UTF-16 units send half an emoji, which must not cost the frame.
        mended = _SURROGATES.sub(lambda match: match[1] or rb"\ufffd", data)
        if mended == data:
            raise Malformed(str(error)) from None
        return decode(decoder, mended)
    except RecursionError:
        raise Malformed("nested too deeply") from None


def decode_loosely(decoder: msgspec.json.Decoder[T], data: bytes, spare_keys: Container[str]) -> tuple[T, list[Any]]:
    """Null counts as absent, and a number may be a string or end in `.0`.

    What does not fit even so is `Malformed`, except under `spare_keys`: there it is left out, and returned beside.
    """
    if len(data) > limits.MIB:
        raise Malformed("too long to be read a value at a time")
    left_out: list[Any] = []

    def reading(value: Any, shape: Any, is_spare: bool) -> Iterator[Any]:
        for kind in get_args(shape) if isinstance(shape, UnionType) else [shape]:
            if isinstance(value, list) and get_origin(kind) is list:
                value = [read for member in value for read in reading(member, get_args(kind)[0], is_spare)]
            elif isinstance(value, dict) and isinstance(kind, type) and issubclass(kind, msgspec.Struct):
                given = [(field.encode_name, field.type) for field in _fields(kind) if field.encode_name in value]
                value = {
                    key: read for key, of in given for read in reading(value[key], of, is_spare or key in spare_keys)
                }
        if value is None:
            return
        try:
            read = msgspec.convert(value, shape, strict=False)
            if isinstance(read, float) and not math.isfinite(read):
                raise msgspec.ValidationError("Expected a finite number")
            yield read
        except msgspec.ValidationError as error:
            if not is_spare:
                raise Malformed(str(error)) from None
            left_out.append(value)

    for whole in reading(decode(ANY, data), decoder.type, False):
        return whole, left_out
    raise Malformed("Expected `object`, got `null`")


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(limits.NESTING + 1):
        containers = [v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list | tuple)]
        if not containers:
            return False
        level = [member for container in containers for member in container]
    return True


def as_text(value: Any) -> str:
    """A tool's output as providers want it: a string as it is, anything else as JSON."""
    return value if isinstance(value, str) else encode(value).decode()


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in changes.items():
        both_objects = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both_objects else value
    return result


def shortened(text: str, most_bytes: int) -> str:
    """`text`, or its beginning and a note that tells the model that the rest is missing."""
    data = text.encode()
    if len(data) <= most_bytes:
        return text
    note = f"{_SHORTENED}{len(data)} bytes]"
    return data[: max(0, most_bytes - len(note))].decode(errors="ignore") + note


def have_one_source(one: str, other: str) -> bool:
    """Whether both could be what `shortened` gave for the same text."""
    if _SHORTENED not in one and _SHORTENED not in other:
        return one == other

    def parted(text: str) -> tuple[str, str]:
        start, note, size = text.rpartition(_SHORTENED)
        return (start, size) if note else (text, f"{len(text.encode())} bytes]")

    (start, size), (other_start, other_size) = parted(one), parted(other)
    return size == other_size and (start.startswith(other_start) or other_start.startswith(start))
