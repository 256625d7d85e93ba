"""The engine with a real adapter and no shell: calls and frames in, records and frames out."""

import json

import pybase64
import pytest
from adapter_support import Lagging, new_adapter
from msgspec import structs
from realtime_support import ECHO, MCP, SPOKEN, created, done, error, of_response, speech, transcript

from turnlog.core import limits
from turnlog.core.adapter import Ending
from turnlog.core.engine.connection import Connection
from turnlog.core.engine.engine import Engine
from turnlog.core.engine.recovery import Recovery
from turnlog.core.errors import LimitError
from turnlog.core.log import events as ev
from turnlog.core.log.values import Clear, Clock, Commit, Message, Problem, Request, Setup
from turnlog.core.state.ledger import Ledger
from turnlog.projections.state import Projections

OPENAI, XAI, GEMINI = "openai:gpt-realtime", "xai:grok-voice-latest", "gemini:gemini-3.8-live"
SOUND = b"\0\x10" * 4800  # 200 ms
AUDIO = of_response("output_audio.delta", delta=pybase64.b64encode_as_string(SOUND))
WORDS = of_response("output_text.delta", delta="Well")
CALL = {"type": "function_call", "id": "i", "call_id": "c", "name": "f", "arguments": "{}", "status": "completed"}
ODD = Problem("odd")


class Driven(Engine):
    def __init__(self, model=OPENAI, engine=None, **setup):
        ledger = Ledger(Clock(), Projections())
        ledger.begin(Setup(model=model, **setup), [])
        super().__init__(ledger, Recovery(resend=30, stall=7, freeze=None), **engine or {})
        self.sent = []
        self.dial()

    def dial(self, handshake=True):
        adapter = new_adapter(self.setup, self.ledger)
        self.connect(Connection(adapter, lambda text: text.replace("sk-1", "[key]"), None, None))
        self.take({"type": "session.updated", "setupComplete": {}} if handshake else 0)

    def take(self, *steps):
        """Frames, or seconds to let pass. Returns the frames that it has sent since the last time."""
        for step in steps:
            if isinstance(step, dict):
                self.receive(json.dumps(step).encode())
            else:
                end = self.clock.now + step
                self.advance()
                while self.deadline < end:
                    self.clock.now = max(self.deadline, self.clock.now + 1e-6)
                    self.advance()
                self.clock.now = end
            self.advance()
        frames = self.connection.take_frames() if self.connection else []
        self.sent += (frames := [*map(json.loads, frames)])
        return frames

    def ask(self, text="Hi"):
        id = self.queue(Message("user", text), True)
        self.take(0)
        return id

    def logged(self, kind):
        return [record.event for record in self.ledger.log.fresh if isinstance(record.event, kind)]

    def reply(self, id):
        return self.ledger.conversation.obligations.settled.get(id)

    def drop(self, **next_setup):
        self.disconnect(Ending("closed", None))
        self.ledger.record(ev.SessionConfigured(structs.replace(self.setup, **next_setup)))


def kinds(frames):
    return [frame["type"].rpartition(".")[2] for frame in frames]


def audio_of(frames):
    return b"".join(pybase64.b64decode(frame["audio"]) for frame in frames if "audio" in frame)


# The microphone


@pytest.mark.parametrize(("detection", "ms"), [({}, 1500), ({"silence_duration_ms": 800}, 1800)])
def test_muting_ends_a_detected_turn_with_silence_behind_its_last_batch(detection, ms):
    engine = Driven(engine={"mic_batch_ms": 300}, turn_detection={"type": "server_vad", **detection})
    engine.send_audio(SOUND)
    engine.mute(True)
    engine.mute(True)
    assert audio_of(engine.take(0)) == SOUND + bytes(48 * ms)
    engine.mute(False)
    assert [event.on for event in engine.logged(ev.MicrophoneMuted)] == [True, False]


@pytest.mark.parametrize("detection", [{"type": "server_vad"}, None])
def test_muting_a_caller_who_has_said_nothing_sends_nothing_and_nor_does_unmuting(detection):
    engine = Driven(turn_detection=detection)
    engine.mute(True)
    assert engine.take(0) == []
    engine.send_audio(SOUND)
    engine.mute(False)
    assert (kinds(engine.take(0)), engine.logged(ev.InputQueued)) == (["append"], [])


