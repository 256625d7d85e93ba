"""What the app has the assistant say: with its own audio, through the model, and with no interruption."""

import anyio
import pytest
from steering_support import Steered, everywhere, speech

import turnlog
from turnlog import events as ev
from turnlog.simulation.servers import sound

DISCLOSURE = "This call is recorded for training."


@everywhere
def test_given_audio_is_played_exactly_and_the_model_is_told_the_words(provider):
    with Steered(provider) as call:
        began = call.now
        reply = call.reply_to(call.run(call.session.say(DISCLOSURE, speech(1000))))

        assert (reply.status, reply.text, call.heard) == ("answered", DISCLOSURE, speech(1000))
        assert call.now - began == pytest.approx(1, abs=0.11)
        assert call.transcript() == [f"assistant: {DISCLOSURE}"]
        assert sum(DISCLOSURE in text for text in call.context()) == 1 + (provider == "gpt-live")  # voice and backend
        assert not call.world.truth.responses and call.session.usage.responses == 0


@everywhere
def test_the_model_speaks_words_that_have_no_audio_and_the_reply_has_what_it_said(provider):
    with Steered(provider) as call:
        id = call.run(call.session.say("Please hold."))
        call.model_says("Please hold on.")

        assert call.reply_to(id).text == "Please hold on."
        assert call.transcript() == ["assistant: Please hold on."]
        assert "Please hold." in str(call.sent_frames())


@everywhere
def test_instructions_for_one_reply_are_not_the_callers_words(provider):
    with Steered(provider, instructions="Be brief.") as call:
        call.autopilot({"greet": "Welcome."})
        reply = call.reply_to(call.run(call.session.request_reply("Greet the caller.")))

        assert (reply.text, call.transcript()) == ("Welcome.", ["assistant: Welcome."])
        assert call.server.instructions == "Be brief."


def test_they_are_added_to_the_standing_instructions_for_that_reply_alone():
    with Steered("openai", instructions="Be brief.") as call:
        call.autopilot()
        call.run(call.session.request_reply("Greet the caller."))
        call.reply_to(call.run(call.session.send("Hello")))

        assert [r.instructions for r in call.world.truth.responses] == ["Be brief.\n\nGreet the caller.", ""]


@everywhere
def test_what_is_said_comes_in_the_order_of_the_calls(provider):
    with Steered(provider) as call:
        call.autopilot()
        call.run(call.session.say("One."))
        call.run(call.session.say("Two.", speech(300)))
        call.reply_to(call.run(call.session.say("Three.")))

        assert call.transcript() == ["assistant: One.", "assistant: Two.", "assistant: Three."]


@pytest.mark.parametrize("mark", ["clear_audio", "commit_audio"])
def test_the_caller_can_still_cut_in_on_given_audio_after_a_clear_or_a_commit(mark):
    with Steered("openai") as call:
        id = call.run(call.session.say(DISCLOSURE, speech(20_000)))
        call.run(call.session.send("This waits its turn", respond=False))
        call.run(call.session.send_audio(sound.silence(200, "pcm16", 24000)))
        call.run(getattr(call.session, mark)())
        began = call.now
        call.user_says("Stop")

        assert call.reply_to(id).status == "interrupted"
        assert call.now - began < 2


@everywhere
def test_a_barge_in_cuts_given_audio_and_the_model_is_told_only_what_was_heard(provider):
    with Steered(provider) as call:
        id = call.run(call.session.say("one two three four five six", speech(3000)))
        call.advance(1.6)
        call.run(call.session.interrupt()) if provider == "gpt-live" else call.user_says("Stop")
        call.autopilot()
        call.advance(3)

        assert call.reply_to(id).status == "interrupted"
        assert any(chunk.clear for _, chunk in call.chunks)
        told = [text for text in call.context() if "one two" in text]
        assert told and not any("five" in text for text in told)


@everywhere
@pytest.mark.parametrize("audio", [speech(1000), None], ids=["given", "spoken"])
def test_the_provider_gets_silence_until_an_uninterruptible_reply_has_been_heard(provider, audio):
    with Steered(provider) as call:
        id = call.run(call.session.say(DISCLOSURE, audio, interruptible=False))
        call.user_makes_sound()
        assert not call._voice_arrived
        call.autopilot()

        assert call.reply_to(id).status == "answered"
        assert len(call.logged(ev.PlaybackFinished)) == 1
        call.user_makes_sound()
        assert call._voice_arrived


