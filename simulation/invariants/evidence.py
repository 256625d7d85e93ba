"""What the checkers share: violations, the list of exemptions, and ways to read the servers' truth.

Every word in an explored call is unique (`t3x` typed, `s4x` spoken, `w5x` the model's, `k6x` a tool's key, `r7x` its
result), so history is matched with the truth by content and not by any id that the session made.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import turnlog
from turnlog.projections.silences import Stretch
from turnlog.projections.state import State
from turnlog.simulation.providers import PROVIDERS
from turnlog.simulation.servers.realtime.server import RealtimeServer
from turnlog.simulation.servers.truth import Call, Frame, Item, Response
from turnlog.simulation.world.app import NO_TIMEOUT, App
from turnlog.stores import Store

# Each applies only where the truth shows that the wire could not tell.
EXEMPTIONS = {
    "unseen_start": "Two things came to light in another order than they happened in, on a protocol without positions.",
    "long_silence": "The provider owed output and sent nothing for longer than the silence that ends a wait.",
    "short_pause": "A speaker began again before the pause that ends a turn, where no frame marks turns.",
    "unmarked_speech": "GPT-Live spoke after something became due, and nothing says whether those words took it up.",
    "second_answer": "Gemini answered one result of a batch, and nothing says that another answer will follow.",
    "merged_prompts": "Gemini or xAI had two prompts, and nothing says whether a reply took up one or both.",
    "unmarked_transcript": "A piece of Gemini's transcript names no turn, and could belong to either of two.",
    "unnamed_cut": "Gemini or xAI ended a reply, and nothing says whether the caller cut it short.",
    "out_of_turn": "Gemini answered a later prompt while an earlier one was due, and a reply names no prompt.",
    "unnamed_delegation": "The provider began work of its own while a request was due, and no frame says whose it is.",
    "unseen_prompt": "Gemini began a reply to something else while the app's own prompt was due, and did not say so.",
    "unacknowledged_send": "A connection ended, and no frame had said whether a send arrived or was refused.",
    "no_warning": "The provider refused something of which no frame warns, such as a handle that it has forgotten.",
    "crossed_on_the_wire": "The client sent a frame before it could have read the one that made it wrong.",
}
ACKNOWLEDGING = tuple(name for name, provider in PROVIDERS.items() if issubclass(provider.server, RealtimeServer))
ROUNDING_SECONDS = 0.002  # of the log's times
# The product's own times are not imported, or a check would follow a defect in them.
HANG_UP_PATIENCE_SECONDS = 10 - ROUNDING_SECONDS
SPEECH_PATIENCE_SECONDS = 10  # of silence, after which a provider is taken to have nothing more to say about speech
SPEECH_START_SECONDS = 0.25 + ROUNDING_SECONDS  # after the end of a response that it cut

_Event = TypeVar("_Event")

words = re.compile(r"[a-z]\d+x").findall


class Violation(AssertionError):
    def __init__(self, code: str, detail: str) -> None:
        super().__init__(f"{code}: {detail}")
        self.code, self.detail = code, detail


def demand(holds: object, code: str, detail: str) -> None:
    if not holds:
        raise Violation(code, detail)


@dataclass
class Observed:
    """All that a checker may look at: the servers' truth, the network, and what the app did and was given."""

    app: App
    models: Sequence[str]
    settings: Mapping[str, Any]  # of `connect`
    tool: turnlog.Tool
    guardrail: turnlog.Guardrail | None
    exemptions: Counter[str] = field(default_factory=Counter)
    store: Store | None = None  # after a crash
    ended_in_outage: bool = False
    is_at_rest: bool = False  # the script is over
    closed_by_app: bool = False  # before that
    ignored_barge_ins: set[Frame] = field(default_factory=set)  # a reply that may not be interrupted was under way
    heard_again: set[Item] = field(default_factory=set)  # speech that a later connection got the audio of
    falls_with_speech: list[float] = field(default_factory=list)  # ticks by which a response may have been blocked so
    sounds: list[float] = field(default_factory=list)  # when the app sent audio that was not silence
    presses: list[tuple[int, float]] = field(default_factory=list)  # the log's length and the time at `interrupt()`
    microphone: bytes = b""  # all the audio that it sent
    pauses: int = 0  # how often it sent silence
    clears: int = 0
    spoke: bool = False  # the app has sent audio
    left_at: float = math.inf  # when this process was first seen to be closing, after which nothing plays
    cleared_at: int = 0  # the tick of the latest `clear_audio`

    def __post_init__(self) -> None:
        self.world, self.truth = self.app.world, self.app.world.truth
        self.push_to_talk = self.settings.get("turn_detection", True) is None

    def detection_does(self, what: str) -> bool:
        """As the call began."""
        detection = self.settings.get("turn_detection")
        return detection.get(what) is not False if isinstance(detection, dict) else not self.push_to_talk

    @property
    def speech_never_cuts(self) -> bool:
        return not (self.push_to_talk or self.detection_does("interrupt_response"))

    @property
    def state(self) -> State:
        """A process that resumed a call and could not connect has no session, only the log."""
        session = self.app.session
        return turnlog.replay(self.store) if self.store and self.store is not session.log else session

    @property
    def made(self) -> dict[str, Call]:
        """The model's calls, by id."""
        return {made.id: made for response in self.truth.responses for made in response.calls}

    def logged(self, kind: type[_Event]) -> list[_Event]:
        return [record.event for record in self.app.records if isinstance(record.event, kind)]

    @property
    def listener_keeps_pace(self) -> bool:
        return not (self.app.played or any(self.app.interruptions.values()))

    def heard(self, given_before: float = math.inf) -> list[tuple[str, Stretch]]:
        """By a listener who plays each chunk at once, or behind what it has."""
        app, heard, quiet_at = self.app, list[tuple[str, Stretch]](), 0.0
        for at, chunk in zip(app.chunk_times, app.chunks, strict=True):
            if not chunk.clear and at < given_before:
                start = max(at, quiet_at)
                quiet_at = start + len(chunk.data) / app.session.output_format.bytes_per_ms / 1000
                heard.append((chunk.response_id, (start, quiet_at)))
            elif chunk.clear and not chunk.data:
                heard, quiet_at = played_before(at, heard), at
        return heard

    def ids_of(self, call_id: str) -> set[str | None]:
        """A seed renames a call whose id is too long for the next provider."""
        made, seeded = self.made, (item for item in self.truth.items if item.kind == "tool_call")
        key = words(str(made[call_id].arguments))
        renamed = [*{item.call_id: None for item in seeded if item.call_id not in made and words(item.text) == key}]
        twins = [id for id in made if words(str(made[id].arguments)) == key]  # a call can be made twice
        return {call_id, *([renamed[twins.index(call_id)]] if len(twins) == len(renamed) else renamed)}

    def excuse(self, exemption: str) -> bool:
        """Count a use of the exemption. Always true, so it goes last in an `and`, after the grounds for it."""
        assert exemption in EXEMPTIONS
        self.exemptions[exemption] += 1
        return True

    @property
    def provider(self) -> str:
        """The one that was last connected to."""
        return self.world.providers[-1].replace("vertex", "gemini")

    @property
    def truncates(self) -> bool:
        """Whether that provider can forget what was not heard."""
        variant = self.world.variants.get(self.provider, {})
        return PROVIDERS[self.provider].truncates and bool(variant.get("truncates", True))

    def converts(self, format: turnlog.AudioFormat) -> bool:
        """Whether a provider of this call lacks the format."""
        return any((format.encoding, format.rate) not in PROVIDERS[name].outputs for name in self.world.providers)

    def provider_of(self, fact: Item | Response) -> str:
        return self.world.providers[fact.connection].replace("vertex", "gemini")

    def is_live_speech(self, response: Response) -> bool:
        """A stretch of GPT-Live's speech, which no frame begins or ends, and not the work of its backend."""
        return response.id is None and self.provider_of(response) == "gpt-live"

    def time_of(self, tick: int) -> float:
        """When the frame was read that has this tick."""
        return next(frame.read_at for _, frame in self.world.reads if frame.read_tick == tick)

    @property
    def cuts(self) -> list[int]:
        """The tick of each `interrupt()` and barge-in."""
        barge_ins = (frame for frame in self.truth.barge_ins if frame.read and frame not in self.ignored_barge_ins)
        return [*self.app.interruptions, *map(read_tick, barge_ins)]

    @property
    def doubts(self) -> list[int]:
        """The ticks of what may stop playback: an objection, or a first sign of speech where that is no barge-in."""
        audible = (response for response in self.truth.responses if response.audio)
        answered = [item for r in audible for item in r.answers if read(r.shown, read_tick(item.shown))]
        speech = (item for item in self.truth.items if item.kind == "speech" and item not in answered)
        signs = [read_tick(item.shown) for item in speech if self.provider_of(item) not in ACKNOWLEDGING]
        return [*signs, *(tick for tick, _ in self.app.flagged)]

    def objections_to(self, *facts: Item | Response | str) -> list[int]:
        """The ticks at which a guardrail blocked any of these. A script's own text may have no unique word."""
        texts = [fact if isinstance(fact, str) else fact.text for fact in facts if not isinstance(fact, Response)]
        texts += [text for fact in facts if isinstance(fact, Item) for _, text in fact.transcripts]
        for response in (fact for fact in facts if isinstance(fact, Response)):
            texts.append("".join(text for frame, text in response.words if frame.read).strip())
            texts += [str(value) for made in response.calls for value in made.arguments.values()]
            texts += [f"'id': '{response.id}'"] * ("delegate" in self.settings)  # the call that stands for it
        signs = [sign for text in texts if text for sign in words(text) or [text]]
        return [tick for tick, what in self.app.flagged if any(sign in what for sign in signs)]

    @property
    def timeouts(self) -> list[turnlog.Record]:
        if self.settings["reply_timeout"] == NO_TIMEOUT:
            return []  # `wait.hang` reports any; this spares each step a look at the whole log
        given_up = (record for record in self.app.records if isinstance(record.event, turnlog.events.ReplyGivenUp))
        return [record for record in given_up if getattr(record.event, "status", "") == "timed_out"]

    @property
    def goes_on_without_us(self) -> bool:
        return "call_id" in self.settings and self.provider == "gpt-live"

    def is_split(self, response: Response) -> bool:
        """It went on after a drop or a timeout, and is recorded as two responses."""
        if response.shown and not self.is_live_speech(response) and self.provider_of(response) not in ACKNOWLEDGING:
            ended_at = response.ended.read_at if response.ended else math.inf
            if any(response.shown.read_at < record.at < ended_at + ROUNDING_SECONDS for record in self.timeouts):
                return True
        if not (self.goes_on_without_us and self.is_gone(response)):
            return False
        return not read(response.ended, self.world.losses[response.connection])

    def may_not_have_cut(self, sign: Frame | None) -> bool:
        """On xAI, pushed speech starts in the same way whether it cut a reply or was overtaken by one."""
        return sign is not None and self.push_to_talk and "speech_started" in str(sign.payload)

    def may_be_cleared(self, speech: Item) -> bool:
        return speech.sent_tick <= self.cleared_at + 1 or read(speech.shown, self.cleared_at)

    def is_gone(self, fact: Item | Response) -> bool:
        """Whether its connection has ended."""
        return fact.connection < len(self.world.losses)