@pytest.mark.parametrize(("detection", "stands_for_it"), [({"type": "server_vad"}, bytes(len(SOUND))), (None, b"")])
def test_a_muted_microphone_is_silence_only_for_voice_detection(detection, stands_for_it):
    assert Driven(turn_detection=detection).silenced(SOUND) == stands_for_it


def test_a_request_in_the_same_breath_is_refused_with_its_commit():
    engine = Driven(turn_detection=None)
    engine.queue(Commit(), False)
    asked = engine.queue(Request(), True)
    assert engine.take(0) == []
    assert engine.reply(asked).error.code == "input_audio_buffer_commit_empty"


def test_but_not_once_it_has_been_made():
    engine = Driven(turn_detection=None)
    engine.send_audio(SOUND)
    engine.queue(Commit(), False)
    asked = engine.queue(Request(), True)
    engine.take(0, error("input_audio_buffer_commit_empty"))
    assert engine.reply(asked) is None


def test_a_converters_last_samples_go_ahead_of_the_commit():
    engine = Driven(turn_detection=None)
    engine.connection.to_wire = Lagging()
    engine.send_audio(SOUND)
    engine.queue(Commit(), False)
    assert (kinds(frames := engine.take(0)), audio_of(frames)) == (["append", "append", "commit"], SOUND)


def test_a_commit_from_before_a_crash_goes_ahead_of_new_audio():
    engine = Driven(turn_detection=None)
    ids = [engine.queue(content, False) for content in (Commit(), Message("user", "Hi"), Clear())]
    assert [*Engine(engine.ledger, engine.recovery).microphone.queue] == ids[::2]


def test_audio_that_was_cleared_is_not_sent_again():
    engine = Driven()
    engine.send_audio(SOUND)
    engine.queue(Clear(), False)
    engine.take(0)
    engine.drop()
    assert engine.logged(ev.SpeechResent) == []


@pytest.mark.parametrize(("frames", "resent"), [([], True), ([WORDS], False), ([AUDIO], False)])
def test_a_turn_with_some_words_is_sent_again_unless_its_reply_has_begun(frames, resent):
    engine = Driven()
    engine.send_audio(SOUND)
    engine.take(*SPOKEN, transcript("delta", delta="Hi"), created(), *frames)
    engine.drop()
    assert bool(engine.logged(ev.SpeechResent)) == resent


def test_audio_behind_a_refused_commit_is_sent_again_without_it():
    engine = Driven(turn_detection=None)
    engine.send_audio(SOUND)
    commit = engine.queue(Commit(), False)
    engine.take(0, error("odd", event_id=commit))
    engine.drop()
    assert engine.logged(ev.SpeechResent) == [ev.SpeechResent(200)]


def test_audio_that_the_provider_cannot_take_yet_is_kept():
    engine = Driven(XAI, turn_detection=None)
    engine.ask()
    engine.send_audio(SOUND)
    assert engine.take(0) == []
    assert audio_of(engine.take(created(), done())) == SOUND


@pytest.mark.parametrize("trouble", ["congestion", "an outage", "a handshake"])
def test_video_is_dropped_and_not_queued_in(trouble):
    engine = Driven(GEMINI)
    if trouble == "congestion":
        engine.connection.set_congested(True)
    else:
        engine.drop()
    if trouble == "a handshake":
        engine.dial(handshake=False)
    engine.send_video(b"\0", "image/png")
    assert engine.take(0) == []


# Sends


def test_only_so_many_sends_wait(monkeypatch):
    monkeypatch.setattr(limits, "QUEUED_SENDS", 2)
    (engine := Driven()).ask()
    engine.queue(Message("user", "Ho"), False)
    with pytest.raises(LimitError, match="was not queued"):
        engine.queue(Message("user", "Ha"), False)


def test_what_a_fallback_cannot_take_is_refused_and_holds_up_nothing():
    engine = Driven()
    engine.drop(model="compatible:local")
    picture = engine.queue(Message("user", "Look", (engine.store_image(b"a", "image/png"),)), True)
    marks = [engine.queue(mark, False) for mark in (Commit(), Clear())]
    engine.send_audio(SOUND)
    engine.dial()
    assert [(event.id, event.error.code) for event in engine.logged(ev.InputRejected)] == [
        (id, "unsupported") for id in (picture, *marks)
    ]
    assert audio_of(engine.sent) == SOUND


