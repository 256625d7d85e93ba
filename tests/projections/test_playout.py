"""The log says when the caller heard what. The witness is the audio that the app was given, played back to back."""

import pytest
from support import PROVIDERS
from written_call import WrittenCall

import turnlog
from turnlog.core.log import events as ev
from turnlog.projections import spans as sp
from turnlog.projections.steering import controls
from turnlog.projections.timeline import Timeline
from turnlog.simulation import Call
from turnlog.simulation.explore.search import play_seed
from turnlog.simulation.findings import script as do


def heard(call):
    played, quiet_at = [], 0
    for at, chunk in zip(call.app.chunk_times, call.app.chunks, strict=True):
        if not chunk.clear:
            start = max(at, quiet_at)
            quiet_at = start + len(chunk.data) / call.session.output_format.bytes_per_ms / 1000
            played.append((start, quiet_at))
        elif not chunk.data:
            played, quiet_at = [(start, min(end, at)) for start, end in played if start < at], at
    return played


def playback(log):
    timeline = Timeline()
    for record in turnlog.replay(log).records():
        timeline.add(record)
    return [(span.start, span.end, span.status) for span in sp.only(sp.Playback, timeline.finish())]


def overlap(stretches, others):
    return sum(max(0, min(end, to) - max(start, since)) for start, end in stretches for since, to in others)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_no_silence_has_sound_in_it_and_no_wait_for_a_first_sound_is_left_out(provider):
    judged = 0
    for number in range(80):
        call = play_seed(provider, f"1.{number}").call
        app, played = call.app, heard(call)
        if app.process or app.played or any(app.interruptions.values()) or not played:
            continue  # the listener has kept no steady pace
        silences = [(each.start, each.start + each.seconds) for each in turnlog.replay(call.session.log).silences]
        assert all(overlap([each], played) < 0.25 for each in silences), number  # a shorter break is not logged
        has_speech = any(isinstance(record.event, ev.SpeechStarted) for record in app.records)
        firsts = {chunk.response_id: at for at, chunk in zip(app.chunk_times[::-1], app.chunks[::-1], strict=True)}
        for wait in (wait for wait in app.waits if wait.to and wait.reply and not has_speech):
            if at := min((firsts[id] for id in wait.reply.response_ids if id in firsts), default=None):
                assert at - wait.at - overlap([(wait.at, at)], silences + played) < 0.25, number
        judged += bool(silences)
    assert judged > 10


def test_audio_that_comes_behind_a_stream_of_the_apps_is_heard_after_all_of_that():
    call = WrittenCall()
    given, said = (call.model_begins(call.user_types("Hi"), text, after=0) for text in ("One two three", "Four"))
    for id in (said, given):
        call.model_ends(id, "in_1")
    assert playback(call.log) == [(0.3, 1.2, ""), (1.2, 1.5, "")]


def test_a_cut_falls_in_the_piece_that_the_listener_had_reached():
    call = WrittenCall()
    id = call.model_begins(call.user_types("Hi"), "One", after=0)
    call.add(1.9, ev.AudioResumed(id, 300), 2, ev.AudioResumed(id, 600), ev.PlaybackCut(id, 400, 900))
    assert playback(call.log) == [(0.3, 0.6, ""), (2.3, 2.4, "cut"), (4.3, 4.3, "cut")]


def test_a_response_that_was_cut_before_its_first_audio_is_never_sound():
    with Call("gemini") as call:
        call.send()
        do.play(call, "begin think")
        call.interrupt()
        do.play(call, "say finish")
    assert any(isinstance(record.event, ev.AudioBegan) for record in call.app.records)
    assert (playback(call.session.log), turnlog.replay(call.session.log).latency.replies) == ([], ())


def test_a_converters_last_samples_are_no_break():
    with Call("gemini", audio_format="ulaw") as call:
        call.send()
        do.play(call, "begin say")
        call.advance(2)
        call.heal()
        call.advance(2)
    assert playback(call.session.log) == [(0, 0.2, "")]


def test_short_gaps_add_up_to_a_break():
    with Call("openai") as call:
        call.send()
        call.provider.begin()
        for _ in range(5):
            call.provider.say()
            call.advance(0.35)
    assert playback(call.session.log) == [(0, 0.4, ""), (0.7, 1.1, ""), (1.4, 1.6, "")]


def test_words_whose_last_audio_came_after_a_short_gap_and_was_cut_are_not_heard_in_full():
    with Call("openai") as call:
        call.steer.say()
        do.play(call, "begin say")
        call.advance(0.42)
        call.provider.say()
    [said] = controls(turnlog.replay(call.session.log).records())
    assert (said.status, said.heard_in_full) == ("answered", False)


def test_audio_that_is_cut_behind_a_response_of_unknown_length_is_moved_once_that_is_known():
    call = WrittenCall()
    first = call.model_begins(call.user_types("Hello"), after=0)
    call.add(ev.AudioBegan(first), ev.ResponseStarted("behind"), ev.AudioBegan("behind"))
    call.ledger.audio_ms |= {first: 400, "behind": 400}
    call.add(0.7, ev.PlaybackCut("behind", 300, 400), ev.ResponseEnded(first, "completed"))
    assert playback(call.log) == [(0.3, 0.7, ""), (0.7, 1.0, "cut")]
