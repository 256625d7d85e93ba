"""What went wrong in a call, for the top of its page."""

from collections.abc import Iterable

from turnlog.core.log import events as ev
from turnlog.core.log.values import Json
from turnlog.projections import spans as sp
from turnlog.projections.debts import Debt

_BAD_REPLIES = ("failed", "refused", "blocked", "lost", "timed_out")


def troubles(spans: Iterable[sp.Span]) -> list[Json]:
    """Each kind once, with its first occurrence and how many there were."""
    found: dict[str, Json] = {}
    for span in sorted(spans, key=lambda span: span.seq):
        if what := _trouble(span):
            found.setdefault(what, {"what": what, "seq": span.seq, "count": 0})["count"] += 1
    return list(found.values())


def _trouble(span: sp.Span) -> str | None:
    status = span.status.replace("_", " ")
    match span:
        case sp.Outage(id="crash"):
            return "the process crashed"
        case sp.Outage() if not span.is_planned:
            return "the connection dropped" + (", and did not come back" if span.status else "")
        case sp.Connection(cause=ev.ConnectionDropped(reason="dial_failed", error=error)):
            return "a dial failed" + (f" ({error.code})" if error and error.code != "dial_failed" else "")
        case sp.Call(status="error" | "timed_out" | "unknown" | "blocked"):
            return f"tool {span.name}: {'outcome unknown' if status == 'unknown' else status}"
        case Debt(reply=reply) if reply and reply.status in _BAD_REPLIES:
            return f"reply {status} ({reply.error.code})" if reply.error else f"reply {status}"
    return None
