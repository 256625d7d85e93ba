"""A call is made on one provider, printed as a test, and that test is run on each."""

import ast
import asyncio
import functools
import itertools
import os
import sys
import types

import pytest
from cli_support import finish, run, start, write_log
from written_call import WrittenCall, book_a_table, tone

import turnlog
from turnlog.core.log import events as ev
from turnlog.core.log.values import Problem
from turnlog.projections import spans as sp
from turnlog.projections.timeline import Timeline
from turnlog.simulation import ScriptedCall

FIVE = ["openai", "azure", "xai", "gemini", "gpt-live"]
THREE = ["openai", "gemini", "gpt-live"]  # a protocol each
MODEL = "openai:gpt-realtime-2.1"


async def weather(city: str) -> str:
    """Today's weather."""
    await asyncio.sleep(1.5)
    return f"Rain in {city}"


async def forecaster(microphone, **settings):
    async with turnlog.connect(MODEL, **{"tools": [weather]} | settings) as session:
        await session.send_audio(microphone)


def logged(folder, provider, handler, story):
    with ScriptedCall(provider) as call:
        call.start(handler(call.microphone()))
        call.await_connection()
        story(call)
        call.result()
        (log := folder / "call.jsonl").write_bytes(b"\n".join(call.session.log.read()))
        return log, call.transcript()


def script(log, *options):
    ran = run("script", log, *options)
    assert (ran.status, ran.err) == (0, "")
    return ran.out


@pytest.fixture
def play(monkeypatch):
    def play(source, provider, handler):
        monkeypatch.setitem(sys.modules, "app", types.SimpleNamespace(handler=handler))
        exec(source, names := {})
        with ScriptedCall(provider) as call:
            names["test_the_call"](call)
            return call

    return play


def words(transcript):
    """Providers mark a cut in their own ways."""
    return [line.partition(" [")[0] for line in transcript]


def a_bit_of_everything(call):
    call.advance(2)
    call.user_says("Is it wet in Oslo?")
    call.advance(0.7)
    call.model_calls_together(("weather", {"city": "Oslo"}), ("weather", {"city": "Bergen"}))
    call.advance(2.4)
    call.model_starts_saying("It rains in both, and")
    call.user_says("And Rome?")
    call.advance(1.2)
    call.model_calls("weather", city="Rome")
    call.advance(2)
    call.model_says("There too.")
    call.advance(6)
    call.fail_next_dial(2)
    call.drop()
    call.await_connection()
    call.advance(3)
    call.user_says("Thank you")
    call.advance(0.4)
    call.model_says("Goodbye.")
    call.advance(1)
    call.user_hangs_up()


def outline(log):
    kinds = ("speech.started", "call.assembled", "response.audio_began", "connection.dropped", "session.ended")
    return [(record.event.type, record.at) for record in turnlog.replay(log).records() if record.event.type in kinds]


@pytest.mark.parametrize("played_on", FIVE)
@pytest.mark.parametrize("made_on", THREE)
def test_a_call_keeps_its_order_barge_in_tools_and_drops_on_any_provider(made_on, played_on, tmp_path, play):
    log, transcript = logged(tmp_path, made_on, forecaster, a_bit_of_everything)
    call = play(script(log), played_on, forecaster)
    assert words(call.transcript()) == words(transcript)
    assert any(line.startswith("assistant: It rains in both, and [") for line in call.transcript())
    assert [kind for kind, _ in outline(call.session.log)] == [kind for kind, _ in outline(log)]


@pytest.mark.parametrize("provider", FIVE)
def test_a_call_keeps_its_timing(provider, tmp_path, play):
    def pauses(log):
        return [later - at for (_, at), (_, later) in itertools.pairwise(outline(log))]

    log, _ = logged(tmp_path, "openai", forecaster, a_bit_of_everything)
    wanted = pauses(log)
    for after_reply in (4, 6, 11) if provider == "gpt-live" else ():
        wanted[after_reply] += 2  # it is over only after that much quiet
    assert pauses(play(script(log), provider, forecaster).session.log) == pytest.approx(wanted, abs=0.15)


