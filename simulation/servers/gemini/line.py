"""What every part of a Gemini Live server is given: the setup, the session, and the way out for frames."""

import math
from dataclasses import dataclass, field
from typing import Any

from turnlog.simulation.servers.base import Server
from turnlog.simulation.servers.gemini.setup import Setup
from turnlog.simulation.servers.truth import Call, Frame, Item, Json, Response, Truth

_CLOSE_REASON_BYTES = 123  # all that a WebSocket close frame holds


@dataclass(frozen=True)
class Variant:
    """Where Gemini's behaviour is unknown, or varies."""

    lifetime: float = 600  # of a connection, in seconds
    session_lifetime: float = 900  # over all its connections, without context compression
    answer_per_result: bool = False  # of a non-blocking batch; otherwise one answer follows the last
    # A turn that is cut before any output gets its own `interrupted` and `turnComplete`, and each queued typed turn
    # its own reply. Otherwise it merges into the next without a trace.
    every_turn_completes: bool = True
    context_interrupts: bool = False  # content without `turnComplete` cuts a reply too, where typed turns do
    barge_in_spares_calls: bool = True  # speech cancels only the blocking calls
    resumes_past_handle: bool = True  # on 3.1, a resumed session knows what came after its handle
    refuses_history: bool = False  # with 1007, even if `historyConfig` announced it
    refuses_overlapping_resume: bool = False  # with 1011, if the earlier socket was still open
    refuses_input_during_call: bool = False  # with 1008, on `realtimeInput` while a blocking call is open


@dataclass(eq=False)
class Batch:
    """The calls of one generation that are answered together."""

    response: Response
    blocking: bool
    results: list[Item] = field(default_factory=list)  # in, but not yet put to the model
    interrupts: bool = False


@dataclass(eq=False)
class Session:
    """A conversation that handles carry from one connection to the next."""

    connection: int  # the latest
    ends_at: float = math.inf
    calls: dict[str, Call] = field(default_factory=dict)  # all that it issued
    open_calls: dict[str, Batch] = field(default_factory=dict)
    stale_calls: list[str] = field(default_factory=list)  # were open when it dropped, and it is stuck on them
    seeded_functions: set[Item] = field(default_factory=set)


class Line(Server):
    new_item, join, respond = Server._item, Server._join, Server._respond
    word, serial, tokens, refusal = Server._word, Server._serial, Server._tokens, Server._refusal

    def __init__(self, truth: Truth | None = None, **variant: Any) -> None:
        super().__init__(truth)
        self.variant = Variant(**variant)
        self.setup = Setup()
        self.session = Session(self.connection)
        self.received = 0  # frames since `setup`
        self.next_speech: str | None = None  # push-to-talk: what the next activity is heard as

    def send(self, payload: Json) -> Frame:
        return self._send(payload)

    def close(self, code: int, reason: str) -> None:
        self._close(code, reason.encode()[:_CLOSE_REASON_BYTES].decode(errors="ignore"))

    def note(self, trigger: str, happened: object = True) -> None:
        if happened:
            self.truth.triggers.append(trigger)

    def was_read(self, frame: Frame | None) -> bool:
        """Whether the client had read `frame` when it wrote the one in hand."""
        return frame is not None and frame.read_tick is not None and frame.read_tick <= self.sent_tick
