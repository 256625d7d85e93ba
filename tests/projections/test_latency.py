import pytest
import trio
from autopilot_support import call, microphone, speak, virtual
from support import PROVIDERS
from written_call import WrittenCall, book_a_table

import turnlog
from turnlog._transport.network import NETWORK
from turnlog.core.log import events as ev
from turnlog.core.log.values import Setup
from turnlog.simulation import Call
from turnlog.simulation.autopilot import Script
from turnlog.simulation.findings import script as do
from turnlog.simulation.servers import sound


def measured(call):
    return turnlog.replay(call.log).latency


def seconds(spans):
    return [span.seconds for span in spans]


def test_a_wait_runs_through_tools_and_outages():
    latency = measured(book_a_table(WrittenCall()).end())
    assert seconds(latency.replies) == [0.5 + 1.4 + 0.5, 0.42, 3.96]
    assert seconds(latency.tools) == [1.4, 0.9]
    assert [(span.id, span.seconds) for span in latency.reconnects] == [("closed", 1.9)]


def test_words_before_a_tool_call_end_the_wait():
    call = WrittenCall()
    asked = call.user_says("Weather?")
    response = call.model_begins(asked, "One moment", after=0.3)
    call.add(ev.CallAssembled(response, "c", "weather", {}))
    call.model_ends(response, asked)
    call.model_says("c", "Sunny", after=4)
    assert seconds(measured(call).replies) == [0.3]


def test_a_response_that_is_still_speaking_counts():
    call = WrittenCall()
    call.model_begins(call.user_types("Hello"), "Good morning", after=0.3)
    assert seconds(measured(call).replies) == [0.3]


def test_the_end_of_a_response_says_whose_wait_it_ended():
    call = WrittenCall()
    first = call.user_types("One")
    call.add(1)
    second = call.user_types("Two")
    call.model_ends(call.model_begins(first, "Two it is"), second)
    assert [(span.id, span.seconds) for span in measured(call).replies] == [(second, 0.5)]


def test_a_reply_that_is_lost_and_given_again_counts_once():
    call = WrittenCall()
    asked = call.user_says("Hello")
    call.model_begins(asked, "Good")
    call.drop()
    call.add(2, ev.ConnectionOpened())
    call.model_says(asked, "Good morning")
    assert seconds(measured(call).replies) == [0.5]


def test_speech_that_began_before_a_prompt_does_not_measure_it():
    call = WrittenCall()
    response = call.model_begins(first := call.user_says("Hello"), "Good morning")
    call.add(ev.ResponseEnded(response, "completed", (first, call.user_types("And?"))))
    assert [span.id for span in measured(call).replies] == [first]


@pytest.mark.parametrize(("output", "expected"), [("text", [0.7]), ("audio", [])])
def test_text_ends_the_wait_only_when_the_output_is_text(output, expected):
    call = WrittenCall(output=output)
    response = call.model_begins(call.user_types("Hello"))
    call.add(ev.TextGenerated(response, "Hmm", channel="reasoning"), 0.2, ev.TextGenerated(response, "Hi"))
    assert seconds(measured(call).replies) == expected


def test_an_outage_spans_its_failed_dials_and_the_first_dial_is_none():
    call = WrittenCall()
    call.drop()
    call.add(1, ev.ConnectionDropped("dial_failed"), 2, ev.ConnectionOpened())
    assert [(span.id, span.seconds) for span in measured(call).reconnects] == [("closed", 3)]

    call.ledger.log.fresh.clear()
    call.ledger.log.length = 0
    call.add(ev.SessionConfigured(Setup(model="openai:a")), ev.ConnectionDropped("dial_failed"), ev.ConnectionOpened())
    assert measured(call).reconnects == ()


# Real sessions, against a stopwatch held by the app


async def get_weather(city: str) -> str:
    """The weather."""
    await trio.sleep(0.7)
    return "sunny"


async def note_first_sound(audio, times):
    await anext(audio)
    times.append(trio.current_time())


async def first_sound_of_reply(session, prompt):
    """When the app got it, by the log's clock. The test's clock and the log's both start at zero."""
    times = []
    async with trio.open_nursery() as tasks:
        tasks.start_soon(note_first_sound, session.audio(), times)
        await prompt(session)
        await session.wait_for_reply()
    return times[0]


@pytest.mark.parametrize("provider", PROVIDERS)
@virtual
async def test_a_typed_question_with_a_tool_round(provider):
    async with call(provider, tools=[get_weather]) as session:
        await trio.sleep(1)
        sent = trio.current_time()
        heard = await first_sound_of_reply(session, lambda session: session.send("Weather in Oslo?"))
    latency = turnlog.replay(session.log).latency
    assert seconds(latency.replies) == [pytest.approx(heard - sent, abs=0.001)]
    assert seconds(latency.tools) == [0.7] and heard - sent > 0.7


@pytest.mark.parametrize("words", ["Good morning", "Weather in Oslo?"])
@pytest.mark.parametrize("provider", PROVIDERS)
@virtual
async def test_a_spoken_turn(provider, words):
    async with call(provider, Script([words]), tools=[get_weather]) as session:
        began = trio.current_time()
        heard = await first_sound_of_reply(session, speak)
    (wait,) = turnlog.replay(session.log).latency.replies
    assert wait.start + wait.seconds == pytest.approx(heard, abs=0.001)
    assert wait.inferred == (provider == "gpt-live")
    if wait.inferred:
        assert began < wait.start < began + 0.6
    else:  # 600 ms of voice, then the 400 ms of silence that voice detection waits for
        assert wait.start == pytest.approx(began + 1, abs=0.05)


@pytest.mark.parametrize("provider", [provider for provider in PROVIDERS if provider != "gpt-live"])
@virtual
async def test_push_to_talk_counts_from_the_commit(provider):
    async with call(provider, turn_detection=None) as session:
        await microphone(session, sound.hum, 600)
        committed = trio.current_time()
        heard = await first_sound_of_reply(session, lambda session: session.commit_audio())
    assert seconds(turnlog.replay(session.log).latency.replies) == [pytest.approx(heard - committed, abs=0.001)]


@pytest.mark.parametrize("provider", PROVIDERS)
@virtual
async def test_a_reconnect(provider):
    async with call(provider) as session:
        times = {}
        records = session.events()
        NETWORK.get().server.expire()
        async for record in records:
            times.setdefault(record.event.type, trio.current_time())
            if "connection.opened" in times:
                break
    gap = times["connection.opened"] - times["connection.dropped"]
    assert seconds(turnlog.replay(session.log).latency.reconnects) == [pytest.approx(gap, abs=0.001)] and gap > 0


def test_the_wait_for_speech_that_is_sent_again_counts_from_when_the_caller_stopped():
    with Call("openai") as played:
        played.send_audio()
        do.play(played, "user_starts user_stops")
        played.outage(4)
        while not played.connected:
            played.advance(0.5)
        do.play(played, "user_starts user_stops begin say")
        answered_at = played.world.loop.time()
    [wait] = turnlog.replay(played.session.log).latency.replies
    assert answered_at >= 4 and (wait.start, wait.seconds) == (0, answered_at)
