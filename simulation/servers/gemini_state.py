"""What a simulated Gemini Live server keeps in mind.

A *turn* is all that one `turnComplete` closes. It holds one generation, or several with blocking calls between them.
A *session* is a conversation that handles carry from one connection to the next.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from turnlog.simulation.servers.truth import Call, Item, Response

# generating -> calling (it waits for results) -> answerable (they are in) -> generating
# generating -> spent (no more output; `generationComplete` is owed) -> playing (`turnComplete` is owed)
Phase = Literal["generating", "calling", "answerable", "spent", "playing"]


@dataclass(eq=False)
class Batch:
    """The calls of one generation that are answered together."""

    response: Response
    blocking: bool
    results: list[Item] = field(default_factory=list)  # in, but not yet put to the model
    interrupts: bool = False


@dataclass(eq=False)
class Turn:
    start: int  # the length of the conversation when it began
    response: Response  # the latest generation
    phase: Phase = "generating"
    visible: bool = False  # some generation of it has had output
    hinted: bool = False
    thought_tokens: int = 0
    awaited: Batch | None = None


@dataclass(eq=False)
class Utterance:
    item: Item
    pieces: deque[str]  # of the transcript, still to be sent
    talked_over: Response | None = None
    joined: bool = False
    transcript: str = ""


@dataclass(eq=False)
class Session:
    connection: int  # the latest
    ends_at: float = math.inf
    calls: dict[str, Call] = field(default_factory=dict)  # all that it issued
    open_calls: dict[str, Batch] = field(default_factory=dict)
    seeded_functions: set[Item] = field(default_factory=set)


@dataclass(frozen=True)
class Handle:
    session: Session
    connection: int
    covers: int  # this many entries of that connection's conversation
    issued_at: float


@dataclass
class Floor:
    """Who is talking on one connection, and who is waiting to. A drop loses all of it."""

    turn: Turn | None = None
    due: deque[list[Item]] = field(default_factory=deque)  # the prompt of each generation that is owed
    unanswered: list[Item] = field(default_factory=list)  # waits for the user to ask for a reply
    cancelled_calls: list[Call] = field(default_factory=list)  # the model may make these again
    stale_calls: dict[str, Call] = field(default_factory=dict)  # were open when a resumed session dropped
    taking_history: bool = False

    speaking: Utterance | None = None
    transcribing: deque[Utterance] = field(default_factory=deque)
    activity_open: bool = False  # push-to-talk
    heard_audio: bool = False  # since the last spoken turn, or the start of manual activity
    audio_seconds: float = 0.0
    last_video: tuple[Item, float] | None = None  # and when it came
    missed_video: Item | None = None
