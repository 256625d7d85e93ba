"""Whole calls on the Realtime dialects: full servers, rate limits, hosted tools, attached calls and reopened turns."""

import pytest
from field_support import drops, logged, sent_frames

import turnlog
from turnlog import events as ev
from turnlog.simulation.findings import script as do
from turnlog.simulation.world.call import Call

WITH_APPROVALS = ["openai", "azure", "voice-live"]


def hosting(approval):
    return {"tools": [{"type": "mcp", "server_label": "docs", "require_approval": approval}]}


def heard(call):
    return [(message["role"], message["content"]) for message in turnlog.to_messages(call.session.history)]


# Any compatible server


def test_a_compatible_server_needs_an_address():
    with pytest.raises(turnlog.ConfigError, match="needs its server's address, such as url="):
        Call("compatible", url=None)


def test_little_is_assumed_of_a_compatible_server():
    with pytest.raises(turnlog.UnsupportedError, match="push-to-talk"):
        Call("compatible", turn_detection=None)
    with Call("compatible", audio_format="ulaw", record="frames") as call:
        [update] = sent_frames(call, "session.update")
        assert update["session"]["audio"]["output"]["format"] == {"type": "audio/pcm", "rate": 24000}


@pytest.mark.parametrize(("profile", "truncates"), [(None, 0), ({"truncate": True}, 1)])
def test_a_compatible_server_gets_a_truncate_only_if_its_profile_says_so(profile, truncates):
    with Call("compatible", profile=profile, record="frames") as call:
        sent = do.ask(call)
        call.provider.begin()
        do.say(call, 2000)
        do.start_talking(call)

        assert do.status(sent) == "interrupted"
        assert len(logged(call, ev.PlaybackCut)) == 1
        assert len(sent_frames(call, "conversation.item.truncate")) == truncates


def test_a_full_server_is_redialled():
    with Call("compatible") as call:
        sent = do.ask(call)
        call.provider.fill_up(3)
        call.drop()
        call.advance(3)
        reply = do.answer(call)

        assert [event.error.code for event in logged(call, ev.ConnectionDropped)[1:]] == ["session_limit_reached"] * 3
        assert do.outcome(sent) == ("answered", reply)


def test_a_server_that_stays_full_has_not_refused_the_call():
    with Call("compatible") as call:
        sent = do.ask(call)
        call.provider.fill_up(100)
        call.drop()
        call.advance(59)
        assert do.outcome(sent) is None
        call.advance(4)

        assert do.outcome(sent) is turnlog.ConnectionLostError


def test_text_waits_for_a_tool_where_the_server_will_not_reply_before_its_result():
    with Call("compatible", record="frames") as call:
        do.ask(call)
        do.respond_with_calls(call)
        second = do.ask(call)
        call.advance(20)
        assert len(sent_frames(call, "response.create")) == 2 and do.outcome(second) is None
        do.tool_returns(call)
        reply = do.answer(call)

        assert do.outcome(second) == ("answered", reply)


def test_text_outwaits_a_cascade_that_is_slow_to_end_a_turn():
    with Call("compatible") as call:
        do.start_talking(call)
        call.provider.user_pauses()
        sent = do.ask(call)
        call.advance(15)
        call.provider.user_stops()
        do.answer(call)
        reply = do.answer(call)

        assert do.outcome(sent) == ("answered", reply)


def test_nobody_asks_for_a_reply_to_a_cough():
    with Call("compatible") as call:
        call.send_audio()
        call.provider.user_coughs()
        call.advance(5)

        assert (call.session.owed, call.server.can("begin")) == ((), False)


@pytest.mark.parametrize("echoes_metadata", [True, False])
@pytest.mark.parametrize("request_arrives", [True, False])
def test_speech_whose_reply_is_slow_to_begin_is_answered_once(request_arrives, echoes_metadata):
    with Call("openai", variants={"openai": {"echoes_metadata": echoes_metadata}}) as call:
        do.talk(call)
        wait = call.wait()
        call.advance(2.9)
        if not request_arrives:
            call.hold_sends()
        call.advance(0.2)
        call.provider.begin()
        call.release()
        word = do.say(call)
        call.heal()

        assert (do.outcome(wait), len(call.truth.responses)) == (("answered", word), 1)


def test_a_reply_that_takes_half_a_minute_to_begin_is_still_waited_for():
    with Call("openai") as call:
        do.talk(call)
        wait = call.wait()
        call.advance(30)
        reply = do.answer(call)

        assert (do.outcome(wait), call.server.can("begin")) == (("answered", reply), False)


