"""What a script only notes, and how it plays the network. `tests/cli/test_script.py` runs whole scripts."""

import pytest
from written_call import WrittenCall

import turnlog
from turnlog.core.log import events as ev
from turnlog.core.log.values import Commit, Message, Problem, Request
from turnlog.projections.retelling import retell
from turnlog.simulation import Call

FAILED = Problem("server_error")


def steps(call):
    """Between the first connection and the end."""
    return [(step.name, *step.arguments) for step in retell(turnlog.replay(call.log).records())][2:-1]


@pytest.mark.parametrize(
    ("events", "note"),
    [
        (
            [ev.InputQueued("in_9", Request(words="Hi", given=True))],
            ("The app played its own audio", "Hi"),
        ),
        (
            [ev.InputQueued("in_9", Request(instructions="Greet"))],
            ("The app asked for a reply", "Greet"),
        ),
        ([ev.InputQueued("in_9", Message("context", "VIP"))], ("The app sent, and asked for no reply", "VIP")),
        (
            [ev.ResponseStarted("r"), ev.CallRejected("r", FAILED, "c", "f")],
            ("A tool did not succeed", "f", "not_run"),
        ),
        ([ev.MicrophoneMuted(True)], ("The app muted the microphone",)),
        ([ev.ApprovalDecided("c", False)], ("The app rejected a tool call",)),
        (
            [ev.ResponseStarted("r"), ev.ResponseEnded("r", "failed", error=FAILED)],
            ("Not played: a response failed", "server_error"),
        ),
        ([ev.ResponseStarted("r"), ev.ResponseEnded("r", "incomplete")], ("Not played: a response failed",)),
        (
            [ev.ResponseStarted("r"), ev.CallAssembled("r", "c", "search", {}, hosted=True)],
            ("Not played: the provider ran its own tool", "search"),
        ),
        ([ev.SessionEnded("error", FAILED)], ("The call ended in an error", "server_error")),
    ],
)
def test_what_cannot_be_played_is_noted(events, note):
    call = WrittenCall()
    call.add(*events)
    assert steps(call) == [("note", *note)]


@pytest.mark.parametrize(
    ("outage", "played"),
    [
        ([0], "drop await_connection"),
        ([2], "hold_frames drop advance release await_connection"),
        ([ev.ConnectionDropped("dial_failed", Problem("dial_failed")), 2], "fail_next_dial drop await_connection"),
    ],
)
def test_an_outage_is_played_as_what_took_its_time(outage, played):
    call = WrittenCall()
    call.drop()
    call.add(*outage, ev.ConnectionOpened())
    assert [name for name, *_ in steps(call)] == played.split()


def test_a_cough_is_left_out():
    call = WrittenCall()
    call.add(ev.SpeechStarted("t"), ev.SpeechJoined("t"), ev.TranscriptEnded("t", "final", ""))
    assert steps(call) == []


def test_first_dials_that_failed_are_set_up_ahead_of_the_start():
    refused = ev.ConnectionDropped("dial_failed", Problem("dial_failed"))
    events = [ev.SessionConfigured(WrittenCall().setup), refused, refused, ev.ConnectionOpened()]
    told = retell(turnlog.Record(seq, 0, event) for seq, event in enumerate(events))
    assert [(step.name, *step.arguments) for step in told[:-1]] == [
        ("fail_next_dial", 2),
        ("start",),
        ("await_connection",),
    ]


def test_a_reply_that_was_stopped_before_its_audio_leaves_the_pause_behind_it():
    with Call("openai", variants={"openai": {"slow_cancel": True}}) as call:
        call.send()
        call.provider.begin()
        call.interrupt()
        call.provider.say()
        call.advance(2.5)
    steps = retell(turnlog.replay(call.session.log).records())
    assert sum(step.arguments[0] if step.name == "advance" else step.seconds for step in steps) == pytest.approx(
        2.5, abs=0.15
    )


def timed(call):
    return [
        (step.name, *step.arguments, step.seconds)
        for step in retell(turnlog.replay(call.log).records())
        if step.name.startswith(("model_", "preface", "user_says"))
    ]


def test_a_reply_that_broke_off_has_its_words_shared_out_by_time():
    call = WrittenCall()
    call.add(ev.ResponseStarted("r", (asked := call.user_types("Count"),)), ev.AudioBegan("r"))
    call.add(ev.TextGenerated("r", "a b c d e f g h"), 5, ev.AudioResumed("r", 4000), 5, ev.AudioResumed("r", 7000))
    call.ledger.audio_ms["r"] = 8000
    call.model_ends("r", asked)
    assert timed(call) == [
        ("model_starts_saying", "a b c d", 4),
        ("model_starts_saying", "e f g", 3),
        ("model_says", "h", 1),
    ]


@pytest.mark.parametrize(("break_ms", "words"), [(100, ["a", "b c"]), (7900, ["a b", "c"])])
def test_each_piece_of_it_has_a_word(break_ms, words):
    call = WrittenCall()
    call.add(ev.ResponseStarted("r", (asked := call.user_types("Count"),)), ev.AudioBegan("r"))
    call.add(ev.TextGenerated("r", "a b c"), 9, ev.AudioResumed("r", break_ms))
    call.ledger.audio_ms["r"] = 8000
    call.model_ends("r", asked)
    assert [text for _, text, _ in timed(call)] == words