def test_speech_that_was_on_its_way_cancels_it_and_it_is_said_again():
    with Steered("openai") as call:
        call.user_makes_sound()
        id = call.run(call.session.say(DISCLOSURE, interruptible=False))
        call.model_starts_saying("This call")
        call.provider.user_starts("Hello?")
        call.autopilot()
        reply = call.reply_to(id)

        assert reply.status == "answered" and reply.text.endswith(DISCLOSURE)
        assert not any(chunk.clear for _, chunk in call.chunks)


@everywhere
def test_a_disclosure_that_a_crash_cut_short_is_owed_and_is_given_again(provider):
    with Steered(provider) as call:
        id = call.run(call.session.say(DISCLOSURE, speech(2000), interruptible=False))
        call.advance(1)
        call.crash()

        [owed] = call.session.owed
        assert (owed.id, owed.words, owed.needs_audio) == (id, DISCLOSURE, True)
        assert not call.logged(ev.PlaybackFinished) and DISCLOSURE not in str(call.context())
        assert call.run(call.session.say(DISCLOSURE, speech(2000), interruptible=False)) == id
        assert (call.reply_to(id).status, call.heard) == ("answered", speech(2000))
        assert len(call.logged(ev.PlaybackFinished)) == 1


def test_an_app_that_does_not_give_it_again_is_told_and_the_call_goes_on():
    with Steered("openai") as call:
        id = call.run(call.session.say(DISCLOSURE, speech(2000), interruptible=False))
        call.crash()
        reply = call.reply_to(id)
        call.autopilot()

        assert (reply.status, reply.error.code) == ("lost", "audio_not_in_log")
        assert call.reply_to(call.run(call.session.send("Hello"))).status == "answered"


@everywhere
def test_one_that_the_model_spoke_is_asked_for_again_after_a_crash(provider):
    with Steered(provider) as call:
        id = call.run(call.session.say(DISCLOSURE, interruptible=False))
        call.model_starts_saying("This call is")
        call.crash()
        call.autopilot()

        assert call.reply_to(id).text == DISCLOSURE


def test_one_that_was_generated_but_not_played_out_is_asked_for_again_too():
    with Steered("openai") as call:
        id = call.run(call.session.say(DISCLOSURE, interruptible=False))
        call.provider.begin()
        call.provider.say(DISCLOSURE, 3000)
        call.provider.finish()
        call.crash()
        call.autopilot()

        assert call.reply_to(id).status == "answered" and len(call.world.truth.responses) == 2


@everywhere
def test_given_audio_covers_an_outage_and_the_next_connection_is_told_once(provider):
    with Steered(provider) as call:
        call.fail_next_dial(3)
        call.drop()
        call.run(call.session.say("One moment.", speech(3000)))
        assert call.heard == speech(3000) and call.session.state == "reconnecting"
        call.advance(5)

        assert call.transcript() == ["assistant: One moment."]
        assert sum("One moment." in text for text in call.context()) == 1 + (provider == "gpt-live")


def test_a_stream_may_part_samples_and_the_models_audio_waits_behind_it():
    async def stream():
        yield speech(200)[:4801]
        await anyio.sleep(1)
        yield speech(200)[4801:]

    with Steered("openai") as call:
        call.run(call.session.send("Hello"))
        call.run(call.session.say("Wait.", stream()))
        call.model_says("Hi")
        call.advance(1)

        assert call.heard == speech(200) * 2
        assert [chunk.response_id[:4] for _, chunk in call.chunks] == ["give", "give", "resp"]


def test_an_endless_stream_is_read_as_it_plays_and_is_closed_at_an_interrupt():
    seconds, closed = [], []

    async def music():
        try:
            while True:
                seconds.append(1)
                yield speech(1000)
        finally:
            closed.append(True)

    with Steered("openai") as call:
        id = call.run(call.session.say("(music)", music()))
        call.advance(100)
        assert 100 < len(seconds) < 125 and call.session.owed
        call.run(call.session.interrupt())
        call.advance(1)

        assert call.reply_to(id).status == "interrupted" and closed


async def raises():
    yield speech(100)
    raise OSError("the synthesiser is down")


