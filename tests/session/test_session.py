"""The session's public behaviour, on virtual time."""

import pytest
from support import PROVIDERS

import turnlog
from turnlog.simulation.servers import sound
from turnlog.simulation.servers.live.server import LiveServer
from turnlog.simulation.world.call import Call
from turnlog.simulation.world.world import World

everywhere = pytest.mark.parametrize("provider", PROVIDERS)


def result(call, coroutine):
    task = call.world.loop.create_task(coroutine, context=call.world.context)
    call.settle()
    return task.result()


def events(call, kind):
    return [record.event for record in call.app.records if record.event.type == kind]


def sent(call, kind):
    return [e.frame for e in events(call, "recorded.frame") if e.direction == "send" and f'"{kind}"' in e.frame]


def speak(call, text, ms):
    call.provider.begin()
    call.provider.say(text, ms)
    call.provider.finish()


def test_with_nothing_owed_a_wait_gives_the_latest_reply_once():
    with Call("openai") as call:
        assert call.wait().reply.status == "none"
        result(call, call.session.send("Hi"))
        speak(call, "Hello", 100)
        assert (call.wait().reply.text, call.wait().reply.status) == ("Hello", "none")


def test_a_wait_for_one_input_gives_its_answer_however_late():
    with Call("openai") as call:
        first = call.send()
        speak(call, "One", 100)
        call.send()
        speak(call, "Two", 100)
        context = call.send(respond=False)
        assert result(call, call.session.wait_for_reply(to=first.id)).text == "One"
        assert result(call, call.session.wait_for_reply(to=context.id)).status == "none"
        with pytest.raises(turnlog.UsageError, match="not the id"):
            result(call, call.session.wait_for_reply(to="nonsense"))


def test_cancelling_one_wait_leaves_the_others():
    with Call("openai") as call:
        call.send()
        call.wait()
        other = call.wait()
        call.cancel_wait()
        speak(call, "Hello", 100)
        assert other.reply.text == "Hello"


def test_requests_that_wait_are_merged():
    with Call("openai", record="frames") as call:
        call.send()
        call.provider.begin()
        later = [call.send(), call.request_reply(), call.send()]
        call.provider.say()
        call.provider.finish()
        speak(call, "All three", 100)
        assert [input.reply.text for input in later] == ["All three"] * 3
        assert len(sent(call, "response.create")) == 2
        assert [reply.text for reply in call.app.replies][1:] == ["All three"]


@everywhere
def test_an_ordinary_close_settles_waits_and_refuses_sends(provider):
    with Call(provider) as call:
        question = call.send()
        call.close()
        call.advance(4)
        assert (question.reply.status, call.app.error) == ("closed", None)
        with pytest.raises(turnlog.SessionClosedError):
            result(call, call.session.send("More"))


def test_the_reply_timeout_counts_time_without_progress_and_not_a_tools():
    with Call("openai", reply_timeout=5) as call:
        question = call.send()
        call.provider.begin()
        for _ in range(3):
            call.advance(4)
            call.provider.say()
        call.provider.call()
        call.provider.finish()
        call.advance(20)
        call.tool_returns()
        call.advance(4.5)
        assert question.reply is None
        call.advance(1)
        assert (question.reply.status, question.reply.error.code) == ("timed_out", "reply_timeout")


def test_the_reply_that_passes_a_token_limit_is_delivered_and_the_next_wait_raises():
    with Call("openai", limits=turnlog.Limits(tokens=10)) as call:
        first = call.send()
        call.provider.begin()
        second = call.send()
        call.provider.say("Hello")
        call.provider.finish()
        assert first.reply.text == "Hello"
        assert isinstance(second.wait.error, turnlog.LimitError)
        assert "limit of 10" in str(call.app.error)


def test_no_response_past_the_limit_is_asked_for():
    with Call("openai", limits=turnlog.Limits(responses=1), record="frames") as call:
        call.send()
        speak(call, "One", 100)
        assert isinstance(call.send().wait.error, turnlog.LimitError)
        assert len(sent(call, "response.create")) == 1