# Rate limits


def test_what_is_left_of_the_allowance_is_logged():
    with Call("openai") as call:
        do.ask(call)
        do.answer(call)

        [(limit,)] = [event.limits for event in logged(call, ev.RateLimitsReported)]
        assert (limit.name, limit.remaining, limit.reset_seconds) == ("tokens", 14_999_000, 0.004)


@pytest.mark.parametrize("prompt", [do.ask, do.talk])
@pytest.mark.parametrize(("hint", "seconds"), [("2.5s", 2.5), ("40ms", 0.5), (None, 0.5)])
def test_a_rate_limited_reply_is_asked_for_again_when_the_provider_says(hint, seconds, prompt):
    with Call("openai") as call:
        prompt(call)
        wait = call.wait()
        call.provider.begin()
        call.provider.hit_rate_limit(hint)
        call.advance(seconds - 0.05)
        assert not call.server.can("begin")
        call.advance(0.1)
        reply = do.answer(call)

        assert (do.outcome(wait), wait.reply.error) == (("answered", reply), None)
        assert len(call.truth.items) == 1


@pytest.mark.parametrize(("hint", "tries"), [("1s", 4), ("1m26.4s", 1)])
def test_a_rate_limit_is_not_waited_out_for_ever(hint, tries):
    with Call("openai") as call:
        sent = do.ask(call)
        while call.server.can("begin"):
            call.provider.begin()
            call.provider.hit_rate_limit(hint)
            call.advance(2.1)

        assert (len(call.truth.responses), sent.reply.status) == (tries, "failed")
        assert sent.reply.error.code == "rate_limit_exceeded"


def test_a_long_rate_limit_fails_over():
    with Call(["openai", "xai"]) as call:
        sent = do.ask(call)
        call.provider.begin()
        call.provider.hit_rate_limit("3h2m")
        reply = do.answer(call)

        assert (call.world.providers, drops(call)) == (["openai", "xai"], ["provider_error"])
        assert do.outcome(sent) == ("answered", reply)


# Hosted tools


def filler_and_hosted_call(call):
    sent = do.ask(call)
    call.provider.begin()
    filler = do.say(call)
    call.provider.call_hosted()
    return sent, filler


@pytest.mark.parametrize("item_first", [False, True])
@pytest.mark.parametrize("done_first", [True, False])
@pytest.mark.parametrize(("end", "status"), [("end_hosted", "ok"), ("fail_hosted", "error")])
@pytest.mark.parametrize("provider", [*WITH_APPROVALS, "xai"])
def test_the_wait_ends_on_the_answer_to_a_hosted_call(provider, end, status, done_first, item_first):
    with Call(provider, options=hosting("never"), variants={provider: {"closes_in_reverse": item_first}}) as call:
        sent, filler = filler_and_hosted_call(call)
        steps = [call.provider.run_hosted, getattr(call.provider, end)]
        for step in [call.provider.finish, *steps] if done_first else [*steps, call.provider.finish]:
            assert not call.server.can("begin")
            call.advance(1)
            step()
        reply = do.answer(call)
        call.advance(5)

        assert do.outcome(sent) == ("answered", f"{filler} {reply}")
        [result] = [entry for entry in call.session.history if entry.kind == "tool_result"]
        assert (result.name, result.status, result.delivered) == ("search", status, True)
        assert (call.app.runs, call.truth.refusals, call.server.can("begin")) == ([], [], False)


@pytest.mark.parametrize(("decision", "status"), [("approve", "ok"), ("reject", "rejected")])
@pytest.mark.parametrize("provider", WITH_APPROVALS)
def test_the_app_decides_on_a_hosted_call(provider, decision, status):
    with Call(provider, options=hosting("always")) as call:
        sent, _ = filler_and_hosted_call(call)
        call.provider.finish()
        call.advance(60)
        [asked] = logged(call, ev.ApprovalRequested)
        assert not call.server.can("run_hosted")
        call.do(getattr(call.session, decision)(asked.call_id))
        call.heal()

        assert [(event.call_id, event.status) for event in logged(call, ev.ToolFinished)] == [(asked.call_id, status)]
        assert (do.status(sent), len(sent.reply.response_ids), call.truth.refusals) == ("answered", 2, [])


