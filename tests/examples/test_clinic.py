"""examples/clinic on every provider, in virtual time."""

import anyio
import pytest
from mypy import api
from support import ROOT

import turnlog
from turnlog import events

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT)
    from examples.clinic import agent

GREETING = "Hello, how can I help?"


@pytest.fixture
def call(scripted_call):
    """A call that has begun. `call.heard` is the audio that reached the caller."""

    async def handler(microphone):
        async with agent.clinic("openai:gpt-realtime-2.1") as session, anyio.create_task_group() as tasks:
            tasks.start_soon(talk, session, microphone)
            async for chunk in session.audio():
                scripted_call.heard += chunk.data

    async def talk(session, microphone):
        await session.send_audio(microphone)
        await session.close()

    scripted_call.heard = b""
    scripted_call.start(handler(scripted_call.microphone()))
    return scripted_call


def logged(call, kind):
    return [record.event for record in turnlog.replay(call.session.log).records() if isinstance(record.event, kind)]


def said(call, who):
    return [line.removeprefix(f"{who}: ") for line in call.transcript() if line.startswith(f"{who}: ")]


def results(call):
    return [event.output for event in logged(call, events.ToolFinished)]


def go_to_billing(call):
    call.model_says(GREETING)
    call.user_says("It is about my bill")
    call.model_calls("transfer_to_billing")
    call.model_says("Billing here. Please key in your number.")


def test_a_whole_call(call):
    call.model_says(GREETING)
    call.user_says("When are you open in Oslo?")
    call.model_calls("opening_hours", city="Oslo")
    call.model_says("From eight to four.")
    call.user_says("I need an appointment")
    call.model_calls("find_appointment", city="Oslo")
    call.model_says("One moment while I check the calendar.")
    call.model_says("Tuesday at ten is free.")
    call.user_says("And what do I owe?")
    call.model_calls("transfer_to_billing")
    call.model_says("Billing here. Please key in your number.")
    assert set(call.server.tools) == {"read_balance", "back_to_reception", "end_call"}
    call.do(call.session.send_keys, "1234#")
    call.model_calls("read_balance")
    call.model_says("You owe 80 euros.")
    call.user_says("That is all")
    call.model_calls("end_call")
    call.model_says("Goodbye, and get well soon.")
    call.result(within=5)

    hours, slot, _, balance, _ = results(call)
    assert (hours["result"], slot, balance) == ("Weekdays from eight to four", "Tuesday at ten in Oslo", "80 euros")
    story = [getattr(event, "text", getattr(event, "output", None)) for event in logged(call, events.Event)]
    assert story.index(" calendar.") < story.index(slot)  # the filler was said while the tool ran
    assert said(call, "user") == [
        "When are you open in Oslo?",
        "I need an appointment",
        "And what do I owe?",
        "That is all",
    ]
    assert said(call, "keys") == ["1234#"]
    assert call.transcript()[:2] == [f"assistant: {agent.DISCLOSURE}", f"assistant: {GREETING}"]
    assert call.transcript()[-1] == "assistant: Goodbye, and get well soon."
    assert logged(call, events.PlaybackCut) == []


@pytest.mark.parametrize("mishap", ["user_makes_sound", "drop"])
def test_the_disclosure_is_heard_whole_and_once(call, mishap):
    call.await_connection()
    call.advance(1)
    getattr(call, mishap)()
    call.model_says(GREETING)
    assert call.heard.startswith(agent.DISCLOSURE_AUDIO)
    assert call.transcript() == [f"assistant: {agent.DISCLOSURE}", f"assistant: {GREETING}"]


@pytest.mark.parametrize(("keys", "advice"), [(None, "number first"), ("9#", "No patient has that number")])
def test_no_balance_is_read_without_a_patients_number(call, keys, advice):
    go_to_billing(call)
    if keys:
        call.do(call.session.send_keys, keys)
    else:
        call.user_says("My number is 1234")
    call.model_calls("read_balance")
    call.model_says("Please key it in.")
    assert advice in results(call)[-1]["error"]


def test_billing_outlasts_a_drop_and_hands_back(call):
    go_to_billing(call)
    call.drop()
    call.user_says("I need an appointment too")
    call.model_calls("back_to_reception")
    call.model_says("Reception here.")
    assert set(call.server.tools) == {"find_appointment", "opening_hours", "transfer_to_billing", "end_call"}


def test_a_quiet_caller_is_prompted_each_time_and_at_last_told_goodbye(call):
    def asks_for(words):
        call.advance(agent.IDLE_SECONDS - 3)
        assert call.session.owed == ()
        call.model_says(words)
        assert logged(call, events.InputQueued)[-1].content.words == words

    call.model_says(GREETING)
    asks_for("Are you still there?")
    call.user_says("Yes, sorry")
    call.model_says("Take your time.")
    asks_for("Are you still there?")
    asks_for(goodbye := "I cannot hear you, so I will hang up. Goodbye.")
    call.result(within=5)

    assert said(call, "user") == ["Yes, sorry"]
    assert call.transcript()[-1] == f"assistant: {goodbye}"


def test_the_caller_can_hang_up_during_the_disclosure(call):
    call.await_connection()
    call.advance(1)
    call.user_hangs_up()
    call.result(within=5)
    assert logged(call, events.SessionEnded) == [events.SessionEnded("closed")]
    assert len(logged(call, events.PlaybackCut)) == 1


def test_the_examples_are_strictly_typed_and_the_agent_is_short(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    options = ["--strict", "--config-file=", f"--cache-dir={tmp_path}", "--explicit-package-bases"]
    output, _, status = api.run(["examples/clinic", "examples/browser", "examples/sip.py", *options])
    assert status == 0, output
    assert len((ROOT / "examples/clinic/agent.py").read_text().splitlines()) < 150