def test_a_result_that_has_gone_is_left_for_the_next_agent_to_answer():
    (engine := Driven()).take(done(output=[CALL]), created("s"))
    engine.finish_call("c", "ok", 1)
    engine.update(structs.replace(engine.setup, voice="cedar"))
    engine.take(0)
    assert kinds(engine.sent) == ["update", "create"]
    engine.sent.clear()
    engine.take(done("s"))
    assert (engine.sent, engine.connection.rollover.latest) == ([], 15)


@pytest.mark.parametrize("voice", [None, "cedar"])
def test_a_result_does_not_overtake_a_handoff_that_waits_for_a_tools_words(voice):
    (engine := Driven()).take(done(output=[CALL]))
    engine.queue(Request(words="One moment", during="c"), True)
    engine.take(0, created("s"))
    engine.update(structs.replace(engine.setup, instructions="Be brief.", voice=voice))
    engine.finish_call("c", "ok", 1)
    assert engine.take(0) == []
    frames = [frame["type"] for frame in engine.take(done("s"))]
    assert frames == ([] if voice else ["session.update", "conversation.item.create", "response.create"])


def test_the_result_of_a_broken_call_does_not_wait_for_a_handoff():
    (engine := Driven()).take(created())
    engine.update(structs.replace(engine.setup, voice="cedar"))
    [frame] = engine.take(of_response("output_item.done", item=CALL | {"arguments": "{"}))
    assert frame["item"]["call_id"] == "c"


def test_a_message_waits_until_words_that_must_be_heard_have_been():
    (engine := Driven()).queue(Request(words="Hi", interruptible=False), True)
    engine.take(0, created(), AUDIO, done())
    engine.queue(Message("user", "Ho"), False)
    assert (engine.take(0.1), kinds(engine.take(0.2))) == ([], ["create"])


def test_the_commit_of_a_turn_goes_ahead_of_a_handoff_that_was_asked_for_during_it():
    (engine := Driven(turn_detection=None)).send_audio(SOUND)
    engine.update(structs.replace(engine.setup, voice="cedar"))
    engine.queue(Commit(), False)
    engine.send_audio(SOUND)
    assert kinds(engine.take(0)) == ["append", "commit", "append"]


# Frames


def test_an_unreadable_frame_is_logged_by_its_start_and_spoils_a_call():
    engine = Driven()
    engine.take(of_response("output_item.added", item=CALL | {"arguments": ""}))
    engine.receive(b"\xffsk-1" + b"x" * 200)
    engine.take(of_response("output_item.done", item=CALL | {"arguments": ""}))
    [skipped], [rejected] = engine.logged(ev.FrameSkipped), engine.logged(ev.CallRejected)
    assert skipped.error.message.endswith(f" in '\ufffd[key]{'x' * 114}'")
    assert rejected.error.code == "malformed_frame"


def test_the_error_of_a_hosted_call_is_redacted():
    engine = Driven()
    engine.take(done(output=[MCP | {"error": {"message": "Bad key sk-1."}}]))
    assert engine.logged(ev.ToolFinished)[0].output == {"error": "Bad key [key]."}


def test_a_broken_call_is_answered_once_more_by_its_id():
    engine = Driven()
    engine.take(done(output=[CALL | {"arguments": "{"}]))
    assert [*engine.ledger.conversation.causes()] == ["c"]


def test_and_only_once_in_a_row():
    engine = Driven()
    for id in "ab":
        engine.take(done(id, output=[CALL | {"arguments": "{", "call_id": id}]))
    assert len(engine.logged(ev.ReplyWanted)) == 1


@pytest.mark.parametrize(("reason", "cuts"), [("hangup", [ev.PlaybackCut("r", 1000, 0)]), ("closed", [])])
def test_a_caller_who_hangs_up_hears_no_more_of_what_the_provider_plays(reason, cuts):
    engine = Driven(call_id="rtc_1")
    engine.take(WORDS, {"type": "output_audio_buffer.started", "response_id": "r"}, done(), 1)
    engine.end(ev.SessionEnded(reason), had_listener=True)
    assert engine.logged(ev.PlaybackCut) == cuts


@pytest.mark.parametrize("had_listener", [True, False])
def test_a_handover_cuts_audio_only_if_somebody_was_listening(had_listener):
    (engine := Driven()).take(AUDIO, done())
    engine.suspend(had_listener=had_listener)
    assert len(engine.logged(ev.PlaybackCut)) == had_listener


