"""History has what the caller heard: when the call ends, when the app speaks the text itself, and after a crash."""

from contextlib import closing

import anyio
import pytest
from session.stores.calls import ask
from session.stores.virtual import run_virtually
from steering_support import Steered
from support import PROVIDERS

import turnlog
from turnlog.simulation.world.call import Call

TEN_WORDS = "aaa bbb ccc ddd eee fff ggg hhh iii jjj"


def said(state):
    return [message["content"] for message in turnlog.to_messages(state.history) if message["role"] == "assistant"]


def speak(call, text, ms=0):
    call.provider.begin()
    call.provider.say(text, ms) if ms else call.provider.say(text)
    call.provider.finish()


@pytest.mark.parametrize("provider", ["openai", "azure", "xai", "gemini"])
@pytest.mark.parametrize(("seconds", "heard"), [(0.7, "aaa bbb ccc"), (2.1, TEN_WORDS)])
def test_a_hang_up_cuts_what_was_not_played(provider, seconds, heard):
    with Call(provider) as call:
        call.send()
        speak(call, TEN_WORDS, 2000)
        call.advance(seconds)
        call.close()
    assert said(call.session) == said(turnlog.replay(call.session.log)) == [heard]
    assert not any(chunk.clear for chunk in call.app.chunks)


def test_a_hang_up_goes_by_what_the_app_reported():
    with Call("openai") as call:
        call.send()
        call.provider.begin()
        call.provider.say("aaa bbb ", 400)
        call.played()
        call.provider.say("ccc ddd", 400)
        call.provider.finish()
        call.advance(5)
    assert said(call.session) == ["aaa bbb"]


def test_a_call_that_is_suspended_goes_on_from_what_was_heard():
    with Call("openai") as call:
        call.send()
        speak(call, TEN_WORDS, 2000)
        call.advance(0.7)
        call.suspend()
        call.heal()
        assert said(call.session) == ["aaa bbb ccc"]


@pytest.mark.parametrize("listens", [False, True])
def test_an_app_that_never_read_the_audio_keeps_the_whole_reply(listens):
    async def listen(audio):
        async for _ in audio:
            pass

    async def main():
        async with anyio.create_task_group() as tasks, turnlog.connect("openai:gpt-realtime-2.1") as session:
            if listens:
                tasks.start_soon(listen, session.audio())
            reply = await ask(session, TEN_WORDS)
        return said(session) == [reply.text]

    assert run_virtually(main()) is not listens


@pytest.mark.parametrize(
    ("position", "heard"),
    [
        ({"played_chars": 7}, ["aaa bbb"]),
        ({"played_chars": 0}, []),
        ({"played_chars": 500}, [TEN_WORDS]),
        ({"played_ms": 200}, ["aaa"]),
        ({}, [TEN_WORDS]),
    ],
)
def test_text_that_the_app_speaks_is_cut_where_it_says(position, heard):
    with Call("openai", output="text") as call:
        call.send()
        speak(call, TEN_WORDS)
        call.do(call.session.interrupt(**position))
        assert said(call.session) == heard


def test_a_place_in_the_text_counts_over_all_the_responses_of_a_reply():
    with Call("openai", output="text") as call:
        sent = call.send()
        call.provider.begin()
        call.provider.say("One moment.")
        call.provider.call()
        call.provider.finish()
        call.tool_returns()
        speak(call, TEN_WORDS)
        call.do(call.session.interrupt(played_chars=sent.reply.text.index(" bbb")))
        assert said(call.session) == ["One moment.", "aaa"]


def test_text_that_comes_after_an_interruption_was_not_heard():
    with Call("openai", output="text") as call:
        call.send()
        call.provider.begin()
        call.provider.say("aaa bbb")
        call.hold_sends()
        call.interrupt()
        call.provider.say("ccc ddd")
        call.heal()
        assert said(call.session) == ["aaa bbb"]


