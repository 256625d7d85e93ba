"""The entries of a conversation's history. Later releases may add kinds and statuses."""

from typing import Any

from msgspec import Struct

from turnlog.core.log.values import ImageRef, Json, Problem


class _Kind(Struct, frozen=True, tag_field="kind"):
    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)


class TextPart(_Kind, frozen=True, tag="text"):
    """All that was generated, spoken or written, even if it was not all heard."""

    text: str


class ReasoningPart(_Kind, frozen=True, tag="reasoning"):
    text: str


class BackendTextPart(_Kind, frozen=True, tag="backend_text"):
    """What a backend wrote for the voice model. The user does not hear it as it stands."""

    text: str


class ToolCall(_Kind, frozen=True, tag="tool_call"):
    call_id: str
    name: str
    arguments: Json


class RejectedCallPart(_Kind, frozen=True, tag="rejected_call"):
    """A call that never became whole."""

    call_id: str | None
    name: str | None
    error: Problem


Part = TextPart | ReasoningPart | BackendTextPart | ToolCall | RejectedCallPart


class UserEntry(_Kind, frozen=True, tag="user"):
    id: str
    at: float  # when it was queued, or when the speech began
    text: str
    status: str = "complete"  # incomplete: the transcript is partial or missing; unconfirmed: never acknowledged
    spoken: bool = False
    images: tuple[ImageRef, ...] = ()


class ContextEntry(_Kind, frozen=True, tag="context"):
    """Text for the model that is not the user's."""

    id: str
    at: float
    text: str


class KeysEntry(_Kind, frozen=True, tag="keys"):
    """What the caller pressed on the keypad."""

    id: str
    at: float
    text: str


class AssistantEntry(_Kind, frozen=True, tag="assistant"):
    id: str
    at: float
    status: str  # completed, interrupted, incomplete, failed or lost; in `pending` also open
    parts: tuple[Part, ...]
    error: Problem | None = None
    inferred: bool = False
    audio_ms: int = 0
    given: bool = False  # the app gave the audio, so the words are exact

    @property
    def text(self) -> str:
        texts = [part.text for part in self.parts if isinstance(part, TextPart)]
        return texts[0] if len(texts) == 1 else " ".join(text.strip() for text in texts)

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return tuple(part for part in self.parts if isinstance(part, ToolCall))


class ToolResultEntry(_Kind, frozen=True, tag="tool_result"):
    call_id: str
    at: float
    name: str
    status: str
    output: Any
    delivered: bool = True


# What is learned later is a new entry that refers back.


class CutEntry(_Kind, frozen=True, tag="cut"):
    response_id: str
    at: float
    heard_ms: int
    heard_text: str  # an estimate: providers do not say when each word is spoken


class TranscriptEntry(_Kind, frozen=True, tag="transcript"):
    turn_id: str
    at: float
    text: str


class BlockedEntry(_Kind, frozen=True, tag="blocked"):
    subject_id: str
    at: float
    error: Problem


class SummaryEntry(_Kind, frozen=True, tag="summary"):
    id: str
    at: float
    text: str
    covers: int  # the model has it in place of this many entries, from the first on


Said = UserEntry | ContextEntry | KeysEntry | AssistantEntry
Entry = Said | ToolResultEntry | CutEntry | TranscriptEntry | BlockedEntry | SummaryEntry
