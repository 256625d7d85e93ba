"""How a tool's run is told to the model: a status, and an output."""

from typing import Any

import msgspec

from turnlog._tools.schemas import to_json
from turnlog.core import jsontext, limits

Outcome = tuple[str, Any]

ERROR_CHARS = 2000


def failure(status: str, message: str) -> Outcome:
    return status, {"error": message.encode(errors="replace").decode()[:ERROR_CHARS]}


def delivered(result: Any) -> Outcome:
    """The result as a replay will read it. If it cannot be sent, the model must still learn that the tool ran."""
    try:
        encoded = msgspec.json.encode(result, enc_hook=to_json)
        if len(encoded) > limits.TEXT_CHARS:
            raise ValueError(f"it is over {limits.TEXT_CHARS} bytes")
        value = jsontext.decode(jsontext.ANY, encoded)
        if jsontext.too_deep(value):
            raise ValueError(f"it is nested more than {limits.NESTING} deep")
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        return failure("error", f"The tool ran, but its result cannot be sent: {error}.")
    return "ok", value
