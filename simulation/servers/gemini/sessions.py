"""Resumption handles, and what a session that is resumed with one still knows."""

import math
from dataclasses import dataclass, field

from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.gemini.line import Line, Session
from turnlog.simulation.servers.gemini.schema import Refused
from turnlog.simulation.servers.truth import Item, Json, Response

HANDLE_SECONDS = 2 * 3600


@dataclass(frozen=True)
class _Handle:
    session: Session
    connection: int
    covers: int  # this many entries of that connection's conversation
    issued_at: float


@dataclass
class Sessions:
    """The one part that outlives a connection."""

    line: Line
    handles: dict[str, _Handle] = field(default_factory=dict)

    @move(lambda sessions: sessions.handles, weight=1, fault=True)
    def forget_handles(self) -> None:
        """No handle issued so far will resume its session."""
        self.handles.clear()

    def send_handle(self, covers: int) -> None:
        line, name = self.line, f"handle-{self.line.serial()}"
        self.handles[name] = _Handle(line.session, line.connection, covers, line.now)
        update: Json = {"newHandle": name, "resumable": True}
        if line.setup.resumption and line.setup.resumption.get("transparent"):
            update["lastConsumedClientMessageIndex"] = str(line.received)
        line.send({"sessionResumptionUpdate": update})

    def begin_session(self, *, overlaps: bool) -> list[Item]:
        """Returns what it would take up if asked for a reply. A resumed session never does so by itself."""
        line, model = self.line, self.line.setup.model
        if not (name := (line.setup.resumption or {}).get("handle")):
            lifetime = math.inf if line.setup.compresses else line.variant.session_lifetime
            line.session = Session(line.connection, line.now + lifetime)
            return []
        if overlaps and line.variant.refuses_overlapping_resume:
            line.note("F10")
            raise Refused("Internal error encountered.", 1011)
        handle = self.handles.get(name)
        if not handle or line.now >= min(handle.issued_at + HANDLE_SECONDS, handle.session.ends_at):
            raise Refused("BidiGenerateContent session not found", 1008, knowable=False)
        line.session = session = handle.session
        if line.variant.resumes_past_handle if model.resumes_past_handle is None else model.resumes_past_handle:
            kept = line.truth.conversations[session.connection]
        else:
            kept = line.truth.conversations[handle.connection][: handle.covers]
        forgotten = session.seeded_functions if model.function_history == "forgotten_on_resume" else set()
        line.conversation.extend(entry for entry in kept if entry not in forgotten)
        if not model.stuck_on_open_call:
            session.open_calls.clear()
        session.connection, session.stale_calls = line.connection, list(session.open_calls)
        return left_unanswered(line.conversation)


def left_unanswered(conversation: list[Item | Response]) -> list[Item]:
    waiting: list[Item] = []
    for entry in conversation:
        if isinstance(entry, Response):
            if entry.final and entry.status != "lost" and (entry.status != "cancelled" or entry.words):
                waiting = [item for item in waiting if item not in entry.answers]
        elif entry.kind in ("assistant", "tool_call"):
            waiting = []
        elif entry.kind != "image":
            waiting.append(entry)
    return waiting