@pytest.mark.parametrize(("output", "position"), [("audio", 3), ("text", -1), ("text", "3")])
def test_a_place_that_makes_no_sense_is_refused(output, position):
    with Call("openai", output=output) as call:
        task = call.world.loop.create_task(call.session.interrupt(played_chars=position))
        call.settle()
        assert "played_chars" in str(task.exception()) and isinstance(task.exception(), turnlog.UsageError)


@pytest.mark.parametrize(("provider", "output"), [*((provider, "audio") for provider in PROVIDERS), ("openai", "text")])
def test_a_reply_that_was_interrupted_stays_so_after_a_crash(provider, output):
    with Call(provider, output=output) as call:
        sent = call.send()
        while "say" not in call.server.possible_moves() or not (call.app.chunks or output == "text"):
            call.server.proceed() or call.advance(0.1)
            call.settle()
        call.hold_sends()
        call.interrupt()
        responses = len(call.truth.responses)
        call.crash()
        call.heal()
        assert (sent.reply.status, len(call.truth.responses)) == ("interrupted", responses)


@pytest.mark.parametrize(
    ("reports", "seconds", "heard"), [(True, 1.5, TEN_WORDS), (False, 20, TEN_WORDS), (False, 1.5, "aaa bbb")]
)
def test_a_position_is_in_the_last_reply_only_while_the_player_may_lag_behind_the_clock(reports, seconds, heard):
    with closing((call := Call("openai")).world):
        call.send()
        speak(call, TEN_WORDS, 1000)
        call.advance(seconds)
        if reports:
            call.played()
        call.send()
        call.provider.begin()
        call.interrupt(200)
        assert said(call.session) == [heard]


@pytest.mark.parametrize(
    ("text", "heard"),
    [
        ("请提前十五分钟到达并打开 App 操作", "请提前十五分钟到达并"),
        ("こちらは ABC クリニックです", "こちらは ABC"),
        ("请打开 Terminal 操作", "请打开"),
        ("Здравствуйте", ""),
    ],
)
def test_a_cut_keeps_whole_words_only_in_scripts_that_part_them(text, heard):
    with Call("openai") as call:
        call.send()
        speak(call, text, 1000)
        call.advance(0.5)
        call.interrupt()
        assert call.session.history[-1].heard_text == heard


def test_a_transcript_that_is_revised_after_its_cut_gives_the_words_that_were_heard():
    with Steered("openai", {"slow_cancel": True}) as call:
        call.run(call.session.send("Go on"))
        call.provider.begin()
        call.provider.say(TEN_WORDS, 2000)
        call.advance(0.7)
        call.run(call.session.interrupt())
        call.world.server.responses.under_way.message.text = TEN_WORDS.replace("bbb", "BBB")
        call.provider.take_cancel()
        assert said(call.session) == ["aaa BBB ccc"]


TERMS = "Your appointment is on Monday at nine and the fee of forty euros cannot be refunded."


@pytest.mark.parametrize(
    ("ms", "heard"), [(1000, "Your appointment is"), (2500, "Your appointment is"), (3200, TERMS[:22])]
)
def test_words_that_are_ahead_of_their_audio_do_not_count_as_heard(ms, heard):
    with Steered("openai") as call:
        call.user_says("When?")
        call.provider.begin()
        call.provider.say(TERMS, ms)
        call.advance(1.05)
        call.user_says("Sorry?")
        assert said(call.session) == [heard]
        assert [caption.text for _, caption in call.captions if caption.speaker == "assistant"][-1] == heard


def test_a_wide_character_takes_as_long_as_a_syllable():
    with Steered("openai", call_id="rtc_1") as call:
        call.run(call.session.request_reply())
        call.provider.begin()
        call.provider.say("一二三四五六七八九十" * 4, 8000)
        call.provider.finish()
        call.advance(2)
        call.provider.user_starts()
        assert said(call.session) == ["一二三四五六七八九十"]


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("format", ["pcm16", "ulaw"])
def test_the_words_ahead_of_a_tools_given_filler_are_heard_whole(format, background):
    async def look() -> str:
        session = turnlog.current_call().session
        await session.say("One moment.", audio=session.output_format.silence(session.output_format.size_of(3000)))
        await anyio.sleep_forever()

    with Steered("gemini", tools=[turnlog.tool(look, background=background)], audio_format=format) as call:
        call.user_says("Where is it?")
        call.model_starts_saying("I will cancel order twelve")
        call.model_calls("look")
        call.advance(2)
        call.user_says("Wait")
        assert said(call.session)[0] == "I will cancel order twelve"


