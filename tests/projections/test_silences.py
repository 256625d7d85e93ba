from pathlib import Path

import anyio
import pytest
from steered_call import dead_air, scripted, steered
from steering_support import Steered, speech
from written_call import WrittenCall, book_a_table, crash_in_a_tool

import turnlog
from turnlog.core.log import events as ev
from turnlog.core.log.values import Problem
from turnlog.projections.explain import explain
from turnlog.projections.silences import Silences
from turnlog.simulation import Call, ScriptedCall
from turnlog.simulation.findings import script as do
from turnlog.simulation.findings.finding import GEMINI_2_5

TESTS = Path(__file__).parent.parent


def silences(call):
    found = turnlog.replay(getattr(call, "log", call)).silences
    return [(silence.start, silence.seconds, silence.ended) for silence in found]


def stages(silence):
    return [(stage.kind, round(stage.seconds, 2)) for stage in silence.stages]


def test_each_runs_from_the_end_of_speech_to_the_first_sound():
    call = book_a_table(WrittenCall()).end()
    assert silences(call) == [(3.4, 2.4, "sound"), (10.1, 0.42, "sound"), (16.22, 3.96, "sound")]
    assert turnlog.replay(call.log).silences[0].owed == ("item_1",)


@pytest.mark.parametrize("provider", ["openai", "gemini", "xai"])
def test_silence_after_filler_counts_through_an_outage_and_up_to_the_hang_up(provider):
    first, last = turnlog.replay(scripted(dead_air, provider)).silences
    assert (first.seconds, last.start, last.seconds, last.ended) == (0.4, 0.8, 23, "hangup")
    assert stages(last) == [("tool", 20), ("connection", 3)]


@pytest.mark.parametrize("provider", ["openai", "gemini", "xai"])
def test_silence_between_filler_and_the_answer(provider):
    def script(call):
        call.user_says("Where is my order?")
        call.model_starts_saying("One moment")
        call.model_calls("look_up")
        call.advance(20.5)
        call.model_says("It is on its way to you.")
        call.advance(5)

    assert silences(scripted(script, provider)) == [(0.4, 20.5, "sound")]


@pytest.mark.parametrize("redact", [None, str.upper])
@pytest.mark.parametrize("provider", ["openai", "gemini", "gpt-live"])
def test_the_wait_for_an_answers_end_is_no_silence(provider, redact):
    def script(call):
        call.user_says("Hello")
        call.advance(0.7)
        call.model_says("Good morning to you")
        call.advance(9)

    assert silences(scripted(script, provider, redact=redact)) == [(0, 0.7, "sound")]


def test_nor_is_the_wait_to_learn_that_no_more_is_coming():
    call = WrittenCall()
    response = call.model_begins(asked := call.user_types("Hello"), "Good morning")
    call.add(ev.ResponseEnded(response, "completed", (asked,), final=False), 4)
    call.add(ev.ReplyGivenUp((asked,), "answered", inferred=True))
    assert silences(call) == [(0.3, 0.5, "sound")]


@pytest.mark.parametrize("provider", ["openai", "gemini", "xai"])
@pytest.mark.parametrize("seconds", [1, 6])
def test_a_stall_in_mid_reply_is_one_however_much_is_said_after_it(provider, seconds):
    def script(call):
        call.user_says("Hello")
        call.model_starts_saying("Good morning")
        call.advance(seconds)
        call.model_says("to you, and what can I do for you today?")

    assert silences(scripted(script, provider)) == [(0.4, seconds, "sound")]


def test_a_log_that_marks_no_breaks_has_the_stall_after_all_the_audio():
    call = WrittenCall()
    response = call.model_begins(asked := call.user_types("Hello"), "Good morning", after=0)
    call.add(6, ev.TextGenerated(response, " to you"))
    call.model_ends(response, asked)
    assert silences(call.end()) == [(0.9, 5.6, "sound")]


