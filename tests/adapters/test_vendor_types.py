"""Every frame that a session sends must fit the vendor's own types, with no key that they do not know."""

import asyncio
import dataclasses
import enum
import json
import warnings
from typing import Annotated, Literal

import msgspec
import pytest
from google.genai.types import LiveClientMessage, LiveClientSetup, RealtimeInputConfig
from openai.types.live import ClientEvent, ForkClientEvent
from openai.types.realtime import RealtimeClientEvent
from pydantic import TypeAdapter, ValidationError

import turnlog
from turnlog.simulation.autopilot import Autopilot
from turnlog.simulation.servers import sound
from turnlog.simulation.world.world import World


class GeminiSetup(LiveClientSetup):
    realtime_input_config: RealtimeInputConfig | None = None  # the SDK sends it there too, but leaves it undeclared


class GeminiMessage(LiveClientMessage):
    setup: GeminiSetup | None = None


REALTIME, GEMINI = TypeAdapter(RealtimeClientEvent), TypeAdapter(GeminiMessage)
LIVE, FORKED_LIVE = TypeAdapter(ClientEvent), TypeAdapter(ForkClientEvent)
PICTURE = turnlog.Image(b"\x89PNG\r\n\x1a\n\xfb\xff\xfe")
HISTORY = [
    {"role": "system", "content": "The caller is a member."},
    {"role": "user", "content": "Is it cold?"},
    {
        "role": "assistant",
        "tool_calls": [{"id": "c" * 50, "type": "function", "function": {"name": "ping", "arguments": "{}"}}],
    },
    {"role": "tool", "tool_call_id": "c" * 50, "content": "4 degrees"},
    {"role": "assistant", "content": "It is four degrees."},
]


class Cabin(enum.Enum):
    ECONOMY = "economy"
    FIRST = "first"


@dataclasses.dataclass
class Traveller:
    name: Annotated[str, msgspec.Meta(min_length=1, description="As in the passport.")]
    age: Annotated[int, msgspec.Meta(ge=0, le=130)] | None = None


class Leg(msgspec.Struct):
    airports: list[str]
    travellers: list[Traveller]
    cabin: Cabin = Cabin.ECONOMY


async def book(legs: list[Leg], pay: Literal["card", "points"], budget: float | None = None, hold: bool = False):
    """Book a trip."""
    return {"booked": len(legs), "notes": [None, 1.5]}


@turnlog.tool(background=True)
async def ping():
    raise RuntimeError("the line is down")


def validate(types, frame):
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # google-genai only warns of a value that is not in an enum
        # In strict mode google-genai's types take no base64.
        types.validate_json(json.dumps(frame), strict=types is not GEMINI, extra="forbid")


def sent_in_call(model, scenario, **settings):
    """The frames of a call that `scenario` makes on virtual time, with the autopilot as the model."""
    world = World({"gpt-live": {"azure": model.startswith("azure")}})

    async def fly():
        autopilot = Autopilot(world.server)
        while True:
            autopilot.step()
            world.carry_soon()
            await asyncio.sleep(0.05)

    async def call():
        async with turnlog.connect(model, record="frames", **settings) as session:
            flying = asyncio.create_task(fly())
            await scenario(session, world)
            flying.cancel()
        return [record.event for record in turnlog.replay(session.log).records()]

    try:
        events = world.loop.run_until_complete(world.loop.create_task(call(), context=world.context))
    finally:
        world.close()
    frames = (event for event in events if isinstance(event, turnlog.events.FrameRecorded))
    return [json.loads(event.frame) for event in frames if event.direction == "send"]


async def answered(session):
    assert (await session.wait_for_reply()).status == "answered"


async def speak(session):
    format = session.input_format
    await session.send_audio(sound.hum(400, format.encoding, format.rate))
    await asyncio.sleep(0.5)


async def ask(session, world):
    await session.send("Hello.")
    await answered(session)


async def converse(session, world):
    await session.send("The caller is in Oslo.", respond=False)
    for message in ("Hello.", ["What is this?", PICTURE], PICTURE, "Please book it.", "Now ping."):
        await session.send(message)
        await answered(session)
    await speak(session)
    await asyncio.sleep(10)

    await session.send("Repeat all of these many words back to me, slowly, so that there is time to cut in.")
    await anext(session.audio())
    await asyncio.sleep(0.3)
    await session.interrupt()
    await asyncio.sleep(10)

    await session.update(tools=[ping])
    await ask(session, world)
    if not session.model.startswith("gpt-live"):  # its instructions are fixed
        await session.update(instructions="Be briefer.", tools=[])
    await session.request_reply()
    await session.wait_for_reply()
    await reconnect(session, world)


async def reconnect(session, world):
    await session.send("One more thing, before the line drops.")
    await asyncio.sleep(0.3)
    world.drop()
    await answered(session)


async def push_to_talk(session, world):
    await speak(session)
    await session.commit_audio()
    await answered(session)
    if session.model.startswith(("openai", "azure")):
        await speak(session)
        await session.clear_audio()
        await speak(session)
        await session.commit_audio(respond=False)
    await reconnect(session, world)


async def show_video(session, world):
    await session.send_video_frame(PICTURE)
    await ask(session, world)


def kinds(frames):
    """Each frame's type, or for Gemini its member and the members of that."""
    typed = {frame["type"] for frame in frames if "type" in frame}
    members = [(key, body) for frame in frames if "type" not in frame for key, body in frame.items()]
    return typed | {key for key, _ in members} | {inner for _, body in members for inner in body}


def check(types, frames, *expected):
    for frame in frames:
        validate(types, frame)
    assert kinds(frames) >= set(expected)


