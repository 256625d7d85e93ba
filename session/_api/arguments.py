"""Checks on what the app gives to a session's methods. Each raises before anything is logged."""

import math
from collections.abc import Sequence

from turnlog._config.settings import Image
from turnlog.core import limits
from turnlog.core.engine.keypad import KEYS, MOST_KEYS
from turnlog.core.errors import LimitError, UsageError


def position(name: str, value: float | None) -> int | None:
    return None if value is None else int(amount(name, value))


def amount(name: str, value: float) -> float:
    if not (isinstance(value, int | float) and 0 <= value < math.inf):
        raise UsageError(f"{name} must be zero or more, not {value!r}.")
    return value


def text(value: str) -> str:
    if len(value) > limits.TEXT_CHARS:
        raise LimitError(f"The text has {len(value)} characters; the limit is {limits.TEXT_CHARS}.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"The text is not valid Unicode: it has a lone surrogate at position {error.start}.") from None
    return value


def words(name: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise UsageError(f"{name} must be a string that is not blank.")
    return text(value)


def message(content: str | Image | Sequence[str | Image], role: str) -> tuple[str, list[Image]]:
    parts = content if isinstance(content, list | tuple) else [content]
    if role not in ("user", "system"):
        raise UsageError(f"role= is 'user' or 'system', not {role!r}. For the assistant's words, use say().")
    if wrong := [part for part in parts if not isinstance(part, str | Image)]:
        raise UsageError(f"send() takes text or a turnlog.Image, not {type(wrong[0]).__name__}.")
    joined = text("\n".join(part for part in parts if isinstance(part, str)))
    images = [part for part in parts if isinstance(part, Image)]
    if not joined.strip() and not images:
        raise UsageError("There is nothing to send. To ask for a reply without a message, use request_reply().")
    if images and role == "system":
        raise UsageError("A system message is text alone.")
    if sum(len(image.data) for image in images) > limits.IMAGE_BYTES:
        raise LimitError(f"The images of one message may have {limits.IMAGE_BYTES} bytes in all.")
    return joined, images


def keys(value: object) -> str:
    """No message repeats them, since they may be a PIN."""
    if not isinstance(value, str) or not 0 < len(value) <= MOST_KEYS:
        raise UsageError(f"send_keys() takes a string of 1 to {MOST_KEYS} keys, such as '1234#'.")
    if unknown := next((key for key in value.upper() if key not in KEYS), None):
        raise UsageError(f"{unknown!r} is not a key. The keys are 0 to 9, *, # and A to D.")
    return value.upper()
