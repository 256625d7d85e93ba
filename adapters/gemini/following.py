"""Reads the frames that another client sent."""

import base64
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby

import msgspec
from msgspec import structs

from turnlog.adapters import common
from turnlog.adapters.gemini import config, wire
from turnlog.adapters.gemini.calls import Calls
from turnlog.adapters.gemini.port import Port
from turnlog.adapters.gemini.speech import Speech
from turnlog.core import jsontext, wording
from turnlog.core.adapter import Followed
from turnlog.core.log.values import Commit, ImageRef, Json, Message, PastCall, Request, Said, ToolOutput, ToolSpec


class _Declaration(msgspec.Struct):
    name: str = ""
    description: str | None = None
    behavior: str | None = None


class _Tool(msgspec.Struct, rename="camel"):
    function_declarations: list[_Declaration] = []


class _RealtimeConfig(msgspec.Struct, rename="camel"):
    automatic_activity_detection: Json = {}
    activity_handling: str | None = None


class _Tools(msgspec.Struct):
    tools: list[_Tool] = []


class _Update(msgspec.Struct):
    tools: _Tools | None = None


class _Generation(msgspec.Struct, rename="camel"):
    thinking_config: Json | None = None


class _Setup(msgspec.Struct, rename="camel"):
    tools: list[_Tool] = []
    generation_config: _Generation | None = None
    input_audio_transcription: Json | None = None
    realtime_input_config: _RealtimeConfig = msgspec.field(default_factory=_RealtimeConfig)
    session_resumption: Json | None = None
    history_config: Json | None = None
    system_instruction: wire.Turn | None = None


class _Content(msgspec.Struct, rename="camel"):
    turns: list[wire.Turn] | None = None
    turn_complete: bool | None = None


class _Results(msgspec.Struct, rename="camel"):
    function_responses: list[wire.FunctionResponse] = []


class _Sent(msgspec.Struct, rename="camel"):
    setup: _Setup | None = None
    client_content: _Content | None = None
    realtime_input: Json = {}
    tool_response: _Results | None = None
    context_update: _Update | None = None


def follow(port: Port, speech: Speech, calls: Calls, frame: Json) -> Iterator[Followed]:
    if jsontext.too_deep(frame):
        raise jsontext.Malformed("nested too deeply")
    sent = common.shaped(config.camel_keys(frame), _Sent)
    if sent.setup:
        _adopt(port, sent.setup)
    if sent.context_update and sent.context_update.tools:
        calls.remember_tools()
        _declare(port, sent.context_update.tools.tools)
    if sent.client_content:
        yield from _content(port, sent.client_content)
    realtime = sent.realtime_input
    port.microphone_used |= "audio" in realtime or "mediaChunks" in realtime
    if "activityStart" in realtime and not speech.speaking:
        speech.start()
    if isinstance(text := realtime.get("text"), str):
        yield Followed(Message("user", text), respond=True)
    if "activityEnd" in realtime:
        yield Followed(Commit(), respond=True)
    for result in sent.tool_response.function_responses if sent.tool_response else ():
        by_name = (id for id, call in calls.open.items() if call.made.name == result.name)
        yield Followed(_output(result.id or next(by_name, ""), result))


def _adopt(port: Port, setup: _Setup) -> None:
    thinking = setup.generation_config.thinking_config if setup.generation_config else None
    port.adopt_turn_taking(msgspec.to_builtins(setup.realtime_input_config))
    port.resumed = bool((setup.session_resumption or {}).get("handle"))
    port.taking_history = bool((setup.history_config or {}).get("initialHistoryInClientContent"))
    parts = (setup.system_instruction.parts if setup.system_instruction else None) or ()
    port.setup = structs.replace(
        port.setup,
        instructions="\n".join(part.text for part in parts if part.text) or None,
        transcription=setup.input_audio_transcription is not None,
        options={"generationConfig": {"thinkingConfig": thinking}} if thinking else {},
    )
    _declare(port, setup.tools)


def _declare(port: Port, tools: list[_Tool]) -> None:
    default = "NON_BLOCKING" if port.profile.background_by_default else "BLOCKING"
    declared = (declaration for tool in tools for declaration in tool.function_declarations)
    specs = (ToolSpec(d.name, d.description or "", {}, (d.behavior or default) == "NON_BLOCKING") for d in declared)
    port.setup = structs.replace(port.setup, tools=tuple(specs))


def _content(port: Port, content: _Content) -> Iterator[Followed]:
    is_history = port.taking_history
    port.taking_history &= not content.turn_complete
    asks = bool(content.turn_complete) and not is_history
    unanswered: list[PastCall] = []
    said = [said for turn in content.turns or () for said in _turn(port, turn, unanswered)]
    prompt = said.pop() if asks and said and isinstance(said[-1], Message) and said[-1].role == "user" else Request()
    prompt = Request() if prompt == Message("user", wire.PLACEHOLDER) else prompt
    yield from (Followed(item, seed=is_history) for item in said)
    if asks:
        yield Followed(prompt, respond=True)


def _turn(port: Port, turn: wire.Turn, unanswered: list[PastCall]) -> Iterator[Said]:
    """In the order of its parts. A result with no id belongs to the oldest of the `unanswered` calls of its name."""
    for is_round, parts in groupby(turn.parts or (), lambda part: bool(part.function_call or part.function_response)):
        if not is_round:
            yield from _message(port, turn.role, list(parts))
            continue
        for part in parts:
            if call := part.function_call:
                arguments = call.args if isinstance(call.args, dict) else {}
                unanswered.append(PastCall(call.id or port.new_id("call"), call.name or "", arguments))
                yield unanswered[-1]
            if result := part.function_response:
                id = result.id or next((past.call_id for past in unanswered if past.name == result.name), "")
                unanswered[:] = [past for past in unanswered if past.call_id != id]
                yield _output(id, result)


def _message(port: Port, role: str | None, parts: list[wire.Part]) -> Iterator[Message]:
    text = "\n".join(part.text for part in parts if part.text and not part.thought)
    blobs = [part.inline_data for part in parts if part.inline_data]
    if text or blobs:
        images = tuple(_images(port, blobs))
        yield Message(
            "assistant" if role == "model" else "context" if wording.is_tool_note(text) else "user", text, images
        )


def _images(port: Port, blobs: list[wire.Blob]) -> Iterator[ImageRef]:
    for blob in blobs:
        if blob.mime_type.startswith("image/"):
            with suppress(ValueError):  # captures often cut media short, and the turn still took place
                yield port.link.store_image(base64.urlsafe_b64decode(blob.data + "=="), blob.mime_type)


def _output(call_id: str, result: wire.FunctionResponse) -> ToolOutput:
    value = result.response
    lone_output = isinstance(value, dict) and list(value) == ["output"]
    return ToolOutput(call_id, result.name or "", "ok", value["output"] if lone_output else value)