def test_words_that_had_to_be_heard_count_as_unheard_after_a_crash():
    engine = Driven()
    engine.queue(Request(words="Hi", interruptible=False), True)
    engine.take(0, created(), AUDIO)
    engine.take_over()
    assert engine.logged(ev.PlaybackCut) == [ev.PlaybackCut("r", 0, 0)]


def test_text_is_cut_by_time_where_the_app_gives_no_characters():
    (engine := Driven(output="text")).take(of_response("output_text.delta", delta="x" * 40))
    engine.interrupt(played_ms=1000)
    assert engine.logged(ev.PlaybackCut) == [ev.PlaybackCut("r", 1000, 0, 15)]


# Guardrails


def test_a_response_that_is_blocked_after_its_end_is_cut_if_it_is_still_playing():
    (engine := Driven()).take(AUDIO, done())
    engine.record(ev.Blocked("r", ODD))
    assert engine.logged(ev.PlaybackCut) == [ev.PlaybackCut("r", 0, 200)]


def test_a_call_that_a_blocked_response_goes_on_to_make_settles_as_blocked():
    (engine := Driven()).take(WORDS)
    engine.record(ev.Blocked("r", ODD))
    engine.take(of_response("output_item.done", item=CALL))
    engine.finish_call("c", "blocked", {})
    assert (engine.reply("c").status, engine.reply("c").error.code) == ("blocked", "call_blocked")


@pytest.mark.parametrize("has_joined", [True, False])
def test_a_handshake_is_begun_again_only_if_its_seed_has_what_was_blocked(has_joined):
    engine = Driven()
    id = engine.queue(Message("user", "Hi"), False)
    engine.take(*[0, ECHO] * has_joined)
    engine.drop()
    engine.dial(handshake=False)
    engine.record(ev.Blocked(id, ODD))
    assert engine.connection.ending == (Ending("rollover", None) if has_joined else None)


# Stalls


@pytest.mark.parametrize(
    ("setup", "frames", "status"),
    [
        ({}, [AUDIO], "incomplete"),
        ({}, [WORDS], None),
        ({"output": "text"}, [WORDS], "incomplete"),
        ({"output": "text"}, [], None),
        ({"call_id": "rtc_1"}, [WORDS], "incomplete"),
    ],
)
def test_a_stalled_response_is_ended_only_if_the_caller_has_had_some_of_it(setup, frames, status):
    (engine := Driven(**setup)).ask()
    engine.take(created(), *frames)
    engine.ask()
    sent = engine.take(7.3)
    assert engine.connection.ending[:2] == (
        "read_failed",
        Problem("stalled", "a question waited behind 7 s with no progress"),
    )
    assert [event.status for event in engine.logged(ev.ResponseEnded)] == [status] * bool(status)
    assert kinds(sent) == ["cancel"] * ("call_id" in setup)


def test_a_question_has_half_that_time_however_long_the_response_has_stalled():
    (engine := Driven()).ask()
    engine.take(created(), 20)
    engine.ask()
    engine.take(2)
    engine.ask()
    engine.take(1.4)
    assert engine.connection.ending is None
    engine.take(0.2)
    assert engine.connection.ending.error.code == "stalled"


@pytest.mark.parametrize(
    ("frame", "times_out"),
    [(WORDS, False), (AUDIO, False), (error("odd", param="item"), True), ({"type": "rate_limits.updated"}, True)],
)
def test_only_progress_puts_off_the_reply_timeout(frame, times_out):
    asked = (engine := Driven(engine={"reply_timeout": 5})).ask()
    engine.take(created(), 4, frame, 4)
    assert (engine.reply(asked) is not None) == times_out


def test_noise_that_starts_no_turn_does_not_put_off_the_reply_timeout():
    asked = (engine := Driven(engine={"reply_timeout": 5})).ask()
    for _ in range(6):
        engine.send_audio(SOUND)
        engine.take(1)
    assert engine.reply(asked).status == "timed_out"
    assert engine.logged(ev.RequestLapsed) == []


# The app's own audio


def given(engine, ms=0, **request):
    engine.director.given.offer(id := engine.queue(Request(words="Hi", given=True, **request), True))
    engine.director.given.add(id, bytes(48 * ms))
    return id