def test_the_time_limit_ends_an_idle_session():
    with Call("openai", limits=turnlog.Limits(seconds=30)) as call:
        call.advance(29.5)
        assert not call.app.ended
        call.advance(1)
        assert isinstance(call.app.error, turnlog.LimitError)


def test_a_reply_that_has_ended_is_cut_where_the_clock_says_and_seeded_as_heard():
    with Call("openai", record="frames") as call:
        call.send("When?")
        speak(call, "We open at nine on all days", 2000)
        call.advance(1)
        call.interrupt()
        assert call.transcript()[-1] == "assistant: We open at [cut at 1.0 s, unheard: nine on all days]"
        assert '"audio_end_ms":1000' in sent(call, "conversation.item.truncate")[0]
        assert (call.app.chunks[-1].clear, call.app.chunks[-1].data) == (True, b"")
        call.drop()
        assert [item.text for item in call.server.conversation] == ["When?", "We open at"]


def test_reports_of_playback_replace_the_clock():
    with Call("openai") as call:
        call.send()
        call.provider.begin()
        call.provider.say("One", 300)
        call.played()
        call.provider.say(" two", 300)
        call.provider.finish()
        playback = call.app.start(call.session.wait_for_playback())
        call.advance(5)
        assert not playback.done()
        call.interrupt()
        assert (playback.done(), call.session.history[-1].heard_ms) == (True, 300)


def test_waiting_for_playback_lasts_as_long_as_the_audio_and_nothing_is_cut_after_it():
    with Call("openai") as call:
        call.send()
        speak(call, "Hello", 2000)
        playback = call.app.start(call.session.wait_for_playback())
        call.advance(1.9)
        assert not playback.done()
        call.advance(0.2)
        assert playback.done()
        call.interrupt()
        assert not events(call, "playback.cut")


@pytest.mark.parametrize("output", ["audio", "text"])
def test_an_interrupted_reply_is_not_asked_for_again_after_a_drop(output):
    with Call("openai", output=output) as call:
        question = call.send()
        call.provider.begin()
        call.provider.say()
        call.hold_sends()
        call.interrupt()
        call.drop()
        call.heal()
        assert (question.reply.status, len(call.truth.responses)) == ("interrupted", 1)


@pytest.mark.parametrize("provider", ["openai", "xai", "gemini"])
def test_a_commit_and_a_request_after_detected_speech_draw_no_second_reply(provider):
    with Call(provider) as call:
        call.send_audio()
        call.provider.user_starts()
        call.provider.user_stops()
        call.commit_audio()
        call.request_reply()
        wait = call.wait()
        call.heal()
        assert (wait.reply.status, len(call.truth.responses)) == ("answered", 1)


def test_an_outage_keeps_the_newest_audio_and_logs_the_rest():
    with Call("openai", reconnect=turnlog.Reconnect(delay=2)) as call:
        call.fail_next_dial()
        call.drop()
        for _ in range(12):
            call.send_audio(1000)
        call.advance(3)
        assert [event.ms for event in events(call, "input.audio_discarded")] == [2000]
        assert len(call.server.microphone()[0]) == 10 * 48000


def test_batched_audio_is_sent_when_the_batch_fills_or_the_microphone_stops():
    with Call("openai", mic_batch_ms=100, record="frames") as call:
        for _ in range(7):
            call.send_audio(20)
        assert len(sent(call, "input_audio_buffer.append")) == 1
        call.advance(0.3)
        assert len(sent(call, "input_audio_buffer.append")) == 2
        assert len(call.server.microphone()[0]) == 140 * 48


@pytest.mark.parametrize("chunks", [1, 4, 6, 11, 14, 16, 23])
def test_a_steady_microphone_gives_only_full_batches_and_its_tail_follows_within_two(chunks):
    with Call("openai", mic_batch_ms=100, record="frames") as call:
        for _ in range(chunks):
            call.send_audio(20)
            call.advance(0.02)
        assert len(sent(call, "input_audio_buffer.append")) == chunks // 5
        call.advance(0.201 - chunks % 5 * 0.02)
        assert len(call.server.microphone()[0]) == chunks * 20 * 48
        call.advance(5)
        call.send_audio(20)
        call.advance(0.201)
        assert len(call.server.microphone()[0]) == 20 * 48


