"""The state of one GPT-Live session. A call over WebRTC keeps it from one sideband connection to the next."""

from collections import deque
from dataclasses import dataclass, field

from turnlog.simulation.servers.live_stream import Stream
from turnlog.simulation.servers.truth import Call, Frame, Item, Json, Response

GRID_MS = 200
DEFAULT_FORMAT: Json = {"type": "audio/pcm", "rate": 24000}
_ENCODINGS = {"audio/pcm": "pcm16", "audio/pcmu": "ulaw", "audio/pcma": "alaw"}


@dataclass
class Fragment:
    """A word of the caller's that has its place on the timeline and has not been sent."""

    turn: Item
    text: str
    start_ms: int


@dataclass
class Caller:
    turn: Item | None = None  # being spoken
    talked_over: Response | None = None  # the speech that was running when that turn began
    fragments: deque[Fragment] = field(default_factory=deque)
    end_ms: int = 0
    heard: bool = False  # audio has come since the last turn
    muted: bool = False


@dataclass
class Append:
    kind: str
    event_id: str | None
    item: Item | None
    end_ms: int  # when it is acknowledged at the latest


@dataclass
class Voice:
    speech: Response | None = None
    due: list[Item] | None = None  # what the next words answer; empty if words are due but answer no item
    filler_due: bool = False
    may_stop: bool = False  # the caller or an instruction cut in on the running speech
    across_call: bool = False  # the backend made a call during the running speech
    end_ms: int = 0  # of the last fragment
    audio_ms: int = 0  # how much of the timeline the output audio covers
    appends: deque[Append] = field(default_factory=deque)  # not yet acknowledged
    delegated: set[Item] = field(default_factory=set)  # spoken turns that were handed on
    client_tasks: dict[str, list[Item]] = field(default_factory=dict)  # unanswered turns, by client delegation


@dataclass
class Task:
    """A delegation to the backend, or a request to continue one."""

    prompt: list[Item]
    event_id: str | None = None
    asked: bool = True
    id: str = ""  # given when it begins


@dataclass
class Run:
    """The backend response that is being generated."""

    task: Task
    response: Response
    stream: Stream
    streaming: Call | None = None


@dataclass
class Backend:
    queue: deque[Task] = field(default_factory=deque)
    task: Task | None = None
    run: Run | None = None
    continuation: Task | None = None  # accepted and not begun
    last_response_id: str | None = None
    inbox: list[Item] = field(default_factory=list)  # texts and results that no request has taken yet
    calls: dict[str, Call] = field(default_factory=dict)
    unanswered: dict[str, Frame] = field(default_factory=dict)  # by call id, the frame that made the call
    item_sizes: list[int] = field(default_factory=list)  # what counts against the cap


@dataclass
class Session:
    resource: Json  # as `session.started` shows it; replaced, never changed, since sent frames share it
    started_at: float
    webrtc: bool = False
    over: bool = False
    finalized: bool = False  # it ended with `session.closed`
    conversation: list[Item | Response] = field(default_factory=list)
    timeline_ms: float = 0.0
    last_audio_at: float = float("-inf")
    input_ms: float = 0.0
    usage_reported_at: float = 0.0
    billed_seconds: float = 0.0
    bills: list[int] = field(default_factory=list)  # its entries in `Truth.seconds`
    recent: deque[tuple[float, Frame]] = field(default_factory=deque)  # for a sideband to replay
    caller: Caller = field(default_factory=Caller)
    voice: Voice = field(default_factory=Voice)
    backend: Backend = field(default_factory=Backend)

    @property
    def grid_ms(self) -> int:
        return round(self.timeline_ms) // GRID_MS * GRID_MS

    @property
    def audio_format(self) -> tuple[str, int]:
        chosen = DEFAULT_FORMAT if self.webrtc else self.resource["audio"]["format"]
        return _ENCODINGS[chosen["type"]], chosen["rate"]

    @property
    def backend_settings(self) -> Json:
        """Empty under client delegation."""
        settings: Json = self.resource["delegation"].get("responses", {})
        return settings


def resolve(base: Json, changes: Json) -> Json:
    """Lay checked settings over `base`, and fill in the provider's defaults."""
    base = {"audio": {}, "delegation": {"type": "client"}, "input": [], **base}
    changes = _given(changes)
    audio = {"output": {}, "format": DEFAULT_FORMAT, **base["audio"], **_given(changes.get("audio"))}
    audio["output"] = {"voice": "marin", **_given(audio["output"])}
    delegation = {**base["delegation"], **_given(changes.get("delegation"))}
    if delegation["type"] == "responses":
        earlier = base["delegation"].get("responses", {"tools": [], "tool_choice": "auto"})
        delegation["responses"] = {**earlier, **_given(delegation["responses"])}
    return {**base, **changes, "audio": audio, "delegation": delegation, "status": "active"}


def _given(settings: Json | None) -> Json:
    return {name: value for name, value in (settings or {}).items() if value is not None}
