"""What the engine needs from a protocol.

An adapter serves one connection. It is told of frames, sends and the time, and leaves its results in `events` and
`frames` for the engine to take. It supplies whatever ids, starts and ends its protocol lacks.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from msgspec import Struct, json, structs

from turnlog.core import jsontext
from turnlog.core.log.events import Causes, Event, FrameSkipped, ProfileAdjusted
from turnlog.core.log.values import AudioFormat, Clock, Content, ImageRef, Json, Problem, Request, Said, Seed, Setup
from turnlog.core.state.connections import Connections
from turnlog.core.state.ledger import Ledger
from turnlog.core.state.lifecycle import Lifecycle
from turnlog.core.state.rounds import Rounds

DELEGATE = "delegate"  # the name of the call that stands for work that a model hands to the app


class Profile(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a model can do. Each protocol adds the differences between its own dialects."""

    key_variables: tuple[str, ...]
    input_formats: tuple[AudioFormat, ...]
    output_formats: tuple[AudioFormat, ...]
    text_output: bool = False
    push_to_talk: bool = False
    silent_commit: bool = False  # a commit that draws no reply
    clear: bool = False
    semantic_vad: bool = False
    cancel: bool = False
    truncate: bool = False
    images: bool = False
    video: bool = False
    attach: bool = False
    delegate: bool = False
    updates_detection: bool = False  # its settings for voice detection can change in mid-connection
    two_connections: bool = True  # a call may have a second one: for an aside, or ready to take over
    overload_retries: int = 3  # for a response that fails for an overload or a rate limit
    seed_entry_bytes: int = 32_000  # about 8,000 tokens; a longer entry is shortened, or it would crowd out the rest

    @property
    def seed_room(self) -> tuple[float, float]:
        """The most tokens and entries of a seed, where the provider refuses more."""
        return math.inf, math.inf


class Endpoint(NamedTuple):
    url: str
    headers: dict[str, str]


class Ending(NamedTuple):
    """Why a connection is over, and what to do about it."""

    reason: str
    error: Problem | None
    next: Literal["redial", "give_up", "hang_up"] = "redial"
    close_code: int | None = None
    retry_after: float = 0


# Signals: what an adapter tells the engine that is not a fact for the log.


class AudioReceived(Struct, gc=False):
    response_id: str
    data: bytes


class BargedIn(Struct):
    """The user cut in, and the provider stops by itself."""


class Generated(Struct):
    """All of a response is here, though the provider ends it only once it would have been played."""

    response_id: str
    answers: Causes


class RemotePlayback(Struct):
    """The provider plays audio over a path of its own, out of one buffer for all responses."""

    response_id: str
    step: Literal["buffered", "started", "drained", "cleared"]


class KeyPressed(Struct):
    key: str
    model_has_it: bool = False  # the provider gives it to the model by itself


class Expiring(Struct):
    at: float  # on the session's clock
    warning: bool = False  # the provider says to leave now


class Failed(Struct):
    """The connection is of no more use, though its socket may still be open."""

    ending: Ending


Signal = AudioReceived | BargedIn | Generated | RemotePlayback | KeyPressed | Expiring | Failed


class Followed(NamedTuple):
    """Something that another client's frame sent."""

    content: Content
    respond: bool = False
    seed: bool = False  # the frame marks it as history


@dataclass
class Link:
    """What a connection knows of its session."""

    clock: Clock
    lifecycle: Lifecycle  # this and the next two are folds: they have an adapter's events once the engine took them
    rounds: Rounds
    past: Connections
    images: Mapping[str, bytes]
    store_image: Callable[[bytes, str], ImageRef]
    awaited_calls: Callable[[], Iterable[str]]  # those of which the provider has not been given the result
    serial: int = 0  # differs between connections
    tag: str = ""  # tells this session's ids from other clients'
    epoch: float = 0  # the wall time at which the clock read zero
    owed: Callable[[], Mapping[str, str]] = dict  # the causes that await a reply, and their ids in a seed
    resumption: object = None  # what the previous connection's `resumption()` gave

    @classmethod
    def to(cls, ledger: Ledger, tag: str = "", epoch: float = 0) -> "Link":
        folds = (ledger.lifecycle, ledger.rounds, ledger.connections)
        images = (ledger.images.kept, ledger.store_image)
        clock, owed = ledger.log.clock, ledger.conversation.owed_entries
        return cls(clock, *folds, *images, ledger.awaited_calls, ledger.log.length, tag, epoch, owed)


