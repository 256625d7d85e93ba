"""Whole calls on Gemini in which a reply could be taken for another's."""

import pytest
from field_support import logged

import turnlog
from turnlog import events as ev
from turnlog.simulation.findings import script as do
from turnlog.simulation.findings.finding import GEMINI_2_5, GEMINI_3_1, GEMINI_3_8
from turnlog.simulation.world.call import Call

CASCADE = "vertex:gemini-live-2.5-flash"
everywhere = pytest.mark.parametrize("model", [GEMINI_2_5, CASCADE, GEMINI_3_1, GEMINI_3_8])


def result(sent):
    return sent.reply.status, sent.reply.text, sent.reply.inferred


@everywhere
def test_a_second_text_waits_until_the_reply_to_the_first_has_shown(model):
    with Call(model) as call:
        first = do.ask(call)
        call.provider.begin()
        call.advance(0.3)
        second = do.ask(call)
        assert do.received(call, first.text, second.text) == [first.text]
        one = do.say(call)
        assert do.received(call, second.text) == [second.text]
        do.end_reply(call)
        two = do.answer(call)

        assert do.story(call.session.history) == [first.text, one, second.text, two]
        assert result(first) == ("answered" if model == GEMINI_2_5 else "interrupted", one, False)
        assert result(second) == ("answered", two, False)


@everywhere
def test_a_reply_in_transit_does_not_answer_a_later_text(model):
    with Call(model) as call:
        first = do.ask(call)
        call.hold_frames()
        one = do.answer(call)
        second = do.ask(call)
        call.release()
        two = do.answer(call)

        assert do.story(call.session.history) == [first.text, one, second.text, two]
        assert (result(first), result(second)) == (("answered", one, False), ("answered", two, False))


def test_a_late_answer_does_not_shift_the_later_ones():
    with Call(GEMINI_2_5) as call:
        first = do.ask(call)
        call.provider.begin()
        call.advance(10.1)
        assert result(first) == ("silent", "", True)
        sent = do.ask(call)
        call.advance(0.4)
        late = do.say(call)
        do.end_reply(call)
        assert call.app.replies[-1].text == late

        for _ in range(4):
            call.advance(0.5)
            reply = do.answer(call)
            assert do.outcome(sent) == ("answered", reply)
            sent = do.ask(call)


def test_a_late_answer_that_crosses_the_next_text_is_not_its_answer():
    with Call(GEMINI_3_8) as call:
        do.ask(call)
        call.provider.begin()
        call.advance(10.1)
        call.hold_frames()
        do.say(call)
        sent = do.ask(call)
        call.release()
        reply = do.answer(call)
        assert do.outcome(sent) == ("answered", reply)


@pytest.mark.parametrize("pause", [0.3, 11])
@pytest.mark.parametrize("model", [GEMINI_2_5, GEMINI_3_8])
def test_an_ignored_text_does_not_get_the_next_ones_answer(model, pause):
    proactive = {"proactivity": {"proactiveAudio": True}}
    with Call(model, options=proactive, reconnect=turnlog.Reconnect(stall=None)) as call:
        ignored = do.ask(call)
        call.provider.begin()
        call.provider.ignore()
        call.advance(pause)
        sent = do.ask(call)
        call.advance(max(0, 10.1 - pause))
        reply = do.answer(call)
        call.advance(3.1)
        assert (result(ignored), result(sent)) == (("silent", "", True), ("answered", reply, True))


def test_a_reply_that_its_own_prompt_would_have_cut_ends_the_guessing():
    with Call(GEMINI_3_8) as call:
        do.ask(call)
        call.advance(11)
        sent = do.ask(call)
        call.advance(1.5)
        reply = do.answer(call)
        assert result(sent) == ("answered", reply, False)


def test_speech_that_is_ignored_holds_a_text_only_briefly():
    with Call(GEMINI_3_8) as call:
        do.talk(call)
        call.provider.begin()
        call.provider.ignore()
        sent = do.ask(call)
        call.advance(3.1)
        assert do.received(call, sent.text) == [sent.text]


