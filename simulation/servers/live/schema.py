"""What GPT-Live accepts from a client: the shape of each frame, and the limits on sizes.

Few of the provider's error codes are published. Those that are not follow the style of its other APIs.
"""

import re
from typing import Annotated, Literal

import msgspec

from turnlog.simulation.servers.truth import Frame, Item, ItemKind, Json

APPEND_TOKENS = 500
INSTRUCTION_TOKENS = 16_384
SEED_MESSAGES = 128
SEED_TOKENS = 8_192
TOKENS_PER_SEED_MESSAGE = 8
DEFAULT_FORMAT: Json = {"type": "audio/pcm", "rate": 24000}
ROLE_KINDS: dict[str, ItemKind] = {"user": "text", "assistant": "assistant"}  # any other role gives context


class Refused(Exception):
    """A client frame is turned down. `items` are what it would have added; the rest is as in `Refusal`."""

    def __init__(
        self,
        code: str,
        message: str,
        param: str | None = None,
        *,
        items: list[Item] | None = None,
        warning: Frame | None = None,
        knowable: bool = True,
    ) -> None:
        super().__init__(message)
        self.code, self.message, self.param = code, message, param
        self.items, self.warning, self.knowable = items or [], warning, knowable


class Shape(msgspec.Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class InputText(Shape, tag="input_text"):
    text: str


class OutputText(Shape, tag="output_text"):
    text: str
    annotations: list[Json] | None = None


class InputImage(Shape, tag="input_image"):
    image_url: str
    detail: Literal["low", "high", "auto", "original"] | None = None


class SeedPart(Shape):
    text: str
    type: Literal["input_text", "output_text", "text"] | None = None


class SeedMessage(Shape):
    role: Literal["developer", "user", "assistant"]
    content: Annotated[list[SeedPart], msgspec.Meta(min_length=1, max_length=1)]
    type: Literal["message"] | None = None
    id: str | None = None
    status: Literal["completed", "incomplete"] | None = None


class Message(Shape, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[InputText | OutputText | InputImage]
    id: str | None = None
    status: str | None = None


class CallOutput(Shape, tag="function_call_output"):
    call_id: str
    output: str | list[Json]
    id: str | None = None
    status: str | None = None


class FunctionTool(Shape, tag="function"):
    name: Annotated[str, msgspec.Meta(min_length=1)]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class BackendSettings(Shape):
    model: str | None = None  # required at the start, optional in an update
    instructions: str | None = None
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: Annotated[int, msgspec.Meta(ge=16)] | None = None
    reasoning: Json | None = None
    text: Json | None = None
    service_tier: str | None = None
    include_input_audio: bool | None = None

    def __post_init__(self) -> None:
        for tool in self.tools or ():
            if tool.get("type", "function") == "function":
                msgspec.convert({"type": None, **tool}, FunctionTool)


class ClientDelegation(Shape, tag="client"):
    acknowledgement_delay_ms: Annotated[int, msgspec.Meta(ge=0)] | None = None


class ResponsesDelegation(ClientDelegation, tag="responses"):
    responses: BackendSettings | None = None


class Pcm(Shape, tag="audio/pcm"):
    rate: Literal[16000, 24000]


class Ulaw(Shape, tag="audio/pcmu"):
    rate: Literal[8000]


class Alaw(Shape, tag="audio/pcma"):
    rate: Literal[8000]


class AudioOutput(Shape):
    voice: str | Json | None = None


class ForkAudio(Shape):
    format: Pcm | Ulaw | Alaw | None = None


class Audio(ForkAudio):
    output: AudioOutput | None = None


class Settings(Shape):
    model: str
    instructions: str | None = None
    audio: Audio | None = None
    input: Annotated[list[SeedMessage], msgspec.Meta(max_length=SEED_MESSAGES)] | None = None
    delegation: ClientDelegation | ResponsesDelegation | None = None
    store: bool | None = None
    speech_eagerness: Literal["low", "medium", "high"] | None = None
    safety_identifier: str | None = None
    triggers: list[Json] | None = None


class ForkSettings(Shape):
    audio: ForkAudio | None = None
    delegation: ResponsesDelegation | None = None
    store: bool | None = None


class UpdateSettings(Shape):
    delegation: ClientDelegation | ResponsesDelegation | None = None
    triggers: list[Json] | None = None


class Event(Shape, kw_only=True):
    event_id: str | None = None


class WithSession(Event):
    session: Json


class AudioAppend(Event):
    audio: bytes  # standard base64 on the wire


class TextAppend(Event):
    content: str
    delegation_id: str | None  # may be null, but not absent


class ItemCreate(Event):
    item: Message | CallOutput


_EVENTS: dict[str, type[Event]] = {
    "session.start": WithSession,
    "session.update": WithSession,
    "session.close": Event,
    "session.input_audio.append": AudioAppend,
    "session.input_audio.mute": Event,
    "session.input_audio.unmute": Event,
    "session.thinking.append": TextAppend,
    "session.commentary.append": TextAppend,
    "session.instructions.append": TextAppend,
    "response.item.create": ItemCreate,
    "response.create": Event,
}


def tokens(text: str) -> int:
    return -(-len(text.encode(errors="replace")) // 4)


def read_event(frame: Json) -> Event:
    body = dict(frame)
    kind = body.pop("type", None)
    if not isinstance(kind, str) or kind not in _EVENTS:
        raise Refused("invalid_value", f"There is no client event of type {kind!r}.", "type")
    if isinstance(item := body.get("item"), dict):
        body["item"] = {"type": "message", **item}
    try:
        return msgspec.convert(body, _EVENTS[kind])
    except msgspec.ValidationError as error:
        raise _misshapen(error) from None


def check_start(session: Json) -> None:
    try:
        settings = msgspec.convert(session, Settings)
    except msgspec.ValidationError as error:
        raise _misshapen(error, "session") from None
    delegation = settings.delegation
    if isinstance(delegation, ResponsesDelegation) and not (delegation.responses and delegation.responses.model):
        raise Refused("missing_required_parameter", "The backend needs a model.", "session.delegation.responses.model")
    if tokens(settings.instructions or "") > INSTRUCTION_TOKENS:
        raise Refused("invalid_value", f"Instructions exceed {INSTRUCTION_TOKENS} tokens.", "session.instructions")
    seed = settings.input or []
    for index, message in enumerate(seed):
        part_types = ("output_text", "text") if message.role == "assistant" else ("input_text",)
        if message.content[0].type not in (None, *part_types):
            raise Refused("invalid_value", f"Wrong part type for role {message.role}.", f"session.input[{index}]")
    if sum(tokens(message.content[0].text) + TOKENS_PER_SEED_MESSAGE for message in seed) > SEED_TOKENS:
        raise Refused("invalid_value", f"The history exceeds {SEED_TOKENS} tokens.", "session.input")
    if settings.model == "no-such-model":
        raise Refused("model_not_found", f"There is no model {settings.model}.", "session.model")


def check_change(session: Json, shape: type[ForkSettings | UpdateSettings], delegation_type: str) -> None:
    """Check the settings of an update or a fork against a session that delegates as `delegation_type`."""
    for name in session:
        if name in Settings.__struct_fields__ and name not in shape.__struct_fields__:
            raise Refused("immutable_field_update", f"The session's {name} is fixed.", f"session.{name}")
    try:
        msgspec.convert(session, shape)
    except msgspec.ValidationError as error:
        raise _misshapen(error, "session") from None
    if session.get("delegation") and session["delegation"].get("type") != delegation_type:
        raise Refused("immutable_field_update", "The type of delegation is fixed.", "session.delegation.type")


def _misshapen(error: msgspec.ValidationError, root: str = "") -> Refused:
    problem, _, place = str(error).partition(" - at `$")
    param = root + place.rstrip("`")
    code = "invalid_value"
    if field := re.search(r"(unknown|missing required) field `(.*)`", problem):
        code = "unknown_parameter" if field[1] == "unknown" else "missing_required_parameter"
        param += f".{field[2]}"
    return Refused(code, f"{problem}.", param.lstrip("."))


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