def test_a_part_of_a_batch_is_sent_after_a_chunk_that_was_a_whole_one():
    with Call("openai", mic_batch_ms=100) as call:
        call.send_audio(100)
        call.send_audio(20)
        call.advance(0.201)
        assert len(call.server.microphone()[0]) == 120 * 48


def test_audio_can_come_from_an_async_iterable():
    async def microphone():
        yield b"\1\0" * 100
        yield bytearray(b"\2\0" * 100)

    with Call("openai") as call:
        result(call, call.session.send_audio(microphone()))
        assert call.server.microphone()[0] == b"\1\0" * 100 + b"\2\0" * 100


def test_a_file_of_audio_is_paced_under_gpt_lives_rate_limit():
    with Call("gpt-live") as call:
        sending = call.app.start(call.session.send_audio(sound.hum(1000, "pcm16", 24000) * 20))
        call.advance(5)
        assert not sending.done()
        call.advance(15)
        assert sending.done()
        assert not events(call, "provider.error") and not events(call, "input.audio_discarded")


def test_a_rollover_waits_for_a_pause_and_for_a_sound_that_may_be_speech():
    with Call("openai", variants={"openai": {"lifetime": 100}}) as call:
        call.advance(74)
        question = call.send()
        call.provider.begin()
        call.advance(5)
        call.send_audio(200)
        call.provider.say("Whole")
        call.provider.finish()
        assert (question.reply.text, len(call.truth.conversations)) == ("Whole", 1)
        call.advance(1.7)
        assert (len(call.truth.conversations), call.server.microphone()[0]) == (2, b"")


@pytest.mark.parametrize("model", ["openai", "xai", "gemini", "gemini:gemini-3.1-flash-live-preview", "gpt-live"])
def test_an_update_reaches_the_provider_before_the_next_text(model):
    def other(city: str) -> str:
        return city

    with Call(model) as call:
        result(call, call.session.update(instructions="Speak French.", tools=[other]))
        question = call.send()
        call.heal()
        assert (list(call.server.tools), question.reply.status) == (["other"], "answered")
        assert call.truth.responses[0].connection == call.server.connection


def test_an_image_is_stored_once_and_seeded_again():
    image = turnlog.Image(b"\xff\xd8\xff picture")
    with Call("openai") as call:
        for text in ("This?", "And now?"):
            result(call, call.session.send([text, image], respond=False))
        call.drop()
        assert len(events(call, "image.stored")) == 1
        assert [item.kind for item in call.server.conversation] == ["text", "image"] * 2


def test_a_video_frame_reaches_gemini_and_not_the_log():
    with Call("gemini") as call:
        result(call, call.session.send_video_frame(turnlog.Image(b"\xff\xd8\xff frame")))
        assert ([item.kind for item in call.server.conversation], events(call, "image.stored")) == (["image"], [])


def test_a_video_frame_is_dropped_until_a_handoff_to_gemini_has_taken_effect():
    with Call(["openai", "gemini"], steers=True) as call:
        call.steer.say()
        call.steer.hand_off()
        call.send_video_frame()
        call.heal()
        call.send_video_frame()
        assert [item.connection for item in call.truth.items if item.kind == "image"] == [1]


def test_an_attached_call_is_not_seeded_again_and_ends_when_the_caller_hangs_up():
    with Call("openai", call_id="rtc_1") as call:
        call.provider.participant_types("From the browser")
        call.send("From the backend")
        speak(call, "Hello both", 100)
        call.drop()
        assert call.transcript() == ["user: From the browser", "user: From the backend", "assistant: Hello both"]
        assert len(call.truth.items) == 2
        call.provider.hang_up()
        assert (call.app.ended, call.app.error, events(call, "session.ended")[0].reason) == (True, None, "hangup")