@pytest.mark.parametrize("ms", [0, 1000])
def test_a_source_that_gives_nothing_for_ten_seconds_has_stalled(ms):
    (engine := Driven()).take(3)
    id = given(engine, ms)
    engine.take(ms / 1000 + 9.9)
    assert engine.reply(id) is None
    engine.take(0.2)
    assert (engine.reply(id).status, engine.reply(id).error.code) == ("failed", "audio_stalled")


def test_a_source_that_fails_before_any_audio_fails_at_once():
    id = given(engine := Driven())
    engine.director.given.finish(id, ODD)
    engine.take(0)
    assert (engine.reply(id).status, engine.reply(id).error) == ("failed", ODD)


def test_a_long_source_is_read_and_played_some_seconds_ahead():
    id = given(engine := Driven(), 25_000)
    source = engine.director.given
    for step, ahead_until in ((0, 10), (5.1, 15)):
        engine.take(step)
        assert (round(engine.speaker.playback.ends_at()), round(engine.deadline)) == (ahead_until, ahead_until - 5)
    assert [source.wants_more(each) for each in (id, "unknown")] == [False, False]
    engine.take(10.1)
    assert source.wants_more(id)


def test_a_message_waits_behind_given_audio_that_is_playing():
    given(engine := Driven(), 1000)
    engine.take(0)
    engine.ask()
    assert kinds(engine.sent) == ["update"]


@pytest.mark.parametrize(("seconds", "dropped"), [(0.5, False), (1, True)])
def test_filler_that_is_unspoken_a_second_later_is_dropped_when_its_tool_ends(seconds, dropped):
    (engine := Driven()).take(of_response("output_item.done", item=CALL))
    id = engine.queue(Request(words="Hold on", during="c"), True)
    engine.take(seconds)
    engine.finish_call("c", "ok", 1)
    assert (engine.reply(id) is not None) == dropped


def test_filler_that_a_blocked_model_cannot_say_is_dropped_after_a_second():
    engine = Driven("gemini:gemini-3.1-flash-live-preview")
    engine.take({"toolCall": {"functionCalls": [{"id": "c", "name": "f"}]}})
    id = engine.queue(Request(words="Hold on", during="c"), True)
    engine.take(1.1)
    assert (engine.reply(id).error.code, engine.ledger.log.fresh[-1].at) == ("filler_too_late", 1)


def test_given_audio_waits_a_while_for_a_caller_who_is_speaking():
    (engine := Driven()).take(speech("speech_started"))
    id = given(engine, 100)
    engine.director.given.finish(id)
    engine.take(6)
    [started] = [record for record in engine.ledger.log.fresh if isinstance(record.event, ev.ResponseStarted)]
    assert (started.at, engine.reply(id).status, engine.ledger.connections.proven) == (5, "answered", False)
    assert id not in engine.ledger.outbox.waiting


def test_given_audio_ends_at_a_cut_and_takes_no_more_from_its_source():
    id = given(engine := Driven(), 1000)
    engine.take(0.5)
    engine.interrupt()
    engine.take(0)
    engine.director.given.add(id, SOUND)
    engine.director.given.finish(id)
    assert [event.status for event in engine.logged(ev.ResponseEnded)] == ["interrupted"]
    assert engine.director.given.sources == {}


def test_words_that_a_player_never_reports_are_cut_ten_seconds_after_their_end():
    engine = Driven(engine={"reply_timeout": 5})
    engine.played("earlier", 0)
    id = engine.queue(Request(words="Hi", interruptible=False), True)
    engine.take(0, created(), AUDIO, done(), 20)
    [cut] = [record for record in engine.ledger.log.fresh if isinstance(record.event, ev.PlaybackCut)]
    assert (cut.at, engine.reply(id).status) == (pytest.approx(10.2), "interrupted")


def test_filler_waits_for_a_model_that_is_only_busy():
    (engine := Driven()).take(of_response("output_item.done", item=CALL))
    id = engine.queue(Request(words="Hold on", during="c"), True)
    engine.take(2)
    assert engine.reply(id) is None


def test_a_handshake_that_was_ended_is_neither_written_nor_read():
    engine = Driven()
    engine.drop()
    engine.connect(connection := Connection(new_adapter(engine.setup, engine.ledger), str, None, None))
    connection.leave(Ending("rollover", None))
    assert engine.take({"type": "session.updated"}) == []
    assert len(engine.logged(ev.ConnectionOpened)) == 1