@pytest.mark.parametrize("provider", ["openai", "gemini"])
@pytest.mark.parametrize(
    "hold_audio, flagged, expected", [(True, False, "sound"), (True, True, "blocked"), (False, False, "")]
)
def test_audio_that_a_guardrail_holds_is_heard_from_its_release(provider, hold_audio, flagged, expected):
    async def check(check):
        await anyio.sleep(2)
        return turnlog.Verdict(flagged)

    def script(call):
        call.user_says("Hello")
        call.advance(0.1)
        call.model_says("Welcome")
        call.advance(9)

    guardrail = turnlog.Guardrail(check, on=["response"], hold_audio=hold_audio)
    call = turnlog.replay(scripted(script, provider, guardrails=[guardrail]))
    (silence,) = call.silences
    assert (silence.seconds, silence.ended) == ((2.3, expected) if hold_audio else (0.1, "sound"))
    assert silence.stages[-1].kind == ("guardrail" if hold_audio else "provider")
    assert [wait.seconds for wait in call.latency.replies] == [silence.seconds] * (not flagged)


def test_a_crash_is_blamed_and_not_the_tool():
    call = turnlog.replay(crash_in_a_tool(WrittenCall()).end().log)
    (silence,) = call.silences
    assert (silence.start, silence.seconds) == (1.2, 17.2)
    assert stages(silence)[2:4] == [("connection", 16), ("connection", 0.2)]
    assert "crash" in silence.stages[2].waited_on
    assert "tool" not in {stage.kind for told in explain(call.records()) for stage in told.stages}
    assert [span.seconds for span in call.latency.reconnects] == [16.2]


@pytest.mark.parametrize("provider", ["openai", "azure", "xai", "gemini", "gpt-live"])
def test_a_frozen_link_is_blamed_and_not_the_provider(provider):
    def script(call):
        call.user_says("Hello")
        call.freeze()
        call.advance(4)
        call.model_says("Good morning")

    call = turnlog.replay(scripted(script, provider))
    (drop,) = [record.at for record in call.records() if record.event.type == "connection.dropped"]
    for told in (call.silences[0], explain(call.records())[0]):
        before = [(stage.kind, stage.waited_on) for stage in told.stages if stage.start < drop]
        assert [wait for wait in before if wait[0] != "speech"] == [("connection", "a link that had frozen")]


@pytest.mark.parametrize("redact", [None, str.upper])
def test_a_link_froze_no_sooner_than_it_was_last_heard_from(redact):
    def script(call):
        call.user_says("Hello")
        call.advance(2)
        call.model_starts_saying("Good morning to you")
        call.freeze()
        call.advance(4)

    call = turnlog.replay(scripted(script, redact=redact))
    assert stages(call.silences[0]) == [("provider", 2)]
    assert stages(call.silences[1])[0] == ("connection", 2.8)
    assert stages(explain(call.records())[0])[:3] == [("provider", 2), ("generation", 0.6), ("connection", 3)]


@pytest.mark.parametrize("redact", [None, str.upper])
@pytest.mark.parametrize(
    ("settings", "interrupts", "expected"),
    [({"reply_timeout": 2}, False, (1.8, 2)), ({}, True, (1.8, 2.8)), ({"output": "text"}, True, (1.6, 3))],
)
def test_what_a_redacted_log_stores_for_an_end_or_a_cut_is_no_sign_of_life(settings, interrupts, expected, redact):
    def script(call):
        call.user_says("Hello")
        call.advance(1)
        call.model_starts_saying("Good morning to you")
        call.freeze()
        call.advance(1.5)
        if interrupts:
            call.do(call.session.interrupt)
        call.advance(4)

    _, silence = turnlog.replay(scripted(script, redact=redact, **settings)).silences
    assert (silence.start, stages(silence)) == (expected[0], [("connection", expected[1])])


def test_given_audio_is_no_sign_of_life():
    def script(call):
        call.user_says("Hello")
        call.freeze()
        call.advance(1)
        audio = call.session.output_format.silence(4800)
        call.do(lambda: call.session.say("Hold on", audio=audio))
        call.advance(4)

    call = turnlog.replay(scripted(script))
    (drop,) = [record.at for record in call.records() if record.event.type == "connection.dropped"]
    assert [record.at < drop for record in call.records() if getattr(record.event, "given", False)] == [True, True]
    assert stages(call.silences[0]) == [("connection", 1)]


def test_a_tool_keeps_its_share_of_a_frozen_link_s_silence():
    def script(call):
        call.user_says("Hello")
        call.model_calls("look_up")
        call.freeze()
        call.advance(4)

    (silence,) = turnlog.replay(scripted(script, tool_seconds=1)).silences
    assert stages(silence)[:2] == [("tool", 1), ("connection", 2)]