@pytest.mark.parametrize("provider", ["openai", "xai", "gemini"])
def test_a_reply_that_is_interrupted_in_an_outage_is_not_said_again(provider):
    with Steered(provider) as call:
        asked = call.run(call.session.send("Read me the terms"))
        call.model_starts_saying("The terms")
        call.provider.say(" are long", 6000)
        call.outage(3)
        call.advance(1)
        call.run(call.session.interrupt())
        heard = call.heard
        call.autopilot()
        call.advance(15)
        reply = call.reply_to(asked)
        assert (reply.status, reply.text, call.heard) == ("interrupted", "The terms are long", heard)


def test_a_seed_lacks_the_words_whose_audio_a_drop_cut_off():
    with Steered("openai") as call:
        call.run(call.session.send("When?"))
        call.provider.begin()
        call.provider.say(TERMS, 1000)
        call.drop()
        call.await_connection()
        assert call.context() == ["When?", "Your appointment is"]


def test_a_reply_that_is_interrupted_in_a_second_outage_is_not_said_again():
    with Steered("openai") as call:
        asked = call.run(call.session.send("Read me the terms"))
        call.provider.begin()
        call.provider.say("The terms", 6000)
        call.drop()
        call.await_connection()
        call.outage(2)
        call.run(call.session.interrupt())
        assert call.reply_to(asked).status == "interrupted"


def test_a_converted_reply_is_whole_before_its_turn_is_over():
    with Call("gemini", audio_format="ulaw") as call:
        call.send()
        speak(call, TEN_WORDS, 2000)
        assert not call.truth.responses[0].bills
        assert sum(len(chunk.data) for chunk in call.app.chunks) == call.session.output_format.size_of(2000)


@pytest.mark.parametrize("crashes", [False, True])
def test_the_apps_position_still_cuts_after_a_failover_to_a_model_without_truncation(crashes):
    with Call(["openai", "gemini"]) as call:
        call.fail_over()
        call.advance(3)
        if crashes:
            call.crash()
        call.send()
        speak(call, TEN_WORDS, 2000)
        call.advance(1)
        call.interrupt(played_ms=400)
        call.heal()
        assert call.session.model.startswith("gemini") and said(call.session) == ["aaa bbb"]


def test_a_seed_after_a_crash_has_no_more_of_an_open_reply_than_could_be_played():
    with Steered("openai") as call:
        call.run(call.session.send("When?"))
        call.provider.begin()
        call.provider.say(TERMS, 8000)
        call.advance(1)
        call.provider.say(" That is all.", 1000)
        call.crash()
        assert call.context() == ["When?", "Your appointment is"]


def test_a_summary_leaves_out_a_reply_that_may_yet_be_cut():
    with Steered("openai") as call:
        call.run(call.session.send("When?"))
        speak(call, TEN_WORDS, 10_000)
        call.run(call.session.compact("They asked when.", keep_last=0))
        assert [summary.covers for summary in call.logged(turnlog.events.Compacted)] == [1]


def test_a_cut_in_the_apps_own_synthesis_corrects_a_final_caption():
    with Steered("openai", output="text") as call:
        call.run(call.session.send("When?"))
        speak(call, TEN_WORDS)
        call.run(call.session.interrupt(played_chars=7))
        finals = [caption.text for _, caption in call.captions if caption.final]
        assert finals == ["When?", TEN_WORDS, "aaa bbb"]


def test_the_provider_is_told_of_a_cut_that_many_replies_wait_behind():
    with Call("openai") as call:
        for _ in range(70):
            call.request_reply()
            speak(call, "Word", 200)
        call.advance(0.1)
        call.interrupt()
        assert [response.truncated_ms for response in call.truth.responses] == [100] + [200] * 69
