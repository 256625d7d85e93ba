"""What the end of a connection means.

The protocol has no error frame. Whatever is refused closes the socket with 1007 or 1008, but so do faults that strike
healthy calls at random (github.com/googleapis/js-genai/issues/1236). So a code says less than whether the same
settings have worked in this call.
"""

import re

_PASSING = re.compile(
    "aborted|session not found|concurren|overload|capacity|unavailable|too many|try again|has been exhausted",
    re.IGNORECASE,
)
_FOR_GOOD = re.compile("quota|billing|api key", re.IGNORECASE)


def is_passing(reason: str) -> bool:
    """The connection's time was up, or the server is full. Some such reasons name a quota."""
    return bool(_PASSING.search(reason))


def is_about_the_account(reason: str) -> bool:
    return bool(_FOR_GOOD.search(reason)) and not is_passing(reason)


def is_refusal(code: int, reason: str) -> bool:
    """Of something that we sent, as far as the close itself says."""
    return code in (1007, 1008) and not is_passing(reason) and not is_about_the_account(reason)
