"""Whole calls on the simulated GPT-Live, judged by what the app and the caller get."""

import pytest
from field_support import drops, logged, sent_frames

from turnlog import events as ev
from turnlog.core import limits
from turnlog.simulation.findings import script as do
from turnlog.simulation.servers.live.line import REPORTED_ITEM_CAP
from turnlog.simulation.world.call import Call

CAPPED = {"gpt-live": {"item_cap": REPORTED_ITEM_CAP}}
LARGE = "data " * 8000


def heard_ms(call, since=0):
    return sum(len(chunk.data) for chunk in call.app.chunks[since:] if any(chunk.data)) // 48


def speak(call, words):
    for word in words.split():
        call.provider.talk_on(f" {word}")
        call.advance(0.2)


# Connections and limits


def test_a_full_server_is_redialled():
    with Call("gpt-live") as call:
        sent = do.ask(call)
        call.provider.shed_load()
        call.heal()
        assert (do.status(sent), drops(call)) == ("answered", ["closed", "provider_error"])


def test_tools_opt_out_of_strict_mode():
    with Call("gpt-live", record="frames") as call:
        [start] = sent_frames(call, "session.start")
        assert [tool["strict"] for tool in start["session"]["delegation"]["responses"]["tools"]] == [False]


def test_a_backend_that_has_had_its_rounds_must_answer_and_then_has_its_tools_again():
    with Call("gpt-live", variants={"gpt-live": {"idle_frames": False}}) as call:
        sent = do.ask(call)
        for _ in range(limits.TOOL_ROUNDS):
            do.respond_with_calls(call)
            do.tool_returns(call)
        call.provider.backend_begin()
        assert not do.can(call, "call")
        call.provider.backend_finish()
        reply = do.answer(call)
        assert do.outcome(sent) == ("answered", reply)
        do.talk(call)
        do.start_work(call)
        assert do.can(call, "call")


def test_audio_for_an_attached_call_is_logged_as_discarded():
    with Call("gpt-live", call_id="any") as call:
        call.send_audio(200)
        assert [event.ms for event in logged(call, ev.AudioDiscarded)] == [200]


def test_a_stalled_question_is_silent_then_answered_and_in_history_once():
    with Call("gpt-live") as call:
        question = do.talk(call)
        call.advance(55)
        assert [reply.status for reply in call.app.replies] == ["silent"]
        call.provider.repeat_transcript()
        answer = do.answer(call)
        assert [(reply.status, reply.text) for reply in call.app.replies] == [("silent", ""), ("answered", answer)]
        assert do.story(call.session.history) == [question, answer]


@pytest.mark.parametrize("call_id", [None, "any"])
@pytest.mark.parametrize("late", [False, True], ids=["refused at once", "refused later"])
def test_a_result_past_the_cap_is_shortened_and_the_call_keeps_its_turns(call_id, late):
    with Call("gpt-live", variants=CAPPED, call_id=call_id) as call:
        first, earlier = do.ask(call), do.answer(call)
        sent = do.ask(call)
        do.respond_with_calls(call)
        call.hold_sends()
        call.tool_returns(output=LARGE)
        if late:
            call.deliver_send()
            call.advance(0.1)
        call.release()
        call.advance(1.5)
        reply = do.answer(call)

        assert do.outcome(sent) == ("answered", reply)
        has = " ".join(item.text for item in call.truth.responses[-1].saw)
        assert first.text in has and (call_id or earlier in has) and "data data" in has and "[shortened from" in has
        assert call.truth.responses[1].id is None and logged(call, ev.SeedTrimmed)[-1].ids[0].startswith("call_")
        assert [entry.output for entry in call.session.history if entry.kind == "tool_result"] == [LARGE]


def test_an_attached_call_with_no_room_left_refuses_a_text_and_goes_on():
    with Call("gpt-live", variants={"gpt-live": {"item_cap": (1, 32_768)}}, call_id="any") as call:
        call.send(respond=False)
        sent = call.send(respond=False)
        call.advance(2)
        assert [event.id for event in logged(call, ev.InputRejected)] == [sent.id]
        do.talk(call)
        reply = do.answer(call)
        assert call.app.replies[-1].text == reply


def test_the_silence_after_a_reply_is_not_audio_that_went_unheard():
    with Call("gpt-live") as call:
        call.advance(1)
        do.ask(call)
        do.start_reply(call)
        speak(call, "We open at nine.")
        call.provider.finish()
        call.advance(1.5)
        call.interrupt()
        assert [entry.heard_text for entry in call.session.history + call.session.pending if entry.kind == "cut"] == [
            " We open at nine."
        ]


def test_a_large_result_is_whole_where_there_is_no_cap_and_leaves_room_in_a_seed():
    with Call("gpt-live") as call:
        sent = do.ask(call)
        do.respond_with_calls(call)
        call.tool_returns(output=LARGE)
        do.answer(call)
        assert LARGE in [item.text for item in call.truth.items]
        call.drop()
        assert do.received(call, sent.text) == [sent.text]