def is_near(one: float, other: float) -> bool:
    return abs(one - other) < ROUNDING_SECONDS


def played_before(at: float, heard: list[tuple[str, Stretch]]) -> list[tuple[str, Stretch]]:
    return [(id, (start, min(end, at))) for id, (start, end) in heard if start < at]


def read(frame: Frame | None, before: float = float("inf")) -> bool:
    """Whether the client has read the frame, and did so before this tick (`World.tick`, not a time)."""
    return frame is not None and frame.read_tick is not None and frame.read_tick < before


def read_since(tick: int, *frames: Frame | None) -> bool:
    return any(read(frame) and not read(frame, tick) for frame in frames)


def read_tick(frame: Frame | None) -> int:
    """Zero if it has not been read."""
    return (frame.read_tick if frame else None) or 0


def last_frame(call: Observed, response: Response) -> Frame | None:
    """The one after which the client knows all about it. Gemini's turn lasts until its bill."""
    if call.provider_of(response) == "gemini":
        return response.bills[0].frame if response.bills else response.ended if response.calls else None
    return response.ended


def received_words(response: Response) -> list[str]:
    """Message by message, where the frames of two messages interleave."""
    messages: dict[object, list[str]] = {}
    for frame, text in response.words:
        if frame.read and isinstance(frame.payload, dict):
            messages.setdefault(frame.payload.get("item_id"), []).extend(words(text))
    return [word for message in messages.values() for word in message]


def stalls(call: Observed) -> Iterator[turnlog.Record]:
    """And whatever else the client ends by itself: timeouts, and tool rounds without end."""
    codes = ((r, getattr(getattr(r.event, "error", None), "code", "")) for r in call.app.records)
    return (record for record, code in codes if code in ("stalled", "reply_timeout", "too_many_tool_rounds"))


def given_up(call: Observed) -> dict[str, float]:
    """The ids of the responses that a stall or a timeout ended, and when."""
    return {r.event.response_id: r.at for r in stalls(call) if isinstance(r.event, turnlog.events.ResponseEnded)}


def heard_transcript(item: Item) -> list[str]:
    return next((words(text) for frame, text in reversed(item.transcripts) if frame.read), [])


def contents(fact: Item | Response) -> Iterator[str]:
    """The unique words that something puts into a conversation."""
    if isinstance(fact, Item):
        yield from words(fact.text) if fact.kind != "image" else ()
    else:
        yield from (word for _, text in fact.words for word in words(text))
        yield from (word for made in fact.calls for word in words(str(made.arguments)))