def test_a_background_result_waits_out_the_reply_to_a_text_that_had_not_shown():
    with Call(GEMINI_3_8, tool={"background": True}) as call:
        first = do.ask(call)
        do.respond_with_calls(call)
        second = do.ask(call)
        output = do.tool_returns(call)
        call.provider.begin()
        to_text = do.say(call)
        assert do.received(call, output) == []
        do.end_reply(call)
        reply = do.answer(call)
        assert (result(first), result(second)) == (("answered", reply, False), ("answered", to_text, False))


@everywhere
@pytest.mark.parametrize("push_to_talk", [False, True])
def test_a_transcript_after_the_end_of_its_reply_is_no_new_turn(model, push_to_talk):
    with Call(model, **({"turn_detection": None} if push_to_talk else {})) as call:
        if push_to_talk:
            _, speech = do.push_to_talk(call)
        else:
            speech = do.start_talking(call)
            call.provider.user_stops()
        call.provider.begin()
        reply = do.say(call, 2000)
        call.provider.finish()
        call.provider.overtake_transcript()
        call.advance(0.2)
        do.transcribe(call)
        assert (call.session.owed, logged(call, ev.PlaybackCut)) == ((), [])
        call.advance(1.1)
        assert do.story(call.session.history) == [speech, reply]


def test_the_rest_of_a_transcript_corrects_its_turn():
    with Call(GEMINI_3_8) as call:
        speech = do.start_talking(call)
        call.provider.transcribe()
        call.provider.user_stops()
        call.provider.begin()
        do.say(call)
        call.provider.finish()
        call.provider.overtake_transcript()
        call.provider.transcribe()
        turn, _, correction = call.session.history
        assert (correction.turn_id, correction.text, call.session.owed) == (turn.id, speech, ())


@everywhere
def test_a_stall_is_reported_and_its_repeated_transcript_is_dropped(model):
    with Call(model) as call:
        speech = do.talk(call)
        call.advance(55)
        assert [reply.status for reply in call.app.replies] == ["silent"]
        call.provider.repeat_transcript()
        reply = do.answer(call)

        assert [(each.status, each.text) for each in call.app.replies[1:]] == [("answered", reply)]
        assert [entry.text.strip() for entry in call.session.history] == [speech, reply]
        assert any(chunk.data for chunk in call.app.chunks) and not call.session.pending


@pytest.mark.parametrize("model", [GEMINI_2_5, GEMINI_3_1, GEMINI_3_8])
def test_the_end_of_filler_that_crosses_a_result_is_not_its_answer(model):
    with Call(model) as call:
        sent = do.ask(call)
        call.provider.begin()
        filler = do.say(call)
        call.hold_frames()
        call.provider.call_during_filler()
        call.deliver_frame()
        call.tool_returns()
        call.advance(0.04)
        call.release()
        call.advance(0.4)
        assert do.outcome(sent) is None
        reply = do.answer(call)

        assert result(sent) == ("answered", f"{filler} {reply}", False)
        assert [entry.audio_ms for entry in do.responses(call)] == [240, 200]


@everywhere
@pytest.mark.parametrize(("reconnect", "status"), [(False, "unconfirmed"), (True, "complete")])
def test_a_text_that_is_lost_is_sent_again_or_unconfirmed(model, reconnect, status):
    with Call(model, reconnect=reconnect) as call:
        call.hold_sends()
        sent = do.ask(call)
        assert [(entry.text, entry.status) for entry in call.session.pending] == [(sent.text, "unconfirmed")]
        call.drop()
        call.heal()
        assert (do.turns(call), do.received(call, sent.text)) == ([(sent.text, status)], [sent.text] * reconnect)


@pytest.mark.parametrize(("answered", "status"), [(True, "complete"), (False, "unconfirmed")])
def test_only_a_later_reply_confirms_a_text_that_asks_for_none(answered, status):
    with Call(GEMINI_3_8) as call:
        context = call.send(respond=False)
        if answered:
            do.ask(call), do.answer(call)
        call.advance(10.1)
        assert do.turns(call)[0] == (context.text, status)