def test_audio_stops_with_the_process_that_played_it():
    call = WrittenCall()
    call.model_begins(call.user_says("Hello"), "Good morning")
    call.crash(10)
    assert silences(call.end())[1:] == [(1.2, 10.1, "hangup")]


def test_an_update_is_not_taken_for_a_crash():
    call = WrittenCall()
    call.user_says("Hello")
    call.add(3, ev.SessionConfigured(call.setup), 1)
    call.drop()
    call.add(2)
    assert stages(turnlog.replay(call.end().log).silences[0]) == [("provider", 4), ("connection", 2)]


def test_hello_does_not_end_a_silence_but_more_to_say_does():
    call = WrittenCall()
    call.user_says("So")
    call.add(0.4)
    call.user_says("I would like to know where my order is")
    call.add(8)
    call.user_says("Hello?")
    call.add(5)
    assert silences(call.end()) == [(0.6, 0.4, "speech"), (3.7, 13.3, "hangup")]


def test_a_barge_in_is_no_silence_though_the_listener_lags():
    call = WrittenCall()
    response = call.model_begins(asked := call.user_says("Hello"), "one two three four five six seven eight")
    call.user_says("Stop", cutting=ev.PlaybackCut(response, 500, 2400))
    call.add(ev.ResponseEnded(response, "interrupted", (asked,)))
    assert silences(call) == [(0.6, 0.5, "sound")]


def test_speech_that_a_drop_cut_off_is_no_silence():
    call = WrittenCall()
    call.add(ev.SpeechStarted("s", expects_reply=True), 9)
    call.drop()
    assert silences(call.end()) == []


@pytest.mark.parametrize("words, expected", [("", []), ("Hello", [(0.6, 10, "silent")])])
def test_nothing_is_owed_for_a_cough(words, expected):
    call = WrittenCall()
    asked = call.user_says(words)
    call.add(10, ev.ReplyGivenUp((asked,), "silent"), 1)
    assert silences(call.end()) == expected


def test_a_cough_does_not_hide_the_silence_in_which_a_question_timed_out():
    call = WrittenCall()
    asked = call.user_says("Where is my order?")
    call.add(20)
    cough = call.user_says("")
    call.add(2, ev.ReplyGivenUp((asked,), "timed_out"))
    call.add(8, ev.ReplyGivenUp((cough,), "silent"), 1)
    assert silences(call.end()) == [(1.5, 22, "timed_out")]


@pytest.mark.parametrize(
    "ending, ended",
    [
        (lambda call, asked: call.add(ev.ReplyGivenUp((asked,), "timed_out"), 5), "timed_out"),
        (lambda call, asked: call.end(Problem("LimitError")), "error"),
        (lambda call, asked: call.add(ev.UnknownEvent("later")), "open"),
    ],
)
def test_how_it_ended(ending, ended):
    call = WrittenCall()
    asked = call.user_types("Hello")
    call.add(7)
    ending(call, asked)
    assert silences(call) == [(0.3, 7, ended)]


@pytest.mark.parametrize("setup", [{"output": "text"}, {"call_id": "attached"}])
def test_text_counts_as_sound_where_there_is_no_audio_to_go_by(setup):
    call = WrittenCall(**setup)
    response = call.model_begins(asked := call.user_types("Hello"))
    call.add(ev.TextGenerated(response, "Good"), 1, ev.TextGenerated(response, " morning"), 0.1)
    call.model_ends(response, asked)
    assert silences(call) == [(0.3, 0.5, "sound")]


def test_the_apps_own_audio_is_sound():
    assert silences(steered())[0][0] == pytest.approx(3, abs=0.001)  # after both of its recordings


def test_a_live_reader_gets_each_once_its_reply_has_ended():
    fold, seen = Silences(), []
    for record in turnlog.replay(book_a_table(WrittenCall()).log).records():
        fold.add(record)
        seen += [(record.event.type, silence.seconds) for silence in fold.done]
        fold.done.clear()
    assert seen == [("response.ended", 2.4), ("response.ended", 0.42), ("response.ended", 3.96)]
    assert fold.finish() == []


