"""The stretches of time that a call is made of. `timeline.py` finds them in a log."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from turnlog.core.log import events as ev
from turnlog.core.log.values import Content, Json, Problem, Setup


@dataclass
class Span:
    id: str
    seq: int  # the record that began it
    start: float
    end: float  # while it is open, the latest time at which it is known to have gone on
    status: str = ""  # `open` if the log ended first

    @property
    def seconds(self) -> float:
        return round(self.end - self.start, 4)


@dataclass(kw_only=True)
class Input(Span):
    content: Content
    respond: bool


@dataclass
class Speech(Span):
    """Where the provider gives no end of speech, the last piece of transcript is the nearest thing."""

    over: bool = False
    has_words: bool = False
    transcribed: bool = False
    stopped_at: float | None = None  # by the provider's own word


@dataclass
class Wait(Span):
    """From the end of speech, or from a send, to the first audio (or text) that answers it."""

    inferred: bool = False


@dataclass
class Playback(Span):
    """Audio of a response that played without a break.

    It is in the timeline's `done` from its start, since any later record can move it or shorten it. Its status is
    `cut`, or `stopped` if its process may have gone before it had played.
    """

    from_ms: int = 0  # where in the response's audio it begins
    earlier: "Playback | None" = field(default=None, repr=False, compare=False)  # its response's, before the break
    behind: "Playback | None" = field(default=None, repr=False, compare=False)  # what the listener was given next
    unheard: Span | None = None
    cut_at: float | None = None  # later than its end if the listener lags behind

    @property
    def pieces(self) -> "list[Playback]":
        """All of its response's audio up to here, in order."""
        pieces = [self]
        while earlier := pieces[-1].earlier:
            pieces.append(earlier)
        return pieces[::-1]


@dataclass(kw_only=True)
class Response(Span):
    started: ev.ResponseStarted
    setup: Setup
    asked_at: float
    first_chunk_at: float | None = None
    output_at: float | None = None  # of its first piece of text, audio or arguments; reasoning is none
    text: Span | None = None  # from its first piece to its last
    withheld: bool = False  # its audio waits for a guardrail's verdict, or behind audio that does
    playback: Playback | None = None  # its latest
    cut: bool = False
    calls: list[str] = field(default_factory=list)
    last_tool: str = ""
    waits: dict[str, Wait] | None = None  # each prompt's, as they stood when there first was something to give
    ended: ev.ResponseEnded | None = None


@dataclass
class Call(Span):
    name: str = "tool"
    arguments: Json | None = None
    steps: list[Span] = field(default_factory=list)  # each is an `approval` or a `run`; a crash can repeat a run
    result: ev.ToolFinished | None = None

    @property
    def runs(self) -> list[Span]:
        return [step for step in self.steps if step.id == "run"]


@dataclass
class Connection(Span):
    """Its id is the model. Its status is `connecting`, `down` or `failed` unless it was up."""

    cause: ev.ConnectionOpened | ev.ConnectionDropped | Problem | None = None
    works: bool = False
    over: bool = False


class Outage(Span):
    """From a drop until the next connection was ready, over any failed dials. Its id is the drop's reason.

    Its status is `open` if no connection came. After a crash it starts at the last record of the process that stopped.
    """

    @property
    def is_planned(self) -> bool:
        return self.id in ("rollover", "suspended")


S = TypeVar("S", bound=Span)


def only(kind: type[S], spans: Iterable[Span]) -> list[S]:
    return [span for span in spans if isinstance(span, kind)]
