"""Failures reported from real calls, in requests, turns and bills."""

import pytest
from field_support import drops, logged, sent_frames
from support import PROVIDERS

from turnlog import events as ev
from turnlog.simulation.findings import script as do
from turnlog.simulation.findings.finding import GEMINI_2_5, GEMINI_3_1, OPENAI_AND_AZURE, REALTIME
from turnlog.simulation.world.call import Call


@pytest.mark.parametrize("model", [*REALTIME, "voice-live", GEMINI_2_5, "gpt-live"])
def test_f1_text_sent_during_a_reply_gets_its_own_answer(model):
    with Call(model) as call:
        first = do.ask(call)
        do.start_reply(call)
        running = do.say(call)
        second = do.ask(call)
        do.end_reply(call)
        assert (do.outcome(first), do.outcome(second)) == (("answered", running), None)
        reply = do.answer(call)
        call.heal()

        assert do.outcome(second) == ("answered", reply)
        assert do.story(call.session.history) == [first.text, running, second.text, reply]
        assert call.truth.refusals == []


@pytest.mark.parametrize("refusal_is_late", [False, True])
@pytest.mark.parametrize("provider", [*OPENAI_AND_AZURE, "voice-live"])
def test_f1_a_request_that_voice_detection_overtook_is_made_again(provider, refusal_is_late):
    with Call(provider, variants={provider: {"refusal_names_request": False}}) as call:
        call.send_audio()
        call.hold_sends()
        sent = do.ask(call)
        speech = do.talk(call)
        call.provider.begin()
        if refusal_is_late:
            call.provider.delay_next_refusal()
        call.release()
        theirs = do.say(call)
        call.provider.finish()
        if refusal_is_late:
            call.provider.release_refusal()
        assert "F1" in call.truth.triggers and do.outcome(sent) is None
        reply = do.answer(call)
        call.heal()

        assert do.outcome(sent) == ("answered", reply)
        assert do.story(call.session.history) == [speech, theirs, sent.text, reply]


@pytest.mark.parametrize("played", [None, 500])
@pytest.mark.parametrize(("audio_format", "size"), [("ulaw", 9600), ("alaw", 9600), ("pcm16", 57600)])
@pytest.mark.parametrize("provider", OPENAI_AND_AZURE)
def test_f3_a_cut_is_where_playback_was_and_never_past_the_audio(provider, audio_format, size, played):
    with Call(provider, audio_format=audio_format, record="frames") as call:
        do.ask(call)
        call.provider.begin()
        do.say(call, ms=500)
        if played:
            call.played()
        do.say(call, ms=700)
        assert sum(len(chunk.data) for chunk in call.app.chunks) == size
        call.advance(3)
        do.talk(call)

        [truncate] = sent_frames(call, "conversation.item.truncate")
        [cut] = [entry for entry in call.session.history if entry.kind == "cut"]
        assert truncate["audio_end_ms"] == cut.heard_ms == (played or 1200)
        assert call.truth.refusals == []


@pytest.mark.parametrize("provider", REALTIME)
def test_f3_a_position_that_the_app_gives_is_capped_too(provider):
    with Call(provider, audio_format="ulaw", record="frames") as call:
        do.ask(call)
        call.provider.begin()
        do.say(call, ms=1200)
        call.interrupt(played_ms=3000)

        assert [entry.heard_ms for entry in call.session.history if entry.kind == "cut"] == [1200]
        assert {frame["audio_end_ms"] for frame in sent_frames(call, "conversation.item.truncate")} <= {1200}
        assert call.truth.refusals == []


@pytest.mark.parametrize("crossed", [True, False], ids=["crossed", "after"])
@pytest.mark.parametrize("provider", [*REALTIME, "gemini"])
def test_f4_a_commit_behind_voice_detection_adds_no_turn_and_no_reply(provider, crossed):
    with Call(provider) as call:
        speech = do.start_talking(call)
        if crossed:
            call.hold_frames()
        call.provider.user_stops()
        call.provider.begin()
        commit = call.commit_audio()
        call.release()
        reply = do.say(call)
        call.heal()

        assert do.status(commit) == "refused"
        assert do.story(call.session.history) == [speech, reply]
        assert len(call.truth.responses) == 1
        assert drops(call) == [] and not call.app.ended


@pytest.mark.parametrize("provider", OPENAI_AND_AZURE)
def test_f4_neither_refusal_ends_the_session(provider):
    with Call(provider, variants={provider: {"refusal_names_request": False}}) as call:
        call.send_audio()
        call.hold_frames()
        speech = do.talk(call)
        call.provider.begin()
        request = call.request_reply()
        commit = call.commit_audio()
        call.release()
        call.heal()

        assert {event.error.code for event in logged(call, ev.ProviderComplained)} == {
            "input_audio_buffer_commit_empty",
            "conversation_already_has_active_response",
        }
        assert (do.status(commit), do.status(request)) == ("refused", "answered")
        assert do.turns(call) == [(speech, "complete")]
        assert drops(call) == []


@pytest.mark.parametrize("provider", [*REALTIME, "gemini"])
def test_f4_push_to_talk_with_no_audio_is_refused(provider):
    with Call(provider, turn_detection=None) as call:
        commit = call.commit_audio()
        assert (commit.reply.status, commit.reply.error.code) == ("refused", "input_audio_buffer_commit_empty")
        assert call.session.history == call.session.pending == ()

        commit, _ = do.push_to_talk(call)
        reply = do.answer(call)
        assert do.outcome(commit) == ("answered", reply)