@pytest.mark.parametrize("log", sorted(TESTS.glob("[lr]*/*/*.jsonl")), ids=lambda log: f"{log.parent.name}-{log.stem}")
def test_at_any_record_they_are_in_order_and_their_stages_add_up(log):
    for at in range(0, turnlog.replay(log).seq + 1, 7):
        end = 0
        for silence in turnlog.replay(log, at).silences:
            assert silence.start >= end - 1e-6
            assert sum(stage.seconds for stage in silence.stages) == pytest.approx(silence.seconds, abs=0.001)
            end = silence.start + silence.seconds


def test_a_replay_has_the_calls_labels_settings_and_replies():
    call = book_a_table(WrittenCall(voice="marin", metadata={"tenant": 7}))
    call.user_types("Bye")
    replayed = turnlog.replay(call.end().log)
    assert (replayed.metadata, replayed.settings.voice) == ({"tenant": 7}, "marin")
    assert [reply.status for reply in replayed.replies] == ["answered"] * 3 + ["closed"]


@pytest.mark.parametrize(("given", "background"), [(False, True), (True, True), (True, False)])
@pytest.mark.parametrize("provider", ["openai", "gemini", "gpt-live"])
def test_filler_from_say_ends_the_wait_and_a_silence_begins_where_it_ends(provider, given, background):
    @turnlog.tool(background=background)
    async def weather(city: str):
        await turnlog.current_call().session.say("One moment", audio=b"\1\1" * 9600 if given else None)
        await anyio.sleep(20)

    async def handler():
        async with turnlog.connect("openai:gpt-realtime-2.1", tools=[weather]) as session:
            await session.wait_for_reply(await session.send("weather Oslo"))

    with ScriptedCall(provider) as call:
        call.autopilot()
        call.start(handler())
        call.result()
    played = turnlog.replay(call.session.log)
    assert played.silences[-1].seconds == pytest.approx(19.6, abs=0.3)
    assert max(wait.seconds for wait in played.latency.replies) < 0.4


def test_a_question_that_waits_for_the_late_end_of_the_last_answer_is_in_silence():
    call = WrittenCall()
    said = call.model_begins(first := call.user_types("One"), "Uno", after=0)
    call.add(1.9)
    second = call.user_types("Two")
    call.add(5)
    call.model_ends(said, first)
    call.model_says(second, "Dos", after=1)
    assert silences(call.end()) == [(2.3, 6, "sound")]


def test_the_apps_audio_that_waits_behind_a_response_with_nothing_more_to_say_is_in_silence():
    with Call("gemini") as call:
        call.steer.say(interruptible=False)
        call.steer.play(streamed=True)
        do.play(call, "begin say")
        call.advance(2.5)
        call.interrupt()
        call.advance(1)
    assert silences(call.session) == [(0.2, 2.3, "interrupted")]


def test_the_wait_between_filler_and_a_later_call_is_a_silence():
    with Call("gpt-live", variants={"gpt-live": {"idle_frames": False}}) as call:
        call.send()
        call.advance(0.1)
        do.play(call, "backend_begin begin say")
        call.advance(0.7)
        do.play(call, "call backend_finish")
        call.advance(2.5)
    assert silences(call.session) == [(0, 0.1, "sound"), (0.3, 3, "sound")]


def test_the_wait_for_an_answers_end_is_a_silence_from_the_oldest_question_that_is_still_owed():
    call = WrittenCall()
    response = call.model_begins(first := call.user_types("First"), "Yes", after=0)
    call.add(2)
    call.user_types("Second")
    call.add(2)
    call.user_types("Third")
    call.add(2)
    call.model_ends(response, first)
    call.add(1)
    assert silences(call.end()) == [(2.4, 5, "hangup")]


def test_a_turn_of_one_word_hides_no_later_silence():
    with Steered(GEMINI_2_5) as call:
        call.microphone(0.2, speech(100))
        call.provider.user_starts("Terms")
        call.provider.user_stops()
        call.provider.transcribe()
        call.provider.begin()
        call.provider.say("They are long", 20_000)
        call.advance(2)
        call.run(call.session.interrupt())
        call.run(call.session.send_keys("1"))
        call.advance(12)
        assert max(silence.seconds for silence in turnlog.replay(call.session.log).silences) > 7
