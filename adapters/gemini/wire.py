"""The parts of the frames that we read. The server leaves default values out."""

from typing import Any

import msgspec
from msgspec import Struct

from turnlog.core.log.values import Json, Usage

PLACEHOLDER = "."  # the user turn that stands for a bare request, where one is needed; LiveKit sends the same


class _Camel(Struct, rename="camel"):
    pass


class Blob(_Camel):
    data: str = ""
    mime_type: str = ""

    @property
    def is_audio(self) -> bool:
        return not self.mime_type or self.mime_type.startswith("audio/")


class FunctionCall(_Camel):
    id: str | None = None
    name: str | None = None
    args: Any = None


class FunctionResponse(_Camel):
    id: str | None = None
    name: str | None = None
    response: Any = None


class Part(_Camel):
    text: str | None = None
    thought: bool | None = None
    inline_data: Blob | None = None
    function_call: FunctionCall | None = None
    function_response: FunctionResponse | None = None


class Turn(_Camel):
    role: str | None = None
    parts: list[Part] | None = None


class Transcription(_Camel):
    text: str | None = None


class ServerContent(_Camel):
    model_turn: Turn | None = None
    input_transcription: Transcription | None = None
    output_transcription: Transcription | None = None
    generation_complete: bool | None = None
    interrupted: bool | None = None
    turn_complete: bool | None = None
    waiting_for_input: bool | None = None
    interaction_status: str | None = None
    turn_complete_reason: str | None = None


class ToolCall(_Camel):
    function_calls: list[FunctionCall] | None = None


class Cancellation(_Camel):
    ids: list[str] = []


class VoiceActivity(_Camel):
    type: str | None = None


class Count(_Camel):
    modality: str = ""
    token_count: int = 0


class Bill(_Camel):
    prompt_token_count: int = 0
    response_token_count: int = 0
    candidates_token_count: int = 0  # how Vertex spells it
    thoughts_token_count: int = 0
    cached_content_token_count: int = 0
    tool_use_prompt_token_count: int = 0  # input that the prompt's count leaves out
    tool_use_prompt_tokens_details: list[Count] = []
    prompt_tokens_details: list[Count] = []
    response_tokens_details: list[Count] = []
    candidates_tokens_details: list[Count] = []
    cache_tokens_details: list[Count] = []

    def usage(self) -> Usage:
        def share(counts: list[Count], *modalities: str) -> int:
            return sum(count.token_count for count in counts if count.modality in modalities)

        read, cached = self.prompt_tokens_details + self.tool_use_prompt_tokens_details, self.cache_tokens_details
        written = self.response_tokens_details or self.candidates_tokens_details
        return Usage(
            input_tokens=self.prompt_token_count + self.tool_use_prompt_token_count,
            output_tokens=self.response_token_count or self.candidates_token_count,
            input_text_tokens=share(read, "TEXT"),
            input_audio_tokens=share(read, "AUDIO"),
            input_image_tokens=share(read, "IMAGE", "VIDEO"),
            cached_tokens=self.cached_content_token_count,
            cached_text_tokens=share(cached, "TEXT"),
            cached_audio_tokens=share(cached, "AUDIO"),
            cached_image_tokens=share(cached, "IMAGE", "VIDEO"),
            output_text_tokens=share(written, "TEXT"),
            output_audio_tokens=share(written, "AUDIO"),
            thought_tokens=self.thoughts_token_count,
            responses=1,
        )


class ResumptionUpdate(_Camel):
    new_handle: str | None = None
    resumable: bool | None = None


class GoAway(_Camel):
    time_left: str = "0s"


class Status(_Camel):
    """Not in Google's schema, but gateways send it."""

    status: str = "error"
    message: str = ""


class Frame(_Camel):
    setup_complete: Json | None = None
    server_content: ServerContent | None = None
    tool_call: ToolCall | None = None
    tool_call_cancellation: Cancellation | None = None
    voice_activity: VoiceActivity | None = None
    usage_metadata: Bill | None = None
    session_resumption_update: ResumptionUpdate | None = None
    go_away: GoAway | None = None
    error: Status | None = None


DECODER = msgspec.json.Decoder(Frame)
SPARE_KEYS = {"usageMetadata", "turnCompleteReason", "interactionStatus", "sessionResumptionUpdate", "timeLeft"}
NO_CONTENT = ServerContent()  # the newer models send it often, and it shows nothing
