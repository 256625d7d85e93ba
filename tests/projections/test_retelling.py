"""What a script only notes, and how it plays the network. `tests/cli/test_script.py` runs whole scripts."""

import pytest
from written_call import WrittenCall

import turnlog
from turnlog.core.log import events as ev
from turnlog.core.log.values import Message, Problem, Request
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
        ([ev.MicrophoneMuted(True)], ("The app muted the microphone",)),
        ([ev.ApprovalDecided("c", False)], ("The app rejected a tool call",)),
        (
            [ev.ResponseStarted("r"), ev.ResponseEnded("r", "failed", error=FAILED)],
            ("Not played: a response failed", "server_error"),
        ),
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
