"""What an error or a close means. Servers agree on few codes, so some are known by their words."""

import re

from turnlog.adapters import common
from turnlog.core.adapter import Ending
from turnlog.core.log.values import Problem

_SESSION_OVER = {"session_expired", "max_duration", "timeout", "session_output_overflow"}
_BUSY = ("conversation_already_has_active_response", "function_call_output_pending")
_BAD_SETUP_CLOSES = (3000, 4000, 4004)
_TOO_LATE = re.compile(
    "response_cancel|no active response|truncat|audio_end_ms|unsupported_content_type|shorter|item_delete"
)
_HINT = re.compile(r"(?:try again|retry) (?:in|after) ((?:\d+(?:\.\d+)? ?[a-z]+ ?)+)")
_SECONDS_IN = {"ms": 0.001, "mil": 0.001, "m": 60, "min": 60, "h": 3600, "hou": 3600, "d": 86400, "day": 86400}


def ending_of_error(error: common.WireError, *, ready: bool) -> Ending | None:
    """`None` if the connection is still of use. Any error ends a handshake."""
    if error.fatal or not (ready or error.passing):
        return Ending("provider_error", error.problem, "give_up")
    if not ready or {error.code, error.type} & _SESSION_OVER:
        return Ending("provider_error", error.problem, retry_after=hinted_seconds(error.problem))
    return None


def ending_of_close(code: int, reason: str, *, setup_accepted: bool, attached: bool) -> Ending:
    error = Problem(f"close_{code}", reason or "the provider closed the connection")
    refuses_setup = code in (1007, 1008) and not setup_accepted and not common.names_overload(reason)
    if common.names_fatal_error(reason) or code in _BAD_SETUP_CLOSES or refuses_setup:
        return Ending("provider_error", error, "give_up", code)
    if code in (1000, 1001) and attached:
        return Ending("closed", None, "hang_up", code)
    return Ending("read_failed" if code == 1006 else "closed", error, "redial", code, hinted_seconds(error))


def is_busy(error: Problem) -> bool:
    """A request came at the wrong moment. xAI says so only in the message."""
    return error.code in _BUSY or "already has an active response" in error.message.lower()


def is_too_late(error: common.WireError) -> bool:
    """A cancel, a truncate or a delete found nothing left to stop, which does no harm."""
    return bool(_TOO_LATE.search(f"{error.code} {error.param} {error.message}".lower()))


def hinted_seconds(error: Problem) -> float:
    """A rate limit gives its wait only in prose, such as "Please try again in 1m26.4s"."""
    hint = _HINT.search(error.message.lower())
    amounts = re.findall(r"([\d.]+) ?([a-z]+)", hint[1]) if hint else []
    return sum(float(amount) * _SECONDS_IN.get(unit[:3], 1) for amount, unit in amounts)
