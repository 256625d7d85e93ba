"""The autopilot as a real session meets it, on virtual time and with no socket."""

from typing import Literal

import msgspec
import pytest
import trio
import trio.testing
from autopilot_support import call, microphone, speak, virtual

import turnlog
from turnlog._transport.network import NETWORK
from turnlog.simulation.arguments import calls_for
from turnlog.simulation.autopilot import STAND_IN, Script
from turnlog.simulation.providers import PROVIDERS, provider_named
from turnlog.simulation.servers import sound

everywhere = pytest.mark.parametrize("provider", PROVIDERS)


def said(session):
    return [entry.text for entry in session.history if entry.kind == "user"]


async def get_weather(city: str) -> str:
    """The weather."""
    return f"sunny in {city}"


async def get_time(city: str) -> str:
    """The time."""
    return "noon"


@everywhere
@virtual
async def test_each_typed_message_is_answered_in_words(provider):
    async with call(provider, tools=[get_weather]) as session:
        for text in ("Good morning.", "Привет, 世界 🌍"):
            await session.send(text)
            reply = await session.wait_for_reply()
            assert (reply.status, reply.text, reply.tool_calls) == ("answered", f"You said: {text}", ())


@everywhere
@virtual
async def test_speech_is_heard_as_the_script_and_then_as_the_stand_in(provider):
    async with call(provider, Script(["When do you open?"], {"OPEN": "At nine."})) as session:
        await speak(session)
        assert (await session.wait_for_reply()).text == "At nine."
        await session.wait_for_playback()
        await speak(session)
        assert (await session.wait_for_reply()).text == f"You said: {STAND_IN}"
    assert said(session) == ["When do you open?", STAND_IN]


@everywhere
@virtual
async def test_silence_is_no_turn_and_a_short_pause_does_not_end_one(provider):
    async with call(provider) as session:
        await microphone(session, sound.silence, 1000)
        assert (session.owed, session.pending, session.history) == ((), (), ())
        await microphone(session, sound.hum, 400)
        await microphone(session, sound.silence, 200)
        await speak(session)
        await session.wait_for_reply()
    assert said(session) == [STAND_IN]


@pytest.mark.parametrize("audio_format", ["pcm16", "ulaw", "alaw"])
@virtual
async def test_a_turn_ends_when_the_audio_just_stops(audio_format):
    async with call("openai", audio_format=audio_format) as session:
        await microphone(session, sound.hum, 300)
        assert (await session.wait_for_reply()).text == f"You said: {STAND_IN}"


@pytest.mark.parametrize("provider", ["openai", "xai", "gemini"])
@virtual
async def test_push_to_talk_takes_its_transcripts_from_the_script(provider):
    async with call(provider, Script(["One.", "Two."]), turn_detection=None) as session:
        for expected in ("One.", "Two."):
            await microphone(session, sound.hum, 300)
            assert (await session.wait_for_reply(await session.commit_audio())).text == f"You said: {expected}"


@everywhere
@pytest.mark.parametrize("spoken", [False, True])
@virtual
async def test_a_word_of_a_tools_name_calls_it_and_the_result_is_reported(provider, spoken):
    question = "How is the weather in Oslo?"
    async with call(provider, Script([question]), tools=[get_weather, get_time]) as session:
        await (speak(session) if spoken else session.send(question))
        reply = await session.wait_for_reply()
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("get_weather", {"city": "Oslo"})]
    assert reply.text == "The result is: sunny in Oslo"


@everywhere
@virtual
async def test_two_tools_are_called_together(provider):
    async with call(provider, tools=[get_weather, get_time]) as session:
        await session.send("Weather and time in Oslo?")
        reply = await session.wait_for_reply()
    assert [call.name for call in reply.tool_calls] == ["get_weather", "get_time"]
    assert "sunny in Oslo" in reply.text and "noon" in reply.text


@everywhere
@virtual
async def test_a_reply_comes_at_the_pace_of_speech_and_can_be_talked_over(provider):
    story = " ".join(f"word{number}" for number in range(50))
    async with call(provider, Script(["Stop."], {"story": story})) as session:
        asked = await session.send("A story, please.")
        await microphone(session, sound.silence, 1500)
        await speak(session)
        cut = await session.wait_for_reply(asked)
        assert cut.text.startswith("word0 word1 word2") and "word12" not in cut.text
        assert (await session.wait_for_reply()).text == "You said: Stop."


@everywhere
@pytest.mark.parametrize("after", ["input.joined", "tool.started", "tool.finished", "response.audio_began"])
@virtual
async def test_a_tool_round_survives_a_drop_and_the_tool_is_called_once(provider, after):
    runs = []

    async def charge(card: str) -> str:
        """Takes the money."""
        runs.append(card)
        await trio.sleep(1)
        return "paid"

    async with call(provider, tools=[charge]) as session:
        events = session.events()
        await session.send("Please charge Visa")
        while (await anext(events)).event.type != after:
            pass
        NETWORK.get().cut = True
        reply = await session.wait_for_reply()
        assert len(NETWORK.get().server.truth.conversations) == 2
    assert (reply.status, runs) == ("answered", ["Visa"])
    assert reply.text.endswith("The result is: paid")


@everywhere
@virtual
async def test_a_bare_request_is_answered(provider):
    async with call(provider) as session:
        await session.request_reply()
        assert (await session.wait_for_reply()).text == "How can I help?"


def test_an_unknown_provider_is_refused_with_the_known_ones():
    with pytest.raises(turnlog.ConfigError, match=r"'acme'.*openai, azure"):
        provider_named("acme")


@pytest.mark.parametrize(
    ("message", "called"),
    [
        ("get the weather", ["get_weather"]),
        ("WEATHER and time", ["get_weather", "get_time"]),
        ("my order", ["findOrder"]),
        ("sometimes weatherproof", []),
    ],
)
def test_tools_are_picked_by_whole_words(message, called):
    tools = {"get_weather": {}, "get_time": {}, "findOrder": {}}
    assert [name for name, _ in calls_for(message, tools)] == called


class Guest(msgspec.Struct):
    name: str
    friend: "Guest | None" = None


class Booking(msgspec.Struct):
    guest: Guest
    city: str
    seats: int
    price: float
    room: Literal["indoors", "garden"]
    wishes: list[str]
    note: str | None
    paid: bool


def test_arguments_fit_the_schema_and_come_from_the_message():
    [(_, arguments)] = calls_for("Book for Ada in Oslo, 4 seats at 12.5, garden", {"book": _inlined(Booking)})
    expected = Booking(Guest("Ada"), "Oslo", 4, 12.5, "garden", ["Oslo"], "Oslo", True)
    assert msgspec.convert(arguments, Booking) == expected


def test_arguments_keep_to_bounds_and_read_geminis_spelling():
    schema = {"type": "OBJECT", "properties": {"n": {"type": "INTEGER", "maximum": 6}}, "required": ["n"]}
    assert calls_for("roll 20", {"roll": schema}) == [("roll", {"n": 6})]


def _inlined(struct):
    definitions = msgspec.json.schema(struct)["$defs"]
    return definitions[struct.__name__] | {"$defs": definitions}