def test_gpt_live_attaches_by_id_and_ignores_the_events_that_are_replayed():

    world = World()
    world.servers["gpt-live"] = server = LiveServer(world.truth)
    server.advance(world.wall_time())
    call_id = server.place_call({"model": "gpt-live-1"})

    async def listen():
        async with turnlog.connect("gpt-live:gpt-live-1", call_id=call_id) as session:
            return await anext(session.replies()), session.history

    task = world.loop.create_task(listen(), context=world.context)
    world.advance(1)
    server.user_starts("Hello there")
    world.settle()
    world.drop()
    world.advance(0.5)
    while server.proceed():
        world.advance(0.1)
    world.advance(5)
    reply, history = task.result()
    world.close()
    assert (reply.status, len(world.providers)) == ("answered", 2)
    assert " ".join(entry.text for entry in history if entry.kind == "user") == "Hello there"


@pytest.mark.parametrize("forks_after_drop", [True, False])
def test_gpt_live_forks_a_call_at_rest_and_seeds_if_that_is_refused(forks_after_drop):
    with Call(
        "gpt-live", profile={"fork": True}, variants={"gpt-live": {"forks_after_drop": forks_after_drop}}
    ) as call:
        call.send()
        call.heal()
        call.drop()
        call.advance(1)
        assert events(call, "connection.opened")[-1].resumed == forks_after_drop
        assert len(events(call, "connection.opened")) == 2


def test_gpt_live_logs_what_its_seed_and_its_appends_leave_out():
    history = [{"role": "user", "content": f"Message {n}"} for n in range(130)]
    with Call("gpt-live", history=history) as call:
        assert events(call, "connection.seed_trimmed")[0].ids == tuple(entry.id for entry in call.session.history[:2])
        long = call.send("word " * 1000)
        assert events(call, "connection.seed_trimmed")[1].ids == (long.id,)
        assert "word " * 1000 in [item.text for item in call.truth.items]


@everywhere
def test_one_calls_history_seeds_another_on_any_provider(provider):
    with Call("xai") as first:
        first.send("Look it up")
        first.provider.begin()
        first.provider.call([("lookup", {"key": "k900x"})])
        first.provider.finish()
        first.tool_returns(output="r901x")
        speak(first, "Found it", 100)
        first.advance(1)
    with Call(provider, history=first.session.history) as second:
        assert second.transcript() == first.transcript()
        told = " ".join(item.text for item in second.server.conversation)
        assert all(piece in told for piece in ("Look it up", "k900x", "r901x", "Found it"))


@pytest.mark.parametrize(
    ("provider", "use", "error"),
    [
        ("openai", lambda session: session.send(""), turnlog.UsageError),
        ("openai", lambda session: session.send(b"bytes"), turnlog.UsageError),
        ("openai", lambda session: session.send("half \ud83d"), turnlog.UsageError),
        ("openai", lambda session: session.send_audio("text"), turnlog.UsageError),
        ("openai", lambda session: session.interrupt(-1), turnlog.UsageError),
        ("openai", lambda session: session.send_video_frame(turnlog.Image(b"\x89PNG")), turnlog.UnsupportedError),
        ("xai", lambda session: session.send(turnlog.Image(b"\x89PNG")), turnlog.UnsupportedError),
        ("xai", lambda session: session.commit_audio(respond=False), turnlog.UnsupportedError),
        ("gemini", lambda session: session.interrupt(played_ms=10), turnlog.UnsupportedError),
        ("gemini", lambda session: session.clear_audio(), turnlog.UnsupportedError),
        ("gpt-live", lambda session: session.commit_audio(), turnlog.UnsupportedError),
    ],
)
def test_a_wrong_call_is_refused_and_the_session_goes_on(provider, use, error):
    with Call(provider) as call:
        with pytest.raises(error):
            result(call, use(call.session))
        question = call.send()
        call.heal()
        assert question.reply.status == "answered"