async def hangs():
    await anyio.sleep_forever()
    yield b""


async def ends_in_half_a_sample():
    yield speech(100) + b"x"


@pytest.mark.parametrize(
    ("source", "code"), [(raises, "audio_failed"), (hangs, "audio_stalled"), (ends_in_half_a_sample, "audio_malformed")]
)
def test_a_bad_stream_fails_its_reply_and_the_call_goes_on(source, code):
    with Steered("openai") as call:
        reply = call.reply_to(call.run(call.session.say("Hello.", source(), interruptible=False)))
        call.user_says("Are you there?")
        call.model_says("Yes.")

        assert (reply.status, reply.error.code) == ("failed", code)
        assert call.transcript()[-2:] == ["user: Are you there?", "assistant: Yes."]


def test_once_the_app_reports_playback_only_its_word_counts_as_heard():
    with Steered("openai") as call:
        id = call.run(call.session.say(DISCLOSURE, speech(300), interruptible=False))
        call.do(call.session.played, call.chunks[0][1])
        call.advance(2)
        assert call.session.owed
        call.do(call.session.played, call.chunks[-1][1])

        assert call.run(call.session.wait_for_reply(id), within=0).status == "answered"


def with_filler(background):
    @turnlog.tool(background=background)
    async def look_up() -> str:
        filler.append(await turnlog.current_call().session.say("One moment."))
        await anyio.sleep(6)
        return "Tuesday"

    filler = []
    return look_up, filler


@everywhere
def test_a_tool_can_have_filler_said_while_it_runs(provider):
    look_up, _ = with_filler(background=True)
    with Steered(provider, tools=[look_up]) as call:
        call.user_says("When?")
        call.model_calls("look_up")
        call.model_says("One moment.")
        call.model_says("On Tuesday.")

        assert call.transcript()[-3:] == [
            "assistant: One moment.",
            "result: look_up: Tuesday",
            "assistant: On Tuesday.",
        ]


def test_filler_that_the_model_cannot_speak_in_time_is_not_said_after_the_answer():
    look_up, filler = with_filler(background=False)
    with Steered("gemini", tools=[look_up]) as call:
        call.user_says("When?")
        call.model_calls("look_up")
        call.model_says("On Tuesday.")
        reply = call.reply_to(filler[0])

        assert (reply.status, reply.error.code) == ("silent", "filler_too_late")
        assert "One moment" not in str(call.sent_frames())


def test_filler_does_not_reset_the_limit_on_rounds_of_tools():
    async def again() -> str:
        await turnlog.current_call().session.say("Hm.", speech(100))
        await anyio.sleep(0.2)
        return "again"

    with Steered("openai", tools=[again]) as call:
        call.user_says("Go")
        for _ in range(25):
            call.model_calls("again")
        call.advance(1)

        assert call.sent_frames()[-1]["response"]["tool_choice"] == "none"


def test_guardrails_do_not_judge_the_apps_own_words():
    async def objects(check):
        return turnlog.Verdict(True)

    with Steered("openai", guardrails=[turnlog.Guardrail(objects, hold_audio=True)]) as call:
        call.run(call.session.send("The caller is a member.", role="system"))

        assert call.reply_to(call.run(call.session.say(DISCLOSURE, speech(100)))).status == "answered"
        assert not call.logged(ev.VerdictGiven) and sound.is_loud(call.heard, "pcm16")


WORDS = [f"w{number:03}" for number in range(150)]  # at about an ordinary pace, a third of a second each


