"""JSON from sources that we do not control."""

import re
from typing import Any, TypeVar

import msgspec

from turnlog.core import limits

T = TypeVar("T")

encode = msgspec.json.Encoder().encode
ANY = msgspec.json.Decoder()

# An escaped backslash or a whole pair is matched first, and kept.
_SURROGATES = re.compile(rb"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f]\w\w", re.IGNORECASE)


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
    note = f" [shortened from {len(data)} bytes]"
    return data[: max(0, most_bytes - len(note))].decode(errors="ignore") + note