@pytest.mark.parametrize("provider", FIVE)
def test_a_stall_in_mid_reply_is_played_again(provider, tmp_path, play):
    def story(call):
        call.user_says("Hello")
        call.model_starts_saying("Good morning")
        call.advance(1.5)
        call.model_says("and how are you?")
        call.advance(3)
        call.user_hangs_up()

    log, transcript = logged(tmp_path, "openai", forecaster, story)
    source = script(log)
    assert "starts_saying('Good morning', seconds=0.4)\n    call.advance(1.5)\n" in source
    assert play(source, provider, forecaster).transcript() == transcript


@pytest.mark.parametrize("provider", FIVE)
def test_speech_keeps_its_length_so_a_barge_in_keeps_its_place(provider, tmp_path, play):
    call = WrittenCall()
    asked = call.user_says("Please tell me a story that is not too long")
    story = call.model_begins(asked, "Once upon a time there was")
    call.ledger.audio_ms[story] = 5000
    call.model_ends(story, asked)
    call.add(1.4)
    call.model_says(
        call.user_says("Not that one please", cutting=ev.PlaybackCut(story, 2000, 5000)), "Then goodbye now."
    )
    call.add(3)
    played = turnlog.replay(play(script(call.end().save(tmp_path / "call.jsonl")), provider, forecaster).session.log)
    timeline = Timeline()
    for record in played.records():
        timeline.add(record)
    voices = [span for span in timeline.finish() if isinstance(span, sp.Speech | sp.Playback)]
    question, reply, barge_in, goodbye = sorted(voices, key=lambda span: span.start)
    assert [question.seconds, reply.seconds, goodbye.seconds] == pytest.approx([3, 2, 0.9], abs=0.05)
    assert (reply.start, barge_in.start, barge_in.seconds) == pytest.approx((3.5, 5.5, 1.2), abs=0.05)


@pytest.mark.parametrize("provider", THREE)
def test_a_long_turn_with_no_transcript_is_no_silence(provider, tmp_path, play):
    call = WrittenCall()
    call.add(ev.SpeechStarted("s", expects_reply=True), 12, ev.SpeechStopped("s"), ev.SpeechJoined("s"))
    call.model_says("s", "I see.")
    played = play(script(call.end().save(tmp_path / "call.jsonl")), provider, forecaster)
    (silence,) = turnlog.replay(played.session.log).silences
    assert silence.start + silence.seconds == pytest.approx(12.5) and silence.seconds < 2


@pytest.mark.parametrize("provider", FIVE)
def test_a_reply_that_a_long_outage_cut_is_said_again(provider, tmp_path, play):
    def story(call):
        call.user_says("Tell me a story")
        call.model_starts_saying("Once upon")
        call.hold_frames()
        call.drop()
        call.advance(3)
        call.release()
        call.model_says("Once upon a time.")
        call.user_hangs_up()

    log, _ = logged(tmp_path, "openai", forecaster, story)
    call = play(script(log), provider, forecaster)
    assert words(call.transcript())[1:] == ["assistant: Once upon", "assistant: Once upon a time."]
    assert [outage.seconds for outage in turnlog.replay(call.session.log).latency.reconnects] == [pytest.approx(3)]


@pytest.mark.parametrize("provider", FIVE)
def test_words_before_a_call_do_not_stop_any_provider(provider, tmp_path, play):
    def story(call):
        call.user_says("Is it wet in Oslo?")
        call.model_starts_saying("Let me look.")
        call.model_calls("weather", city="Oslo")
        call.model_says("It is.")
        call.user_hangs_up()

    log, _ = logged(tmp_path, "openai", forecaster, story)
    transcript = play(script(log), provider, forecaster).transcript()
    assert transcript[-2:] == ["result: weather: Rain in Oslo", "assistant: It is."]
    assert ("assistant: Let me look." in transcript) == (provider != "gpt-live")