P = TypeVar("P", bound=Profile)
F = TypeVar("F")


class Adapter(ABC, Generic[P]):
    def __init__(self, setup: Setup, profile: P, link: Link) -> None:
        self.setup = setup
        self._detection = link.past.setup.turn_detection  # as the app set it; `setup` has it as the provider does
        learned = link.past.adjustments if link.past.setup.model == setup.model else {}
        self.profile = structs.replace(profile, **{k: v for k, v in learned.items() if k in profile.__struct_fields__})
        self.link = link
        self.clock = link.clock
        self.events: list[Event | Signal] = []
        self.seed_losses: list[Event] = []  # logged once it is ready: after a failed dial, another may have room
        self.frames: list[bytes] = []
        self.ready = False
        self._ids_made = 0
        self.deadline = math.inf  # call `tick` by then; it may find nothing due
        self.was_alive: Callable[[float, float], bool] = lambda since, now: True  # the link; a `Connection` can tell
        self._timers: dict[Hashable, tuple[float, Callable[[], object]]] = {}

    # Connecting

    @staticmethod
    def without_tools(options: Json) -> Json:
        """`options=` for a connection on which the provider is to run nothing."""
        return {key: value for key, value in options.items() if key not in ("tools", "tool_choice")}

    @abstractmethod
    def check(self, setup: Setup) -> None:
        """Raise `ConfigError` for what the provider would refuse and the profile's flags do not cover."""

    @abstractmethod
    def endpoint(self, key: str, url: str | None, environ: Mapping[str, str]) -> Endpoint: ...

    @abstractmethod
    def open(self, seed: Seed) -> None:
        """Begin the handshake. It ends with `ready` set and `ConnectionOpened`, and the seed on its way."""

    @abstractmethod
    def receive(self, data: bytes) -> None:
        """Raises `jsontext.Malformed`, having changed nothing, for a frame that makes no sense."""

    def note_gap(self) -> None:
        """`receive` raised, so whatever is being streamed may lack a piece."""

    @abstractmethod
    def diagnose(self, code: int, reason: str) -> Ending:
        """What the socket's close means."""

    def diagnose_status(self, status: int, error: Problem) -> Ending:
        """What a refusal of the upgrade means."""
        passing = status in (408, 429) or status >= 500
        return Ending("dial_failed", error, "redial" if passing else "give_up")

    def probe(self) -> bool:
        """Send a frame that changes nothing and is answered at once. False if the protocol has none."""
        return False

    def say_goodbye(self, ending: Ending) -> bool:
        """Begin an orderly close. True if the provider has more to send, and will end with `Failed`."""
        return False

    @abstractmethod
    def close(self) -> None:
        """The connection is over. Report what only the adapter knows; the ledger ends whatever is still open."""

    def resumption(self) -> object:
        """What lets the next connection continue without a seed, if that is known to cover the conversation."""
        return None

    # Sending

    def takes(self, content: Content) -> bool:
        return True

    def can_update(self, setup: Setup) -> bool:
        """Whether it can change to these instructions and tools. If not, the session moves to a new connection."""
        return True

    @abstractmethod
    def send(self, id: str, content: Content) -> None:
        """In the end this yields `InputJoined` or `InputRejected`. For an `Update`, `setup` is already the new one."""

    def takes_audio(self, ms: float) -> bool:
        return True

    @abstractmethod
    def send_audio(self, data: bytes) -> None: ...

    def note_audio_waits(self) -> None:
        """The microphone is live, though the socket has no room for its audio."""

    def send_video(self, data: bytes, media_type: str) -> None:
        """By default it is dropped: this connection may be serving a call until a handoff to a model with video."""

    def takes_request(self) -> bool:
        return True

    @abstractmethod
    def request(self, causes: Causes) -> None: ...

    def takes_direction(self, ahead_of_results: bool = False) -> bool:
        """Unlike a request, a direction cuts nothing short, and shares its response with nothing."""
        return self.takes_request()

    @abstractmethod
    def direct(self, id: str, direction: Request) -> None: ...

    def waits_for_result(self) -> bool:
        """Whether the model can say nothing until it has a tool's result."""
        return False

    def flush(self) -> None:
        """No more sends follow for now."""

    def decide(self, call_id: str, approved: bool, reason: str | None) -> None:
        """Answer the provider's request to approve a call that it hosts."""

    def withhold(self, words: str) -> None:
        """The caller's words were retold, and have since been blocked. Send no copy of them that is still to go."""

    def cancel(self, response_id: str) -> None:
        """Stop generating, if the protocol can."""

    def truncate(self, response_id: str, heard_ms: int) -> None:
        """Forget what was not heard, if the protocol can."""

    def reseed(self, response_id: str, heard: str) -> None:
        """Likewise for an earlier connection's reply, which was still playing when the seed gave all its words."""

    @abstractmethod
    def abandon(self, error: Problem) -> None:
        """The provider has stalled. Stop waiting for anything from it, so that the next request can go."""

    def holds_input(self) -> bool:
        """Whether the provider has input that a move to a new connection would lose."""
        return False

    # Following another client

    @abstractmethod
    def follow(self, frame: Json) -> Iterable[Followed]:
        """Read a frame that another client sent. What it yields comes back through `send` or `send_seed`."""

    def send_seed(self, id: str, said: Said) -> None:
        """Give the provider something that history has already."""

    # Time

    def tick(self) -> None:
        while due := [(when, key) for key, (when, _) in self._timers.items() if when <= self.clock.now]:
            self._timers.pop(min(due, key=lambda timer: timer[0])[1])[1]()
        self.deadline = min((when for when, _ in self._timers.values()), default=math.inf)

    def after(self, key: Hashable, seconds: float, action: Callable[[], object]) -> None:
        """Set a timer, replacing the one with the same key."""
        when = self.clock.now + seconds
        self._timers[key] = (when, action)
        if when < self.deadline:
            self.deadline = when

    def after_silence(self, key: Hashable, seconds: float, action: Callable[[], object], past: float = 0) -> None:
        """For an answer that never came. A frozen link gives none either, so this also waits for a sign of life.

        `past` is how much of the silence is over already.
        """
        since = self.clock.now - past + 0.45 * seconds  # under half: a quiet link is pinged a second into two

        def check() -> None:
            if self.was_alive(since, self.clock.now):
                action()
            else:
                self.after(key, 0.25, check)

        self.after(key, seconds - past, check)

    def stop_timer(self, key: Hashable) -> None:
        self._timers.pop(key, None)

    # For subclasses

    def decode(self, decoder: json.Decoder[F], data: bytes, spare_keys: Container[str]) -> F:
        """Bills and details ride on an end or an error, and a fault in them must not leave the caller waiting."""
        try:
            return jsontext.decode(decoder, data)
        except jsontext.Malformed as error:
            try:
                frame, left_out = jsontext.decode_loosely(decoder, data, spare_keys)
            except jsontext.Malformed:
                raise error from None  # this one names the field
            if left_out:
                self.emit(FrameSkipped(Problem("malformed_frame", f"{error}; only that part is left out")))
            return frame

    def emit(self, *events: Event | Signal) -> None:
        self.events += events

    def adjust_profile(self, **changes: Any) -> None:
        """For this connection and all later ones to the model, also after a crash."""
        self.profile = structs.replace(self.profile, **changes)
        self.emit(ProfileAdjusted(changes))

    def write(self, frame: Json) -> None:
        self.frames.append(jsontext.encode(frame))

    def new_id(self, prefix: str) -> str:
        self._ids_made += 1
        return f"{prefix}_{self.link.serial}_{self._ids_made}"

    def fresh_id(self, wanted: str) -> str:
        """Some servers number their responses from one on every connection."""
        id = wanted
        while id in self.link.lifecycle.response_ids:
            id += "'"
        return id

    @property
    def states_tools(self) -> bool:
        """An attached call keeps those of whoever set it up, until the app has given some."""
        return not self.setup.call_id or bool(self.setup.tools) or self.link.past.tools_were_updated

    def reconfigure(self, setup: Setup) -> None:
        """Take over what `update()` can change. The audio formats stay those of the wire."""
        detection = self.setup.turn_detection if setup.turn_detection == self._detection else setup.turn_detection
        self._detection = setup.turn_detection
        self.setup = structs.replace(
            self.setup, instructions=setup.instructions, tools=setup.tools, turn_detection=detection
        )

    def serves(self, setup: Setup) -> bool:
        """Whether this connection can take the setup. No provider is known to change a voice that has spoken."""
        detections = (setup.turn_detection, self._detection)
        detects_alike = detections[0] == detections[1] or (self.profile.updates_detection and all(detections))
        return (
            (setup.model, setup.voice) == (self.setup.model, self.setup.voice)
            and detects_alike
            and self.can_update(setup)
        )
