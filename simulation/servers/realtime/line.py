"""What every part of a Realtime server is given: the session's settings, ids, and the way out for frames."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from turnlog.simulation.servers.base import Server
from turnlog.simulation.servers.realtime.rules import Refused
from turnlog.simulation.servers.realtime.shapes import OpenAIShapes
from turnlog.simulation.servers.truth import Frame, Item, Json, Response, Truth


@dataclass(frozen=True)
class Variant:
    """Where a vendor's behaviour is unknown, or varies. The defaults are what the recordings show."""

    lifetime: float = 3600
    echoes_metadata: bool = True
    refusal_names_request: bool = True  # the refusal of a second response echoes the request's `event_id`
    early_cancel_misses: bool = True  # a cancel that comes before `response.created` has no effect
    answers_overlap: bool = False  # speech committed during a response is answered after it
    # Orders that no vendor rules out:
    audio_leads: bool = False  # a piece of audio comes ahead of its words
    closes_in_reverse: bool = False  # the frames that close an item, and the items of a response
    limits_lead: bool = False  # `rate_limits.updated` comes at a response's start, as documented
    cancel_precedes_start: bool = False  # at a barge-in, `response.done` comes before `speech_started`
    slow_cancel: bool = False  # a cancelled response streams on until the server's next step
    transcriber_deployed: bool = True  # on Azure
    # On xAI:
    barge_in_completes: bool = True  # a reply that is talked over ends as `completed`, with no output
    transcribes_cleared: bool = True  # speech that was cleared after it joined still gets its transcript
    cancels_by_id: bool = True  # otherwise a cancel hits whichever response is active
    truncates: bool = True
    closes_on_expiry: bool = False


@dataclass(eq=False)
class Entry:
    """An item as the wire has it, and the facts of `Truth` that it stands for."""

    item: Json  # replaced, never changed: frames already sent hold the old one
    facts: list[Item | Response] = field(default_factory=list)
    audio_ms: int | None = None  # only the model's speech has any

    @property
    def id(self) -> str:
        return str(self.item["id"])


@dataclass
class Stored:
    """What a provider keeps under a conversation's id. Only xAI bills by it, and lets a client return to it."""

    id: str
    chain: list[Entry] = field(default_factory=list)
    used_at: float = 0
    resumable: bool = False
    audio_ms: float = 0
    totals: list[tuple[Frame, int]] = field(default_factory=list)  # the billed seconds so far, as each frame has them


class Line(Server):
    SHAPES: ClassVar[OpenAIShapes] = OpenAIShapes()
    DEFAULTS: ClassVar[Json] = {}  # for its `Variant`

    new_item, join, word, serial, refusal = Server._item, Server._join, Server._word, Server._serial, Server._refusal
    tokens = Server._tokens

    def __init__(self, truth: Truth | None = None, **variant: Any) -> None:
        super().__init__(truth)
        self.variant = Variant(**self.DEFAULTS | variant)
        self.call_id: str | None = None  # set while attached to a WebRTC or SIP call
        self.next_speech: str | None = None  # the words of the next turn that the client commits
        self.was_asked = False

    def begin_session(self, model: str) -> None:
        self.expires_at = self.now + self.variant.lifetime
        self.configure(self.SHAPES.new_session(self.new_id("sess"), model, int(self.expires_at)))
        self.stored = Stored(self.new_id("conv"))
        self.has_spoken = False

    def configure(self, session: Json) -> None:
        self.session, self.settings = session, self.SHAPES.settings(session)

    def new_id(self, prefix: str) -> str:
        return self.SHAPES.id(prefix, self.serial())

    def emit(self, kind: str, **fields: object) -> Frame:
        return self._send(self.SHAPES.event(kind, self.serial(), fields))

    def emit_error(self, kind: str, code: str | None, message: str) -> None:
        self.emit("error", error={"type": kind, "code": code, "message": message, "param": None, "event_id": None})

    def emit_refusal(self, refused: Refused, event_id: object) -> Frame:
        named = event_id if isinstance(event_id, str) else None
        return self.emit("error", error=self.SHAPES.error(refused, named, self.serial()))

    def trigger(self, name: str) -> None:
        self.truth.triggers.append(name)

    def had_read(self, frame: Frame | None) -> bool:
        """Whether the client had read `frame` when it wrote the frame being handled."""
        return frame is not None and frame.read_tick is not None and frame.read_tick <= self.sent_tick