@pytest.mark.parametrize("provider", THREE)
def test_filler_during_a_tool_is_said_before_its_call(provider, tmp_path, play):
    call = WrittenCall("gpt-live:gpt-live-1")
    work = call.model_begins(asked := call.user_says("Is it wet in Oslo?"))
    call.add(ev.CallAssembled(work, "c", "weather", {"city": "Oslo"}), ev.ToolStarted("c"))
    call.model_ends(work, asked)
    call.add(ev.ResponseEnded(call.model_begins("c", "One moment."), "completed", ("c",), final=False), 1)
    call.ledger.finish_call("c", "ok", "Rain")
    call.model_says("c", "It is.")
    transcript = play(script(call.end().save(tmp_path / "call.jsonl")), provider, forecaster).transcript()
    filler = ["assistant: One moment."] * (provider != "gpt-live")
    assert [line for line in transcript if line.startswith("assistant")] == [*filler, "assistant: It is."]


@pytest.mark.parametrize("provider", FIVE)
def test_a_tool_s_say_that_ran_on_into_the_answer_is_a_reply_of_its_own(provider, tmp_path, play):
    @turnlog.tool(background=True)
    async def weather(city: str) -> str:
        await asyncio.sleep(2)  # until GPT-Live takes the caller's turn to be over
        await turnlog.current_call().session.say("One moment.")
        await asyncio.sleep(1.5)
        return f"Rain in {city}"

    def story(call):
        call.autopilot({"rain": "It rains."})
        call.user_says("The weather in Oslo?")
        call.advance(12)
        call.user_hangs_up()

    handler = functools.partial(forecaster, tools=[weather])
    log, transcript = logged(tmp_path, "gpt-live", handler, story)
    assert "assistant: One moment. It rains." in transcript
    said = [line for line in play(script(log), provider, handler).transcript() if line.startswith("assistant: ")]
    assert said == ["assistant: One moment.", "assistant: It rains."]


@pytest.mark.parametrize("provider", FIVE)
def test_a_caller_who_gave_up_on_a_slow_tool_is_a_failure_until_the_app_plays_something(provider, tmp_path, play):
    def app(music):
        async def weather(city: str) -> str:
            if music:
                await turnlog.current_call().session.say("Please hold.", audio=tone(0.1) * 200)
            await asyncio.sleep(25)
            return "Rain"

        return functools.partial(forecaster, tools=[weather])

    def story(call):
        call.user_says("Is it wet in Oslo?")
        call.model_calls("weather", city="Oslo")
        call.advance(18)
        call.user_hangs_up()

    source = script(logged(tmp_path, "openai", app(music=False), story)[0])
    with pytest.raises(AssertionError) as failure:
        play(source, provider, app(music=False))
    assert failure.type is AssertionError
    play(source, provider, app(music=True))


@pytest.mark.parametrize("provider", FIVE)
def test_a_caller_who_speaks_during_a_tool_keeps_their_place(provider, tmp_path, play):
    def story(call):
        call.user_says("Is it wet in Oslo?")
        call.model_calls("weather", city="Oslo")
        call.advance(1)
        call.user_says("Hello?")
        call.advance(1)
        call.model_says("It is.")
        call.user_hangs_up()

    log, _ = logged(tmp_path, "openai", forecaster, story)
    call = play(script(log), provider, forecaster)
    assert call.received()[:2] == ["user: Is it wet in Oslo?", "user: Hello?"]  # and only then the result
    assert "assistant: It is." in call.transcript()


def test_speech_that_runs_on_over_a_call_is_said_after_its_result(tmp_path, play):
    call = WrittenCall("gpt-live:gpt-live-1")
    asked = call.user_says("Is it wet in Oslo?")
    speech = call.model_begins(asked, "Let me look. It is.")
    call.model_ends(speech, call.tool_round(asked, "weather", {"city": "Oslo"}, "Rain"))
    transcript = play(script(call.end().save(tmp_path / "call.jsonl")), "openai", forecaster).transcript()
    assert transcript[-2:] == ["result: weather: Rain in Oslo", "assistant: Let me look. It is."]


