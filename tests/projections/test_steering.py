"""Each control as a span, from logs that are written event by event."""

import pytest
from msgspec import structs
from written_call import WrittenCall

import turnlog
from turnlog.core.log import events as ev
from turnlog.core.log.values import Message, Request, ToolSpec, Usage
from turnlog.projections.steering import controls, outcome, particulars, telling_answer


def steered(call):
    return controls(turnlog.replay(call.log).records())


def after(*steps):
    (call := WrittenCall()).add(*steps)
    return steered(call)


def saying(text, request):
    """It plays from 0.3 s, for 0.3 s a word."""
    call = WrittenCall()
    call.model_says(call.ledger.queue(request, True), text, after=0)
    return call


@pytest.mark.parametrize(
    ("changes", "text", "facts"),
    [
        ({"instructions": "Be kind."}, "Be kind.", []),
        ({"model": "xai:grok"}, "", ["model xai:grok"]),
        ({"voice": "cedar"}, "", ["voice cedar"]),
        ({"voice": None}, "", ["voice default"]),
        ({"tools": ()}, "", ["tools none"]),
        ({"turn_detection": None}, "", ["turn detection none"]),
        ({"turn_detection": {"type": "semantic_vad"}}, "", ["turn detection semantic_vad"]),
    ],
)
def test_a_handoff_says_what_it_changed(changes, text, facts):
    call = WrittenCall(instructions="Be brief.", voice="marin", tools=(ToolSpec("f", "", {}),))
    call.add(ev.SessionConfigured(structs.replace(call.setup, **changes)))
    [handoff] = steered(call)
    assert (handoff.kind, handoff.text, particulars(handoff)) == ("handoff", text, facts)


def test_a_move_to_a_fallback_during_an_outage_is_a_failover():
    call = WrittenCall(fallbacks=("xai:grok",))
    call.drop()
    call.add(ev.SessionConfigured(structs.replace(call.setup, model="xai:grok")))
    assert [(control.kind, control.facts) for control in steered(call)] == [("failover", {"model": "xai:grok"})]


def test_nothing_ahead_of_the_first_connection_is_a_control():
    setup = WrittenCall().setup
    events = [
        ev.SessionConfigured(setup),
        ev.InputQueued("in_1", Message("context", "VIP")),
        ev.SessionConfigured(structs.replace(setup, voice="cedar")),
        ev.ConnectionOpened(),
        ev.InputQueued("in_4", Request(), True),
        ev.MicrophoneMuted(False),
        ev.AsideEnded("unknown", "answered"),
    ]
    assert controls(turnlog.Record(seq, 0, event) for seq, event in enumerate(events)) == []


@pytest.mark.parametrize(
    ("end", "statuses"),
    [
        (ev.SessionEnded("closed"), ["", "closed"]),
        (ev.ConnectionDropped("crash"), ["open", "lost"]),
        (ev.ConnectionDropped("closed"), ["open", "open"]),
    ],
)
def test_how_a_mute_and_an_aside_end(end, statuses):
    assert [control.status for control in after(ev.MicrophoneMuted(True), ev.AsideAsked("a", "Why?"), end)] == statuses


def test_an_aside_has_the_sum_of_its_bills():
    bill = ev.UsageReported(Usage(input_tokens=2), "a", aside=True)
    [aside] = after(ev.AsideAsked("a", "Why?"), bill, bill)
    assert aside.usage.input_tokens == 4


@pytest.mark.parametrize(
    ("seconds", "event", "heard_in_full"),
    [
        (0.199, ev.SessionEnded("closed"), True),
        (0.15, ev.SessionEnded("closed"), None),
        (0.4, ev.ResumptionPointSaved(), None),
        (0.5, ev.ResumptionPointSaved(), True),
        (0, ev.PlaybackFinished("resp_1"), True),
    ],
)
def test_words_are_heard_in_full_once_the_log_is_past_their_end(seconds, event, heard_in_full):
    (call := saying("Bye", Request(words="Bye"))).add(seconds, event)
    [said] = steered(call)
    assert (said.status, said.heard_in_full) == ("answered", heard_in_full)


@pytest.mark.parametrize(
    ("request_", "text", "told"),
    [
        (Request(words="Bye"), "Bye", ""),
        (Request(words="Hello"), "Hello", "Bye"),
        (Request(words="Hello", given=True), "Hello", ""),
        (Request(instructions="Greet"), "Greet", ""),
        (Request(interruptible=False), "", ""),
    ],
)
def test_an_answer_is_told_only_if_the_model_strayed_from_its_words(request_, text, told):
    (call := saying("Bye", request_)).add(ev.PlaybackFinished("resp_1"))
    [control] = steered(call)
    assert (control.text, telling_answer(control)) == (text, told)


def test_a_status_is_told_in_words():
    call = WrittenCall()
    call.add(ev.ReplyGivenUp((call.ledger.queue(Request(words="Hi"), True),), "timed_out"))
    assert outcome(steered(call)[0]) == ["timed out", "not heard in full"]


@pytest.mark.parametrize(
    ("verdict", "heard_in_full"), [(ev.Released("r"), True), (ev.PlaybackCut("resp_1", 0, 0), False)]
)
def test_words_that_wait_behind_held_audio_are_followed_until_they_are_played(verdict, heard_in_full):
    call = WrittenCall()
    call.add(ev.ResponseStarted("r"), ev.AudioBegan("r", held=True))
    call.model_says(call.ledger.queue(Request(words="Bye"), True), "Bye")
    call.add(verdict, 1, ev.SessionEnded("closed"))
    assert steered(call)[0].heard_in_full is heard_in_full
