"""What follows a response that failed for an overload or a rate limit: a bounded backoff, and then the next model."""

import math
from typing import Any

from turnlog.adapters import common
from turnlog.core.adapter import Adapter, Ending, Failed
from turnlog.core.log.values import Problem

FIRST_WAIT_SECONDS = 0.5
LONGEST_WAIT_SECONDS = 8  # a caller does not hold the line for a daily limit


def may_pass(error: Problem) -> bool:
    return common.names_overload(str(error)) and not common.names_fatal_error(error.code)


class Overloads:
    def __init__(self, port: Adapter[Any]) -> None:
        self._port = port
        self.in_a_row = 0

    def wait_after(self, error: Problem, hinted_seconds: float = 0) -> float | None:
        """When to ask again: after this long, of the next model if that is infinite, or never."""
        port = self._port
        if not may_pass(error):
            return None
        if self.in_a_row < port.profile.overload_retries and hinted_seconds <= LONGEST_WAIT_SECONDS:
            self.in_a_row += 1
            return max(hinted_seconds, min(FIRST_WAIT_SECONDS * 2.0 ** min(self.in_a_row - 1, 8), LONGEST_WAIT_SECONDS))
        self.in_a_row = 0
        if port.setup.fallbacks and not port.setup.call_id:
            port.emit(Failed(Ending("provider_error", error, "give_up")))
            return math.inf
        return None