@pytest.mark.parametrize("model", [*PROVIDERS, GEMINI_2_5, GEMINI_3_1])
def test_f7_a_late_transcript_goes_to_its_own_turn(model):
    with Call(model) as call:
        call.advance(1)
        first = do.start_talking(call)
        call.advance(0.5)
        call.provider.user_stops()
        do.start_reply(call)
        reply = do.say(call)
        if model not in REALTIME:  # with no item ids, a transcript can only trail its turn so far
            do.transcribe(call)
        do.end_reply(call)
        call.advance(1)
        second = do.talk(call)
        next_reply = do.answer(call)

        assert do.story(call.session.history) == [first, reply, second, next_reply]
        # Gemini 2.5 shows no start of speech: the first sign of it is the reply.
        assert call.session.history[0].at == pytest.approx(1.5 if model == GEMINI_2_5 else 1, abs=0.01)


@pytest.mark.parametrize("provider", REALTIME)
def test_f7_a_later_transcript_may_overtake(provider):
    with Call(provider) as call:
        first = do.start_talking(call)
        call.provider.user_stops()
        reply = do.answer(call)
        call.advance(1)
        second = do.start_talking(call)
        call.provider.user_stops()
        while do.can(call, "transcribe_newest"):
            call.provider.transcribe_newest()
        assert call.session.history == ()
        do.transcribe(call)

        assert do.story(call.session.history) == [first, reply, second]


@pytest.mark.parametrize("provider", PROVIDERS)
def test_f11_two_utterances_with_the_same_words_are_two_turns(provider):
    with Call(provider) as call:
        for _ in range(2):
            call.send_audio()
            call.provider.user_starts("yes that one")
            call.provider.user_stops()
            do.transcribe(call)
            do.answer(call)

        assert do.turns(call) == [("yes that one", "complete")] * 2
        assert len(logged(call, ev.TranscriptEnded)) == 2


def test_f11_snapshots_replace_each_other():
    with Call("xai") as call:
        speech = do.start_talking(call)
        call.provider.mishear()
        shown = []
        for _ in speech.split():
            call.provider.transcribe()
            shown.append(call.session.pending[0].text)
        assert shown == [speech.split()[0], speech] and call.session.history == ()
        call.provider.user_stops()
        call.provider.transcribe()
        call.provider.repeat_stale_transcript()
        call.heal()

        assert "F11" in call.truth.triggers
        assert do.turns(call) == [(speech, "complete")]
        assert [entry.kind for entry in call.session.history] == ["user", "assistant"]


@pytest.mark.parametrize("provider", [*REALTIME, "voice-live"])
def test_f14_cached_tokens_are_part_of_the_input(provider):
    cached = {"cached_tokens": 800, "cached_tokens_details": {"text_tokens": 300, "audio_tokens": 500}}
    bill = {
        "total_tokens": 1000,
        "input_tokens": 1000,
        "output_tokens": 0,
        "input_token_details": {"text_tokens": 400, "audio_tokens": 600, **cached},
        "output_token_details": {"text_tokens": 0, "audio_tokens": 0},
    }
    with Call(provider) as call:
        sent = do.ask(call)
        call.provider.begin()
        do.say(call)
        call.provider.finish(bill)

        for usage in (sent.reply.usage, call.session.usage):
            assert (usage.total_tokens, usage.input_tokens, usage.cached_tokens) == (1000, 1000, 800)
            assert (usage.input_text_tokens, usage.cached_text_tokens) == (400, 300)
            assert (usage.input_audio_tokens, usage.cached_audio_tokens) == (600, 500)


@pytest.mark.parametrize("ask", [do.talk, do.ask], ids=["spoken", "typed"])
@pytest.mark.parametrize(
    ("provider", "failure", "code"),
    [
        *((provider, "fail", "server_error") for provider in OPENAI_AND_AZURE),
        ("xai", "fail", "response_failed"),  # it gives no details
        ("gemini", "stop_for_safety", "PROHIBITED_INPUT_CONTENT"),
        ("gpt-live", "backend_fail", "server_error"),
    ],
)
def test_f17_a_failed_response_fails_its_wait_and_leaves_no_entry(provider, failure, code, ask):
    with Call(provider) as call:
        ask(call)
        wait = call.wait()
        do.start_work(call)
        getattr(call.provider, failure)()
        assert (wait.reply.status, wait.reply.error.code) == ("failed", code)
        call.advance(3)
        assert [entry.kind for entry in call.session.history] == ["user"]

        sent, reply = do.ask(call), do.answer(call)
        assert do.outcome(sent) == ("answered", reply)


@pytest.mark.parametrize("provider", [*REALTIME, "gemini"])
def test_f17_an_empty_success_is_not_a_failure(provider):
    with Call(provider) as call:
        sent = do.ask(call)
        call.provider.begin()
        call.provider.finish_empty()
        do.end_reply(call)
        call.advance(0.3)  # on xAI a cut looks the same, until no speech follows

        assert (sent.reply.status, sent.reply.error) == ("silent", None)
        assert do.responses(call) == []
