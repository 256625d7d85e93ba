"""What really happened in a call, as the simulated providers know it.

Invariants are judged against this record, never against the session's own log. Every fact points at the frame
that tells the client of it, so a checker can ask what the client was able to know, and when.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

Json = dict[str, Any]
ItemKind = Literal["text", "image", "speech", "context", "assistant", "tool_call", "tool_result"]


@dataclass(frozen=True)
class Close:
    code: int
    reason: str = ""


@dataclass(eq=False)
class Frame:
    """Something that a server sent."""

    payload: Json | Close
    read_tick: int | None = None  # set by the network when the client reads it
    read_at: float = math.inf  # likewise, in seconds

    @property
    def read(self) -> bool:
        return self.read_tick is not None


@dataclass(eq=False)
class Item:
    """Something from the caller's side: sent, seeded or spoken. Seeded replies and calls are items too."""

    kind: ItemKind
    text: str  # for speech, all that the user said; for an image, its base64; for a result, the output as JSON text
    connection: int
    sent_tick: int  # when the client wrote the frame that brought it
    call_id: str | None = None
    shown: Frame | None = None  # the first frame that shows that it joined; None if no frame does
    transcripts: list[tuple[Frame, str]] = field(default_factory=list)  # speech: the whole text as of each frame
    refused: Frame | None = None  # the refusal; such an item is in `Truth.refused` and in no conversation
    began: Frame | None = None  # speech that Gemini detects: the frame that marks its start, if any does
    repeated: Frame | None = None  # speech: its whole transcript, sent once more
    awaits_commit: bool = False  # pushed speech that Gemini has begun on; the commit then gives it its `sent_tick`


@dataclass(eq=False)
class Call:
    id: str
    name: str
    arguments: Json
    completed: Frame | None = None  # the frame that makes it safe to run; None if it was cut off or garbled
    voided: Frame | None = None  # the frame that cancels or discards it
    hosted: bool = False  # the provider runs it, and its result is an item that the client did not send
    approved_tick: int | None = None  # when the client wrote its approval of such a call


@dataclass(eq=False)
class Bill:
    frame: Frame
    input_tokens: int
    output_tokens: int


@dataclass(eq=False)
class Response:
    """One generation. A blocking tool round is two of them; so are a backend's work and the speech about it."""

    connection: int
    saw: list[Item]  # every item that it was generated from
    answers: list[Item]  # those that it takes up as its prompt
    id: str | None = None  # if the wire has one
    shown: Frame | None = None  # the first frame that shows that it began
    ended: Frame | None = None  # the first frame that shows that it is over; None where only silence does
    status: Literal["open", "completed", "cancelled", "incomplete", "failed", "lost"] = "open"
    requested: bool = False  # by the client, on a protocol with `response.create`
    instructions: str = ""  # those that its request had, in place of the standing ones
    commentary: str = ""  # what GPT-Live's voice had been given to say, for no delegation
    crossed_by: "Response | None" = None  # what a request that crossed this reply of the server's own has set off
    told_to_stop: bool = False  # a cancel or a barge-in has reached it, though it may take a while to end
    final: bool = True  # False if the provider itself will follow it up: filler speech, a backend's text
    words: list[tuple[Frame, str]] = field(default_factory=list)  # said or written to the caller; not thoughts
    words_before: dict[Item, int] = field(default_factory=dict)  # for a prompt that it took up in mid-speech
    audio: list[tuple[Frame, int]] = field(default_factory=list)  # the milliseconds of voice in each frame
    playbacks: list[Frame] = field(default_factory=list)  # on a sideband, the starts of those that it was a part of
    is_playing: bool = False  # or is queued, there
    truncated_ms: int = 0  # how much of that the provider has taken out of its context again
    calls: list[Call] = field(default_factory=list)
    bills: list[Bill] = field(default_factory=list)  # a repeated frame is not a second bill


@dataclass(eq=False)
class Refusal:
    """A client frame that broke the protocol. Refusals injected as faults are not listed."""

    reason: str
    sent_tick: int
    warning: Frame | None = None  # if it lost a race: the frame that would have told the client
    knowable: bool = True  # False if no frame could have told the client


@dataclass
class Truth:
    """One call, over all its connections and providers."""

    # By connection, in the provider's order. A resumed connection starts with the objects that it restored.
    conversations: list[list[Item | Response]] = field(default_factory=list)
    items: list[Item] = field(default_factory=list)  # in order of joining
    responses: list[Response] = field(default_factory=list)  # in order of starting
    refused: list[Item] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)
    turned_down: dict[Frame, list[Item]] = field(default_factory=dict)  # errors for good requests, and their prompts
    keys: list[tuple[Frame, str]] = field(default_factory=list)  # pressed on a SIP call
    barge_ins: list[Frame] = field(default_factory=list)  # each tells the client that the user cut in, or typed
    seconds: list[tuple[Frame, float]] = field(default_factory=list)  # billed audio time that each frame adds
    triggers: list[str] = field(default_factory=list)  # named situations, each time one came up
    serial: int = 0  # for ids, words and token counts that are unique in the call
    serial_before: int = 0  # the share of it that other calls of the same server have used