@pytest.mark.parametrize("filler_first", [True, False])
def test_filler_is_said_ahead_of_its_call(filler_first):
    call = WrittenCall()
    asked = call.user_types("When?")
    filler = [
        ev.ResponseStarted("s", (asked,)),
        ev.TextGenerated("s", "Well."),
        2,
        ev.ResponseEnded("s", "completed", final=False),
    ]
    work = [
        ev.ResponseStarted("r", (asked,)),
        ev.CallAssembled("r", "c", "f", {}),
        ev.ResponseEnded("r", "completed"),
        1,
    ]
    call.add(*(filler + work if filler_first else work + filler))
    call.add(5, ev.ToolFinished("c", "f", "ok", 1))
    call.model_says("c", "Now.", after=0)
    assert steps(call)[2:6] == [
        ("preface", "Well."),
        ("model_calls_together", ("f", {})),
        ("await_tools",),
        ("model_says", "Now."),
    ]


@pytest.mark.parametrize(
    ("during", "said", "played"),
    [
        ("c", "Hold on. It is at noon.", [("Hold on.", 0.8), ("It is at noon.", 1.5)]),
        ("c", "Hold on.", [("Hold on.", 2.3)]),
        (None, "Hold on. It is at noon.", [("Hold on. It is at noon.", 2.3)]),
    ],
)
def test_a_tools_words_are_parted_from_the_answer_that_they_ran_into(during, said, played):
    call = WrittenCall()
    work = call.model_begins(asked := call.user_types("When?"))
    call.add(ev.CallAssembled(work, "c", "f", {}), ev.ResponseEnded(work, "completed", (asked,)))
    words = call.ledger.queue(Request(words="Hold on.", during=during), True)
    call.add(ev.ResponseStarted("s", (words,)), ev.AudioBegan("s"), ev.TextGenerated("s", said), 1)
    call.ledger.audio_ms["s"] = 2300
    call.add(ev.ToolFinished("c", "f", "ok", 1), 2, ev.ResponseEnded("s", "completed", (words, "c")))
    assert timed(call)[1:] == [("model_says", *piece) for piece in played]


def test_a_handover_is_noted_and_played_as_a_drop():
    call = WrittenCall()
    call.add(ev.ConnectionDropped("suspended"), ev.ConnectionOpened())
    assert steps(call)[:2] == [("note", "The process left the call, which is played as a drop", "suspended"), ("drop",)]


def test_a_turn_that_shows_only_after_its_commit_is_said_ahead_of_that():
    call = WrittenCall()
    commit = call.ledger.queue(Commit(), True)
    call.add(1, ev.SpeechStarted("t"), ev.SpeechJoined("t"), ev.InputJoined(commit, turn_id="t"))
    call.add(ev.TranscriptEnded("t", "final", "Hi"))
    assert [name for name, *_ in steps(call)][:2] == ["user_says", "advance"]
    assert timed(call) == [("user_says", "Hi", 0)]


def test_an_aside_with_no_answer_is_given_some():
    call = WrittenCall()
    call.add(ev.AsideAsked("a", "Why?"), ev.AsideEnded("a", "failed"))
    call.user_types("Hi")
    assert ("answer_aside", "(no transcript)") in steps(call)


def test_a_bare_request_is_passed_on():
    (call := WrittenCall()).ledger.queue(Request(), True)
    assert steps(call)[-1] == ("pass_on", "request_reply", 1)


def test_a_turn_that_shows_only_after_its_answer_began_is_said_ahead_of_that():
    call = WrittenCall()
    call.add(ev.ResponseStarted("r"), ev.TextGenerated("r", "Ho"), 1, ev.SpeechStarted("t"), ev.SpeechJoined("t"))
    call.add(ev.TranscriptEnded("t", "final", "Hi"), ev.ResponseEnded("r", "completed", ("t",)))
    assert steps(call) == [("user_says", "Hi"), ("model_says", "Ho")]


def test_only_the_first_settings_say_how_much_is_history():
    setup = WrittenCall().setup
    past = [ev.InputQueued("in_1", Message("user", "Old")), ev.InputJoined("in_1")]
    events = [ev.SessionConfigured(setup, 2), *past, ev.SessionConfigured(setup, 9), ev.MicrophoneMuted(True)]
    told = retell(turnlog.Record(seq, 0, event) for seq, event in enumerate(events))
    assert [step.arguments for step in told if step.name == "note"] == [("The app muted the microphone",)]


def test_a_turn_that_goes_on_after_a_pause_lasts_until_its_last_stop():
    call = WrittenCall()
    call.add(ev.SpeechStarted("t"), 1, ev.SpeechStopped("t"), 1, ev.SpeechStopped("t"), ev.SpeechJoined("t"))
    call.add(ev.TranscriptEnded("t", "final", "Hi"))
    assert timed(call) == [("user_says", "Hi", 2)]


def test_the_time_that_a_model_thinks_is_a_pause_ahead_of_its_words():
    call = WrittenCall()
    call.add(ev.ResponseStarted("r", (call.user_says("Why?"),)), ev.TextGenerated("r", "Hm", channel="reasoning"), 4)
    call.add(ev.TextGenerated("r", "So.", 1), ev.ResponseEnded("r", "completed"))
    assert steps(call) == [("user_says", "Why?"), ("advance", 4), ("model_says", "So.")]


def test_the_time_that_a_reply_waited_behind_other_audio_is_no_pause():
    with Call("openai") as call:
        for seconds in (9, 6):
            call.send()
            call.provider.begin()
            call.provider.say(ms=1000 * seconds)
            call.provider.finish()
        call.advance(16)
    assert sum(step[1] for step in steps(call.session) if step[0] == "advance") == pytest.approx(1)