EVERYTHING = {"instructions": "Be brief.", "tools": [book, ping], "history": HISTORY}
REALTIME_MODELS = ["openai:gpt-realtime-2.1", "azure:gpt-realtime"]
GEMINI_MODELS = [
    "gemini:gemini-2.5-flash-native-audio-latest",
    "gemini:gemini-3.1-flash-live-preview",
    "gemini:gemini-3.8-live",
    "gemini:gemini-3.8-live-extended-thinking",
    "vertex:gemini-live-2.5-flash",
    "vertex:gemini-3.8-live",
]


@pytest.mark.parametrize("model", REALTIME_MODELS)
def test_realtime_conversation(model):
    frames = sent_in_call(model, converse, voice="marin", **EVERYTHING)
    check(REALTIME, frames, "conversation.item.truncate", "response.cancel", "input_audio_buffer.append")
    items = [frame["item"] for frame in frames if "item" in frame]
    assert {item.get("role", item["type"]) for item in items} >= {"user", "assistant", "system", "function_call_output"}


@pytest.mark.parametrize("model", REALTIME_MODELS)
def test_realtime_push_to_talk(model):
    frames = sent_in_call(model, push_to_talk, turn_detection=None)
    check(REALTIME, frames, "input_audio_buffer.commit", "input_audio_buffer.clear")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"output": "text", "transcription": False},
        {"audio_format": "ulaw", "transcription": "whisper-1"},
        {"audio_format": "alaw", "turn_detection": "semantic_vad"},
        {"audio_format": turnlog.AudioFormat("pcm16", 16000), "turn_detection": {"silence_duration_ms": 300}},
        {"options": {"max_output_tokens": 200, "audio": {"output": {"speed": 1.2}}}},
    ],
    ids=str,
)
def test_realtime_settings(settings):
    check(REALTIME, sent_in_call(REALTIME_MODELS[0], ask, **settings), "session.update", "response.create")


def test_realtime_sideband():
    async def cut_in(session, world):
        await session.send("Repeat all of these many words back to me, slowly.")
        await asyncio.sleep(0.6)
        await session.interrupt()
        await asyncio.sleep(1)

    check(REALTIME, sent_in_call(REALTIME_MODELS[0], cut_in, call_id="rtc_1"), "output_audio_buffer.clear")


@pytest.mark.parametrize("model", GEMINI_MODELS)
def test_gemini_conversation(model):
    frames = sent_in_call(model, converse, voice="Puck", **EVERYTHING)
    check(GEMINI, frames, "setup", "clientContent", "toolResponse", "audio", "audioStreamEnd")


@pytest.mark.parametrize("model", GEMINI_MODELS[:3])
def test_gemini_push_to_talk(model):
    check(GEMINI, sent_in_call(model, push_to_talk, turn_detection=None), "activityStart", "activityEnd")


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("gemini:gemini-3.8-live", {"transcription": False, "audio_format": "ulaw"}),
        ("gemini:gemini-3.8-live", {"turn_detection": {"silence_duration_ms": 300, "interrupt_response": False}}),
        ("gemini:gemini-3.8-live", {"options": {"generation_config": {"temperature": 0.5}}}),
        ("vertex:gemini-live-2.5-flash", {"output": "text"}),
    ],
    ids=str,
)
def test_gemini_settings_and_video(model, settings):
    check(GEMINI, sent_in_call(model, show_video, **settings), "setup", "video")


@pytest.mark.parametrize("model", ["gpt-live:gpt-live-1", "azure-gpt-live:gpt-live-1"])
def test_live_conversation(model):
    frames = sent_in_call(model, converse, voice="marin", **EVERYTHING)
    check(LIVE, frames, "session.update", "session.thinking.append", "response.item.create", "session.close")


@pytest.mark.parametrize("audio_format", ["ulaw", "alaw", turnlog.AudioFormat("pcm16", 16000)], ids=str)
def test_live_client_delegation(audio_format):
    async def delegate(messages):
        return "It is raining. " * 60

    async def ask_aloud(session, world):
        await asyncio.sleep(0.5)
        for move in (world.server.user_starts, world.server.user_stops, world.server.delegate):
            move()
        await asyncio.sleep(10)

    frames = sent_in_call("gpt-live:gpt-live-1", ask_aloud, delegate=delegate, audio_format=audio_format)
    check(LIVE, frames, "session.commentary.append", "session.input_audio.append")


def test_live_fork():
    async def drop_at_rest(session, world):
        await ask(session, world)
        world.drop()
        await asyncio.sleep(1)
        await ask(session, world)

    frames = sent_in_call("gpt-live:gpt-live-1", drop_at_rest, profile={"fork": True}, **EVERYTHING)
    _, fork = (number for number, frame in enumerate(frames) if frame["type"] == "session.start")
    check(LIVE, frames[:fork])
    check(FORKED_LIVE, frames[fork:])


@pytest.mark.parametrize(
    ("types", "frame"),
    [
        (REALTIME, {"type": "session.update", "session": {"type": "realtime", "audio": {"input": {"rate": 8000}}}}),
        (REALTIME, {"type": "conversation.item.truncate", "item_id": "a", "content_index": 0, "audio_end_ms": "1"}),
        (LIVE, {"type": "session.start", "session": {"model": "gpt-live-1", "voice": "marin"}}),
        (GEMINI, {"setup": {"generationConfig": {"modalities": ["AUDIO"]}}}),
        (GEMINI, {"setup": {"generationConfig": {"responseModalities": ["SMELL"]}}}),
    ],
)
def test_the_types_refuse_an_unknown_key_or_value(types, frame):
    with pytest.raises((ValidationError, UserWarning)):
        validate(types, frame)
