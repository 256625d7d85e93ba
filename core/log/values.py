"""The nouns that events, adapters and projections share."""

import operator
from typing import Any, Literal

from msgspec import Struct, field, structs

from turnlog.core import limits

Json = dict[str, Any]


# The roles of messages that tell the provider what history has already, and the role that each stands for.
RETOLD = {"spoken": "assistant", "transcribed": "user"}


class Clock:
    """Seconds since the session began. The shell sets it before each call into the core."""

    __slots__ = ("now",)

    def __init__(self, now: float = 0.0) -> None:
        self.now = now


class Problem(Struct, frozen=True):
    """What went wrong, in the provider's words if it gave any."""

    code: str
    message: str = ""

    def __post_init__(self) -> None:
        structs.force_setattr(self, "code", self.code[: limits.DIAGNOSTIC_CHARS])
        structs.force_setattr(self, "message", self.message[: limits.DIAGNOSTIC_CHARS])

    def __str__(self) -> str:
        return f"{self.code}: {self.message}" if self.message else self.code


class AudioFormat(Struct, frozen=True):
    """Mono audio: 16-bit little-endian PCM, or G.711 (`ulaw`, `alaw`) at 8000 Hz."""

    encoding: Literal["pcm16", "ulaw", "alaw"] = "pcm16"
    rate: int = 24000

    @property
    def bytes_per_ms(self) -> float:
        return self.rate / (500 if self.encoding == "pcm16" else 1000)

    @property
    def sample_bytes(self) -> int:
        return 2 if self.encoding == "pcm16" else 1

    def silence(self, size: int) -> bytes:
        return {"pcm16": b"\0", "ulaw": b"\xff", "alaw": b"\xd5"}[self.encoding] * size

    def size_of(self, ms: int) -> int:
        """In bytes, and whole samples."""
        return self.rate * ms // 1000 * self.sample_bytes

    def __str__(self) -> str:
        return f"{self.encoding} at {self.rate} Hz"


class Usage(Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True, gc=False):
    """What was billed. Cached tokens are part of the input, and `reasoning_tokens` part of the output."""

    input_tokens: int = 0
    output_tokens: int = 0
    input_text_tokens: int = 0
    input_audio_tokens: int = 0
    input_image_tokens: int = 0
    cached_tokens: int = 0
    cached_text_tokens: int = 0
    cached_audio_tokens: int = 0
    cached_image_tokens: int = 0
    cache_write_tokens: int = 0
    output_text_tokens: int = 0
    output_audio_tokens: int = 0
    reasoning_tokens: int = 0
    thought_tokens: int = 0  # reasoning that the provider counts apart from `output_tokens`
    transcription_input_tokens: int = 0
    transcription_output_tokens: int = 0
    transcription_seconds: float = 0
    billed_seconds: float = 0
    responses: int = 0  # how many bills for responses this sums

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(operator.add, _counts(self), structs.astuple(other)))


_counts = operator.attrgetter(*Usage.__struct_fields__)


class RateLimit(Struct, frozen=True, omit_defaults=True):
    name: str  # such as requests or tokens
    limit: float | None = None
    remaining: float | None = None
    reset_seconds: float | None = None


class ToolSpec(Struct, frozen=True, omit_defaults=True):
    name: str
    description: str
    parameters: Json
    background: bool = False  # the model may go on talking while it runs


class Setup(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a connection is configured. It holds no key."""

    model: str
    fallbacks: tuple[str, ...] = ()
    instructions: str | None = None
    tools: tuple[ToolSpec, ...] = ()
    voice: str | None = None
    input_format: AudioFormat = AudioFormat()
    output_format: AudioFormat = AudioFormat()
    output: str = "audio"
    turn_detection: Json | None = field(default_factory=lambda: {"type": "server_vad"})
    transcription: bool | str = True
    options: Json = {}
    profile: Json = {}
    call_id: str | None = None
    delegate: bool = False  # the app handles what the model delegates
    compact_at: int | None = None
    metadata: Json = {}
    redacts: bool = False  # the stored texts have been through `redact=`

    @property
    def model_name(self) -> str:
        return self.model.partition(":")[2]


class ImageRef(Struct, frozen=True):
    """Names an image whose bytes are in an `image.stored` event."""

    digest: str
    media_type: str


class _Content(Struct, frozen=True, omit_defaults=True, tag_field="kind"):
    pass


class Message(_Content, frozen=True, tag="message"):
    role: str  # user, context, assistant or keys; or one of `RETOLD`
    text: str
    images: tuple[ImageRef, ...] = ()


class PastCall(_Content, frozen=True, tag="tool_call"):
    """A tool call that is part of seeded history, and never runs."""

    call_id: str
    name: str
    arguments: Json


class ToolOutput(_Content, frozen=True, tag="tool_output"):
    call_id: str
    name: str
    status: str
    output: Any


class Commit(_Content, frozen=True, tag="commit"):
    pass


class Clear(_Content, frozen=True, tag="clear"):
    pass


class Request(_Content, frozen=True, tag="request"):
    """With anything set it is a *direction*, which gets a response of its own."""

    instructions: str | None = None
    words: str | None = None  # to be said as they stand
    given: bool = False  # the app has the audio for them
    interruptible: bool = True
    during: str | None = None  # the call whose tool made it

    @property
    def is_direction(self) -> bool:
        return bool(self.instructions or self.words) or not self.interruptible

    @property
    def must_be_heard(self) -> bool:
        """It is owed until its audio has been played."""
        return self.given or not self.interruptible


class Update(_Content, frozen=True, tag="update"):
    pass


Said = Message | PastCall | ToolOutput
Content = Said | Commit | Clear | Request | Update
Seed = list[tuple[str, Said]]  # a conversation to give to a new connection, by history entry id


class AudioChunk(Struct, frozen=True, gc=False):
    """Speech to play. One with `clear` set is empty, and means: drop all that has not been played yet."""

    data: bytes
    response_id: str
    end_ms: int  # where in its response this chunk ends
    clear: bool = False
