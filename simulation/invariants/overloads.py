"""An overload is waited out: not for ever, not in haste, and on the next model if there is one."""

import re

import turnlog
from turnlog.simulation.invariants.evidence import ACKNOWLEDGING, ROUNDING_SECONDS, Observed, demand, read

ev = turnlog.events
_TRIES = 4
_FIRST_WAIT_SECONDS = 0.5


def hidden(call: Observed) -> None:
    """It reaches the app only once it has lasted, or if the caller has heard part of the reply."""
    failed = [response for response in call.truth.responses if response.status == "failed" and read(response.ended)]
    has_fallback = len(call.models) > 1 and len({*call.world.providers}) == 1 and not call.world.unavailable
    could_be_hidden = len(failed) + len(call.truth.turned_down) < _TRIES or (has_fallback and not call.app.steers)
    could_be_hidden &= not any(response.words or response.audio or response.calls for response in failed)
    for reply in call.app.replies if could_be_hidden and not call.settings.keys() & {"call_id", "profile"} else ():
        is_overload = reply.status in ("failed", "refused") and reply.error and "rate_limit" in reply.error.code
        may_fail = not is_overload or call.app.interruptions or re.search(r"in \d+m\d", str(reply.error))  # minutes
        demand(may_fail or call.app.flagged, "reply.retry", f"{reply} was not asked for again")


def paced(call: Observed) -> None:
    """Each wait is twice the one before, or as long as the provider has asked for."""
    if "profile" in call.settings or not {*call.world.providers} <= {*ACKNOWLEDGING}:
        return
    in_a_row, may_ask_at = 0, 0.0
    for record in call.app.records:
        match record.event:
            case ev.RequestLapsed(reason=reason) if "rate_limit" in reason:
                said = (str(frame.payload) for at, frame in call.world.reads if abs(at - record.at) < ROUNDING_SECONDS)
                hints = [re.search(r"again in ([\d.]+)s", each) for each in said if "rate_limit_exceeded" in each]
                hint = min((float(found[1]) if found else 0 for found in hints), default=0)
                in_a_row, may_ask_at = in_a_row + 1, record.at + max(hint, _FIRST_WAIT_SECONDS * 2**in_a_row)
                demand(in_a_row < _TRIES, "reply.retry", f"{record} is one try too many")
            case ev.ReplyRequested() if not call.push_to_talk:  # on xAI a commit is its own request
                demand(record.at > may_ask_at - ROUNDING_SECONDS, "reply.retry", f"{record} is too soon")
            case ev.ConnectionDropped():
                in_a_row, may_ask_at = 0, 0
            case ev.ResponseEnded(final=True) | ev.ResponseEnded(error=None) | ev.ReplyGivenUp(status="refused"):
                in_a_row = 0