async def streamed(ms, *, after=0, raises=False):
    await anyio.sleep(after)
    for _ in range(ms // 200):
        yield speech(200)
        await anyio.sleep(0.15)
    if raises:
        raise ConnectionError


@pytest.mark.parametrize("audio", [lambda: speech(50_000), lambda: streamed(50_000)], ids=["bytes", "stream"])
def test_a_cut_in_long_given_audio_leaves_the_words_that_were_heard(audio):
    with Steered("openai") as call:
        call.run(call.session.say(" ".join(WORDS), audio()))
        call.advance(3.1)
        call.run(call.session.interrupt())

        assert call.context() == [" ".join(WORDS[:9])]
        assert max((caption.text for _, caption in call.captions), key=len) == " ".join(WORDS[:9])


def test_words_whose_audio_never_came_are_not_taken_for_said():
    with Steered("openai") as call:
        reply = call.reply_to(call.run(call.session.say(" ".join(WORDS), streamed(2000, raises=True))))
        call.advance(3)

        assert (reply.status, reply.text) == ("failed", " ".join(WORDS[:6]))
        assert call.context() == [reply.text]


def test_an_interrupt_ends_a_stream_that_has_yet_to_begin():
    with Steered("openai") as call:
        id = call.run(call.session.say("Please hold.", streamed(60_000, after=0.4)))
        call.run(call.session.interrupt())
        call.advance(2)

        assert (call.reply_to(id).status, call.heard) == ("interrupted", b"")
        call.run(call.session.wait_for_playback(), within=0.1)


def test_given_audio_waits_for_a_caller_who_cuts_the_reply_that_it_was_behind():
    with Steered("openai") as call:
        call.run(call.session.send("Read the menu."))
        call.model_starts_saying("Soup,")
        call.run(call.session.say("Your table is ready.", speech(1000)))
        call.model_starts_saying("and then fish,", seconds=6)
        call.user_says("I have a question", seconds=4)
        stopped_at = call.now
        call.advance(2)

        assert next(at for at, chunk in call.chunks if "given" in chunk.response_id) == pytest.approx(
            stopped_at, abs=0.1
        )


def test_a_stream_waits_no_longer_than_bytes_for_a_caller_who_goes_on():
    with Steered("openai") as call:
        call.user_makes_sound()
        call.provider.user_starts("It is a long story")
        call.run(call.session.say("Notice.", streamed(30_000)))
        asked_at = call.now
        call.advance(6)

        assert call.chunks[0][0] - asked_at == pytest.approx(5, abs=0.1)


def test_given_audio_does_not_wait_for_a_turn_whose_reply_the_app_has_cut():
    with Steered("gemini:gemini-2.5-flash-native-audio-latest") as call:
        call.user_says("Read the menu.")
        call.model_starts_saying("Soup, and then fish.", seconds=4)
        call.run(call.session.interrupt())
        call.run(call.session.say("Sorry.", speech(1000)))

        assert "given" in call.chunks[-1][1].response_id


def interrupted_while_its_turn_plays_out(call):
    call.user_makes_sound()
    call.run(call.session.send("Read the menu."))
    call.provider.begin()
    call.provider.say("Soup, and then fish.", 30_000)
    call.provider.finish()
    call.advance(1)
    call.run(call.session.interrupt())


@pytest.mark.parametrize(("model", "seconds"), [("gemini-3.8-live", 0), ("gemini-2.5-flash-native-audio-latest", 7)])
def test_words_do_not_wait_out_a_gemini_turn_that_the_app_has_cut(model, seconds):
    with Steered(f"gemini:{model}") as call:
        interrupted_while_its_turn_plays_out(call)
        call.run(call.session.say("Goodbye."))
        call.advance(seconds + 0.5)

        assert "Goodbye." in str(call.context())


def test_a_note_that_ends_such_a_turn_does_not_cut_given_audio():
    with Steered("gemini:gemini-3.8-live") as call:
        interrupted_while_its_turn_plays_out(call)
        call.hold_sends()
        call.run(call.session.send("The caller is a member.", role="system"))
        call.run(call.session.send("Offer dessert."))
        id = call.run(call.session.say("One moment.", speech(1000)))
        call.release()

        assert call.reply_to(id).status == "answered"


@pytest.mark.parametrize(
    ("seconds", "interruptible", "last"), [(3, True, "interrupted"), (6, True, "interrupted"), (6, False, "answered")]
)
def test_a_barge_in_cuts_given_sentences_however_many_have_been_read_ahead(seconds, interruptible, last):
    with Steered("openai") as call:
        ids = [call.run(call.session.say(words, speech(seconds * 1000))) for words in ("One.", "Two.", "Three.")]
        call.advance(1)
        if not interruptible:
            ids.append(call.run(call.session.say(DISCLOSURE, speech(6000), interruptible=False)))
        call.user_says("Stop.")
        call.autopilot()
        assert call.reply_to(ids[-1]).status == last


def behind_a_long_reply(call, *sentences):
    call.run(call.session.send("Go on"))
    call.provider.begin()
    call.provider.say("A long reply", 25_000)
    call.provider.finish()
    return [call.run(call.session.say(words, speech(3000))) for words in sentences]


def test_a_barge_in_cuts_given_sentences_that_wait_behind_a_long_reply():
    with Steered("openai") as call:
        ids = behind_a_long_reply(call, "One.", "Two.", "Three.")
        call.user_says("Stop.")
        assert [call.reply_to(id).status for id in ids] == ["interrupted"] * 3


@pytest.mark.parametrize("leave", ["close", "suspend"])
@pytest.mark.parametrize("is_slow", [False, True])
def test_given_audio_that_was_still_to_come_at_the_end_is_not_heard(leave, is_slow):
    async def slow():
        yield speech(1000)
        await anyio.sleep(5)

    with Steered("openai") as call:
        call.run(call.session.say(DISCLOSURE, slow())) if is_slow else behind_a_long_reply(call, DISCLOSURE)
        call.advance(2)
        call.run(getattr(call.session, leave)())
        messages = turnlog.to_messages(turnlog.replay(call.session.log).history)
        assert [each["content"] for each in messages if "This" in each["content"]] == ["This call is"] * is_slow


def test_a_stream_is_read_only_ten_seconds_ahead():
    given = []

    async def music():
        while True:
            given.append(0.5)
            yield speech(500)

    with Steered("openai") as call:
        call.run(call.session.say("Please hold.", music()))
        assert 10 <= sum(given) <= 11
        call.advance(30)
        assert 35 <= sum(given) <= 41


@pytest.mark.parametrize("hangs_up", [False, True])
def test_a_player_that_has_fallen_behind_is_not_cut_while_it_reports(hangs_up):
    with Steered("openai") as call:
        call.run(call.session.say(DISCLOSURE, speech(8000), interruptible=False))
        if hangs_up:
            call.begin(call.session.hang_up())
        for number, (_, chunk) in enumerate(list(call.chunks)):
            call.do(call.session.played, chunk)
            call.advance(0.1 if number else 15)
        assert not call.logged(ev.PlaybackCut) and call.logged(ev.PlaybackFinished)


@pytest.mark.parametrize("provider", ["openai", "xai", "gemini"])
@pytest.mark.parametrize("drops", [False, True])
def test_a_tool_that_interrupts_its_own_music_leaves_the_question_its_answer(provider, drops):
    async def look_up() -> str:
        session = turnlog.current_call().session
        await session.say("Please hold.", speech(30_000))
        await anyio.sleep(5)
        await session.interrupt()
        await anyio.sleep(2)
        return "Found"

    with Steered(provider, tools=[look_up]) as call:
        asked = call.run(call.session.send("Where is it?"))
        call.model_calls("look_up")
        call.advance(6)
        if drops:
            call.drop()
        call.model_says("Here.")
        reply = call.reply_to(asked)
        assert (reply.status, reply.text) == ("answered", "Here.")


@everywhere
@pytest.mark.parametrize("seconds", [2, 60], ids=["raises", "times out"])
def test_hold_music_ends_when_its_tool_has_failed(provider, seconds):
    async def music():
        while True:
            yield bytes(4800)

    async def weather() -> str:
        await turnlog.current_call().session.say("Music", audio=music())
        await anyio.sleep(seconds)
        raise turnlog.ToolError("It is down.")

    with Steered(provider, tools=[turnlog.tool(weather, timeout=5)]) as call:
        call.autopilot()
        reply = call.reply_to(call.run(call.session.send("weather please")))
        assert call.run(call.session.wait_for_idle(1), within=25)
        assert call.chunks[-1][1].response_id == reply.response_ids[-1]


def test_short_filler_that_is_still_streaming_outlives_a_tool_that_fails():
    async def words():
        for _ in range(3):
            yield speech(400)
            await anyio.sleep(0.3)

    async def weather() -> str:
        await turnlog.current_call().session.say("One moment.", audio=words())
        raise turnlog.ToolError("It is down.")

    with Steered("openai", tools=[weather]) as call:
        call.autopilot()
        call.reply_to(call.run(call.session.send("weather please")))
        call.advance(3)
        assert [entry.audio_ms for entry in call.session.history if getattr(entry, "given", False)] == [1200]