@pytest.mark.parametrize("provider", THREE)
def test_an_imported_message_and_its_request_are_one_input(provider, tmp_path, play):
    call = play(script(write_log(tmp_path)), provider, forecaster)
    assert call.transcript() == ["user: Weather in Oslo?", "assistant: Sunny."]


async def steering(microphone, keys=True):
    async with turnlog.connect(MODEL, history=[{"role": "user", "content": "I called before"}]) as session:
        listening = asyncio.create_task(session.send_audio(microphone))
        session.mute()
        await session.wait_for_reply(await session.say("This call is recorded.", audio=tone(1)))
        session.mute(False)
        if keys:
            await session.send_keys("42#")
        async for reply in session.replies():
            if "Goodbye" in reply.text:
                await session.hang_up()
                break
        await listening


def steered(call):
    call.advance(1.5)
    call.model_says("Forty-two it is.")
    call.advance(1)
    call.user_says("That is all")
    call.model_says("Goodbye.")


@pytest.mark.parametrize("provider", FIVE)
@pytest.mark.parametrize("app_has_keys", [True, False])
def test_what_the_app_did_is_not_played_for_it(provider, app_has_keys, tmp_path, play):
    log, transcript = logged(tmp_path, "openai", steering, steered)
    source = script(log)
    assert "user_hangs_up" not in source and "I called before" not in source
    assert words(play(source, provider, functools.partial(steering, keys=app_has_keys)).transcript()) == transcript
    assert transcript.count("assistant: This call is recorded.") == transcript.count("keys: 42#") == 1


@pytest.mark.parametrize("provider", FIVE)
def test_asides_get_their_own_answers(provider, tmp_path, play):
    answers = []

    async def mood() -> str:
        answers.append((await turnlog.current_call().session.aside("How is the caller?")).text)
        return "noted"

    async def handler(microphone):
        async with turnlog.connect(MODEL, tools=[mood]) as session:
            await session.send_audio(microphone)
            answers.append((await session.aside("Sum it up")).text)

    def story(call):
        call.user_says("Hello")
        call.model_calls("mood")
        call.model_says("Calm.")
        call.model_says("Hi there.")
        call.advance(1)
        call.user_hangs_up()
        call.model_says("A greeting.")

    log, transcript = logged(tmp_path, "openai", handler, story)
    assert play(script(log), provider, handler).transcript() == transcript
    assert answers == ["Calm.", "A greeting."] * 2


def test_an_app_that_no_longer_hangs_up_fails(tmp_path, play):
    log, _ = logged(tmp_path, "openai", steering, steered)
    with pytest.raises(AssertionError, match="the handler did not end"):
        play(script(log), "openai", forecaster)


@pytest.mark.parametrize("provider", ["openai", "xai", "gemini"])
def test_push_to_talk_is_committed(provider, tmp_path, play):
    def story(call):
        for said in ("One", "Two"):
            call.advance(1)
            call.user_says(said)
            call.do(call.session.commit_audio)
            call.model_says(f"{said} it is.")
        call.user_hangs_up()

    handler = functools.partial(forecaster, turn_detection=None)
    log, transcript = logged(tmp_path, provider, handler, story)
    assert play(script(log), provider, handler).transcript() == transcript
    assert transcript == ["user: One", "assistant: One it is.", "user: Two", "assistant: Two it is."]


def test_a_call_that_ran_out_of_redials_fails_until_the_app_tries_longer(tmp_path, play):
    impatient = functools.partial(forecaster, reconnect=turnlog.Reconnect(attempts=2))
    call = WrittenCall()
    call.model_says(call.user_says("Hello"), "Hi.")
    call.add(2)
    call.drop()
    call.add(*[ev.ConnectionDropped("dial_failed", Problem("dial_failed")), 0.25] * 2)
    source = script(call.end(Problem("connection_lost")).save(tmp_path / "call.jsonl"))
    with pytest.raises(turnlog.ConnectionLostError):
        play(source, "openai", impatient)
    play(source, "openai", forecaster)