@pytest.mark.parametrize(("arrives", "status"), [(True, "complete"), (False, "unconfirmed")])
def test_a_text_is_complete_only_if_it_arrived(arrives, status):
    with Call("gpt-live", reconnect=False) as call:
        if not arrives:
            call.hold_sends()
        sent = call.send(respond=False)
        call.drop()
        assert do.turns(call) == [(sent.text, status)]


# An attached call moves to another process


@pytest.mark.parametrize("move", [Call.suspend, Call.crash, Call.drop])
def test_an_attached_call_goes_on_as_if_it_had_not_moved(move):
    with Call("gpt-live", call_id="any", tool={"approval": True}) as call:
        call.advance(100)
        question = do.talk(call)
        [key] = do.respond_with_calls(call)
        call.provider.report_usage()
        move(call)
        call.approve()
        result = do.tool_returns(call)
        answer = do.answer(call)
        call.provider.report_usage()

        assert do.story(call.session.history) == [question, key, result, answer]
        assert [item.kind for item in call.truth.items] == ["speech", "tool_result"]
        assert call.session.usage.billed_seconds == call.server.timeline.ms // 1000
        assert (call.app.replies[-1].text, call.truth.refusals) == (answer, [])


@pytest.mark.parametrize("move", [Call.suspend, Call.drop])
def test_work_that_is_under_way_is_followed_and_not_asked_for_again(move):
    with Call("gpt-live", call_id="any") as call:
        sent = do.ask(call)
        do.start_work(call)
        move(call)
        do.make_calls(call)
        call.provider.backend_finish()
        do.tool_returns(call)
        reply = do.answer(call)
        assert (do.outcome(sent), len(call.truth.responses)) == (("answered", reply), 3)


@pytest.mark.parametrize("arrives", [True, False])
def test_a_send_that_crosses_a_drop_reaches_an_attached_call_once(arrives):
    with Call("gpt-live", call_id="any") as call:
        call.advance(6)
        call.hold_frames() if arrives else call.hold_sends()
        sent = call.send(respond=False)
        call.drop()
        call.release()
        assert (do.received(call, sent.text), do.turns(call)) == ([sent.text], [(sent.text, "complete")])


# Which speech answers what


def test_interrupted_speech_is_neither_heard_again_nor_taken_for_the_next_answer():
    with Call("gpt-live") as call:
        do.ask(call)
        do.start_reply(call)
        speak(call, "Once upon")
        call.interrupt()
        sent, cut = do.ask(call), len(call.app.chunks)
        speak(call, "a time. There was a king.")
        call.provider.finish()
        call.advance(0.8)
        assert (heard_ms(call, cut), do.outcome(sent)) == (0, None)
        reply = do.answer(call)
        assert (heard_ms(call, cut), do.outcome(sent)) == (200, ("answered", reply))


@pytest.mark.parametrize("idle_frames", [True, False])
def test_an_utterance_that_begins_a_second_after_an_interruption_is_heard(idle_frames):
    with Call("gpt-live", variants={"gpt-live": {"idle_frames": idle_frames}}) as call:
        call.advance(1)
        call.provider.speak_unprompted()
        call.interrupt()
        call.provider.give_way()
        cut = len(call.app.chunks)
        call.advance(1)
        call.provider.begin()
        speak(call, "word " * 21)
        assert heard_ms(call, cut) == 4200


@pytest.mark.parametrize("in_transit", [False, True])
def test_other_speech_that_runs_on_does_not_end_the_wait(in_transit):
    with Call("gpt-live") as call:
        call.advance(1)
        if in_transit:
            call.hold_frames()
        call.provider.speak_unprompted()
        sent = do.ask(call)
        call.release()
        if in_transit:
            call.provider.backend_begin()
            call.provider.backend_finish()
        speak(call, "is on sale. Do come by.")
        do.end_reply(call)
        assert do.outcome(sent) is None
        reply = do.answer(call)
        assert do.outcome(sent) == ("answered", reply)


def test_a_pause_in_mid_sentence_does_not_end_the_reply():
    with Call("gpt-live") as call:
        sent = do.ask(call)
        do.start_reply(call)
        speak(call, "The total is")
        call.advance(2.3)
        speak(call, "twelve euros.")
        do.end_reply(call)
        assert (do.outcome(sent), sent.reply.inferred) == (("answered", "The total is twelve euros."), True)


def test_texts_that_overlap_each_get_their_own_words():
    with Call("gpt-live") as call:
        first = do.ask(call)
        call.advance(0.3)
        second = do.ask(call)
        replies = [do.answer(call), do.answer(call)]
        assert [do.outcome(first), do.outcome(second)] == [("answered", reply) for reply in replies]


def test_a_reply_that_was_over_is_whole_though_the_call_ends_before_its_silence_does():
    with Call("gpt-live") as call:
        call.advance(1)
        asked = call.send()
        do.start_reply(call)
        speak(call, "We open at nine.")
        call.provider.finish()
        call.advance(1.3)
        call.close()
    assert asked.reply.status == "answered"
