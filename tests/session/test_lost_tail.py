"""A crash can lose the last records of a log, and so can end it in the middle of a step."""

import functools
from contextlib import closing
from unittest import mock

import pytest

import turnlog
from turnlog import events as ev
from turnlog.simulation import Call
from turnlog.simulation.explore.machine import Run, choose_scene
from turnlog.simulation.explore.search import seeded
from turnlog.stores import MemoryStore


def crash_losing(call, records):
    """The invariants would miss what was lost, so the call goes on without them."""
    lines = list(call.session.log.read())[:-records]
    call.judge = mock.MagicMock()
    call.app.inputs.clear()
    call.app.waits.clear()
    with mock.patch.object(call.session.log, "read", return_value=lines):
        call.crash()
    call.heal()
    return turnlog.replay(MemoryStore(lines)).history


def since_last_sync(call):
    synced = [record.seq for record in call.app.records if isinstance(record.event, ev.ToolStarted)]
    return call.app.records[-1].seq - max(synced, default=1)


@pytest.mark.parametrize("provider", ["openai", "azure", "xai", "gemini", "gpt-live"])
def test_a_call_goes_on_from_wherever_its_log_ends(provider):
    resumed = 0
    for number in range(40):
        choose = seeded(f"lost tail {provider} {number}")
        run = Run(choose_scene(provider, choose))
        with closing((call := run.call).world):
            for _ in range(choose(range(5, 35))):
                if step := run.choose(choose):
                    run.take(step)
            if call.session.state != "connected" or not since_last_sync(call):
                continue
            stored = crash_losing(call, min(choose(range(1, 9)), since_last_sync(call)))
            assert not call.app.unexpected, run.script()
            if call.app.ended:
                continue
            assert not (call.session.owed or call.session.pending), run.script()
            assert call.session.history[: len(stored)] == stored, run.script()
            call.advance(0.5)
            question = call.send()
            call.heal()
            assert call.app.ended or question.reply.status == "answered", run.script()
            resumed += not call.app.ended
    assert resumed >= 20


def test_a_message_that_gets_the_id_and_the_text_of_a_lost_one_reaches_an_attached_call():
    call = Call("openai", call_id="rtc_1")
    with closing(call.world):
        for text in ("One", "Two", "Yes"):  # the resume takes as many records as one message does
            lost = call.send(text, respond=False)
        for count in (2, 3):  # the second crash loses the record of the first too
            crash_losing(call, 6)
            assert call.send("Yes", respond=False).id == lost.id
            assert [item.text for item in call.truth.items].count("Yes") == count


def test_a_message_that_two_crashes_left_in_doubt_is_known_as_a_repeat():
    call = Call("openai", call_id="rtc_1")
    with call:
        call.crash()
        call.hold_frames()
        sent = call.send(respond=False)
        call.crash()
        assert [item.text for item in call.truth.items] == [sent.text]


@pytest.mark.parametrize("records", range(1, 6))
def test_work_is_not_begun_twice_when_an_attached_call_sends_its_start_again(records):
    call = Call("gpt-live", call_id="any", variants={"gpt-live": {"idle_frames": False}})
    with closing(call.world):
        call.send()
        call.provider.backend_begin()
        crash_losing(call, records)
        assert not call.session.owed


def test_a_message_that_was_stored_redacted_is_still_known_as_a_repeat():
    def redact(text, *_):
        return text.replace("4111", "####")

    call = Call("openai", call_id="rtc_1", redact=redact)
    with closing(call.world), mock.patch.object(turnlog, "resume", functools.partial(turnlog.resume, redact=redact)):
        call.hold_frames()
        call.send("Card 4111", respond=False)
        call.judge = mock.MagicMock()  # the invariants take history for the words that were sent
        call.crash()
        assert [item.text for item in call.truth.items] == ["Card 4111"]