@pytest.mark.parametrize(("approval", "status"), [("always", "rejected"), ("never", "timed_out")])
def test_a_hosted_call_that_goes_nowhere_is_given_up_and_the_model_is_told(approval, status):
    with Call("openai", options=hosting(approval)) as call:
        sent, _ = filler_and_hosted_call(call)
        call.provider.finish()
        if approval == "never":
            call.provider.run_hosted()
        call.advance(121)
        do.answer(call)

        assert [event.status for event in logged(call, ev.ToolFinished)] == [status]
        assert (do.status(sent), len(call.truth.responses[-1].saw)) == ("answered", 2)
        if approval == "never":
            call.provider.end_hosted("Late.")
            assert call.session.history[-1].text.endswith("search returned Late.]")


def test_a_hosted_call_that_a_drop_cuts_off_is_answered_on_the_next_connection():
    with Call("openai", options=hosting("never")) as call:
        sent, _ = filler_and_hosted_call(call)
        call.provider.finish()
        call.provider.run_hosted()
        call.drop()
        do.answer(call)

        assert [event.status for event in logged(call, ev.ToolFinished)] == ["unknown"]
        assert [item.kind for item in call.truth.responses[-1].saw] == ["text", "assistant", "tool_call", "tool_result"]
        assert do.status(sent) == "answered"


def test_an_attached_call_is_told_in_words_of_a_hosted_call_that_a_drop_cut_off():
    with Call("openai", options=hosting("never"), call_id="rtc_1") as call:
        sent, _ = filler_and_hosted_call(call)
        call.provider.finish()
        call.drop()
        do.answer(call)

        assert (do.status(sent), call.truth.refusals) == ("answered", [])


# The rest


@pytest.mark.parametrize("provider", ["openai", "voice-live", "xai", "compatible"])
def test_a_model_that_keeps_calling_tools_is_made_to_answer(provider):
    with Call(provider) as call:
        sent = do.ask(call)
        call.provider.begin()
        while call.server.can("call") and len(call.app.runs) < 30:
            do.make_calls(call)
            call.provider.finish()
            do.tool_returns(call)
            call.provider.begin()
        word = do.say(call)
        call.provider.finish()

        assert (len(call.app.runs), do.outcome(sent)) == (25, ("answered", word))


def test_a_barge_in_is_a_cut_though_the_response_ends_first_and_its_audio_has_run_dry():
    with Call("compatible") as call:
        do.ask(call)
        call.provider.begin()
        do.say(call)
        call.advance(1)
        do.start_talking(call)

        assert [(cut.heard_ms, cut.audio_ms) for cut in logged(call, ev.PlaybackCut)] == [(200, 200)]
        assert [chunk.clear for chunk in call.app.chunks] == [False, True]


@pytest.mark.parametrize("transcript_is_late", [False, True])
@pytest.mark.parametrize("announced", [True, False])
def test_a_turn_that_xai_reopens_is_kept_whole_and_once(announced, transcript_is_late):
    with Call("xai") as call:
        call.send_audio()
        call.provider.user_starts("Book a table.")
        call.provider.user_stops()
        if not transcript_is_late:
            do.transcribe(call)
        wait = call.wait()
        call.provider.begin()
        call.advance(2)
        call.provider.user_goes_on("For two.", announced=announced)
        if announced:
            call.provider.user_stops()
        do.transcribe(call)
        reply = do.answer(call)
        call.drop()

        assert do.outcome(wait) == ("answered", reply)
        assert heard(call) == [("user", "Book a table. For two."), ("assistant", reply)]
        assert turnlog.to_transcript(call.session.history).count("Book a table.") == 1
        assert [item.text for item in call.server.conversation] == ["Book a table. For two.", reply]


def test_a_reply_in_text_alone_says_that_the_caller_heard_nothing():
    with Call("openai") as call:
        first = do.ask(call)
        do.answer(call)
        call.drop()
        second = do.ask(call)
        call.provider.begin()
        call.provider.lose_voice()
        word = do.say(call)
        call.provider.finish()

        assert (first.reply.error, second.reply.error.code, second.reply.text) == (None, "no_audio", word)


@pytest.mark.parametrize("model", ["gpt-realtime", "azure-realtime", "gpt-4o"])
def test_voice_live_gets_a_transcriber_that_every_model_has(model):
    with Call(f"voice-live:{model}") as call:
        assert call.server.session["input_audio_transcription"]["model"] == "azure-speech"