APP = '''
import asyncio
import turnlog

async def find_order(number: str) -> str:
    """Where an order is."""
    async with asyncio.timeout({patience}):
        await asyncio.sleep(23 if number.startswith("B") else 0.2)  # the old warehouse is slow
    return "on its way"

async def guarded(number: str) -> str:
    try:
        return await find_order(number)
    except TimeoutError:
        return "not known yet"

async def answer(microphone):
    async with turnlog.connect("openai:gpt-realtime-2.1", tools=[turnlog.Tool(guarded, name="find_order")]) as session:
        await session.send_audio(microphone)
'''


def test_a_bad_call_fails_under_pytest_until_the_app_is_fixed(pytester):
    def story(call):
        call.user_says("Where is order B7?", seconds=1.4)
        call.advance(0.4)
        call.model_calls("find_order", number="B7")
        call.advance(23.5)
        call.model_says("It is on its way.")
        call.user_hangs_up()

    exec(APP.format(patience=None), app := {})
    log, _ = logged(pytester.path, "gemini", app["answer"], story)
    pytester.makepyfile(test_call=script(log, "--handler", "shop:answer"), shop=APP.format(patience=None))
    pytester.syspathinsert()
    before = pytester.runpytest_inprocess("-p", "no:cacheprovider")
    before.assert_outcomes(failed=5)
    before.stdout.fnmatch_lines(["E*Silence(*seconds=23.*"])

    pytester.makepyfile(shop=APP.format(patience=3))
    pytester.runpytest_inprocess("-p", "no:cacheprovider").assert_outcomes(passed=5)


def test_a_tool_that_raises_fails_the_test(tmp_path, play):
    def find_tables(guests: int, day: str) -> str:
        return {"monday": "18:30"}[day]

    def book(name: str, time: str) -> str:
        return "confirmed"

    source = script(book_a_table(WrittenCall()).end().save(tmp_path / "call.jsonl"))
    assert "call.model_starts_saying('Yes, at half past six or a quarter past eight. The', seconds=3.1)" in source
    with pytest.raises(AssertionError):
        play(source, "openai", functools.partial(forecaster, tools=[find_tables, book]))
    fixed = turnlog.Tool(lambda guests, day: "18:30", name="find_tables")
    play(source, "openai", functools.partial(forecaster, tools=[fixed, book]))


AWKWARD = ["'''\"\"\"); raise SystemExit #", "a\nraise SystemExit\r\\", "{steps} \x00\x1b[2J \u2028 \u202e é 😀"]


@pytest.mark.parametrize("text", AWKWARD)
def test_text_stays_text(text, tmp_path):
    call = WrittenCall()
    arguments = {text: [text], "class": None, "ﬁ": 1}
    call.model_says(call.tool_round(call.user_says(text), text, arguments, text, status=text), text)
    call.user_types(text)
    source = script(call.end(Problem(text)).save(tmp_path / "call.jsonl"))
    nodes = list(ast.walk(ast.parse(source)))
    assert not any(isinstance(node, ast.Raise) for node in nodes)
    assert all(line.isprintable() for line in source.split("\n"))
    assert sum(isinstance(node, ast.Constant) and node.value == text for node in nodes) == 6
    assert [ast.literal_eval(node) for node in nodes if isinstance(node, ast.Dict)] == [arguments]


def test_the_file_is_python_whatever_the_terminal_s_encoding(tmp_path):
    call = WrittenCall()
    call.user_says("Blåbær 😀")
    log = call.save(tmp_path / "call.jsonl")
    ran = finish(start("script", log, env=os.environ | {"PYTHONIOENCODING": "cp1252"}))
    assert ast.dump(ast.parse(ran.out)) == ast.dump(ast.parse(script(log)))


def test_bad_input_is_refused(tmp_path):
    log = WrittenCall().save(tmp_path / "call.jsonl")
    assert "a module and a function" in run("script", log, "--handler", "app:x; import os").cause
    assert "No such file" in run("script", tmp_path / "other.jsonl").cause
    log.write_bytes(log.read_bytes().splitlines()[0])
    assert "no records" in run("script", log).cause
