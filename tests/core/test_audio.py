"""The parts that handle audio, each alone."""

import struct

import pytest
from adapter_support import Lagging

from turnlog.core import limits
from turnlog.core.adapter import RemotePlayback
from turnlog.core.audio import g711
from turnlog.core.audio.loudness import is_loud
from turnlog.core.audio.microphone import Microphone
from turnlog.core.audio.playback import Playback
from turnlog.core.audio.speaker import Speaker
from turnlog.core.log import events as ev
from turnlog.core.log.values import AudioFormat, Clock
from turnlog.core.state.ledger import Ledger
from turnlog.projections.state import Projections

ULAW = AudioFormat("ulaw", 8000)
LOUD_SECOND, QUIET_SECOND = bytes(8000), ULAW.silence(8000)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("peak", "given"), [(511, ()), (300, (300,))])
def test_sound_is_a_sample_past_the_peak_on_either_side(sign, peak, given):
    quiet, loud = (struct.pack("<3h", 0, sign * level, 0) for level in (peak, peak + 2))
    assert (is_loud(quiet, "pcm16", *given), is_loud(loud, "pcm16", *given)) == (False, True)


@pytest.mark.parametrize(("data", "loud"), [(struct.pack("<h", -514), True), (struct.pack("<hb", 400, 1), False)])
def test_one_sample_decides_and_half_of_one_does_not(data, loud):
    assert is_loud(data, "pcm16") == is_loud(data, "pcm16", 450) == loud


@pytest.mark.parametrize(("encoding", "quietest", "loudest"), [("ulaw", 0, 32124), ("alaw", 8, 32256)])
def test_g711_is_loud_by_its_levels(encoding, quietest, loudest):
    levels = g711.levels(encoding)
    assert (min(levels), min(map(abs, levels)), max(levels)) == (-loudest, quietest, loudest)
    peak = abs(levels[0x55 if encoding == "alaw" else 0x70])
    assert [is_loud(bytes([code]), encoding, peak) for code in range(256)] == [abs(level) > peak for level in levels]


# The microphone


def test_a_batch_that_does_not_fill_goes_after_twice_its_length():
    microphone = Microphone(ULAW, batch_ms=100)
    assert microphone.gather(b"a", now=1) == b""
    assert microphone.deadline == 1.2
    microphone.check_batch(1.2)
    assert [*microphone.queue] == [b"a"]


def test_the_alarm_for_a_batch_stays_put_while_batches_fill():
    microphone = Microphone(ULAW, batch_ms=100)
    assert [len(microphone.gather(bytes(400), now)) for now in (0, 0.05, 0.1)] == [0, 800, 0]
    assert microphone.deadline == 0.2
    microphone.check_batch(0.2)
    assert (microphone.deadline, microphone.size) == (pytest.approx(0.3), 0)


def test_a_commit_goes_behind_the_batch_and_leaves_no_news():
    microphone = Microphone(ULAW, batch_ms=100)
    microphone.gather(b"a", now=0)
    microphone.has_news = True
    microphone.mark("c")
    assert ([*microphone.queue], microphone.has_news) == ([b"a", "c"], False)


def test_in_an_outage_a_long_pause_is_shortened_and_counted():
    microphone = Microphone(ULAW, batch_ms=0)
    for second in (LOUD_SECOND, *[QUIET_SECOND] * 5, LOUD_SECOND):
        microphone.add_in_outage(second)
    assert (microphone.size, microphone.lost_bytes) == (4 * 8000, 3 * 8000)


def test_the_oldest_audio_of_an_outage_goes_and_its_commits_stay():
    microphone = Microphone(ULAW, batch_ms=0)
    for id in "ab":
        microphone.add_in_outage(LOUD_SECOND)
        microphone.mark(id)
    for _ in range(11):
        microphone.add_in_outage(LOUD_SECOND)
    assert [*microphone.queue][:3] == ["a", "b", LOUD_SECOND[:4000]]
    assert (microphone.size, microphone.lost_bytes) == (10 * 8000, 3 * 8000)


# Playback


def playing(*pieces, open=()):
    playback = Playback(clock := Clock(), open)
    for id, ms in pieces:
        playback.add(id, ms)
    return playback, clock


def heard(playback):
    return {cut.response_id: cut.heard_ms for cut in playback.unheard()}


@pytest.mark.parametrize(
    ("report", "unheard"),
    [
        (("a", 100), {"a": 100, "b": 0}),
        (("a", 101), {"a": 101}),
        (("b", 50), {"a": 100, "b": 50}),
        (("unknown", 50), {"a": 0, "b": 0}),
    ],
)
def test_a_report_covers_all_that_was_played_before_it(report, unheard):
    playback, _ = playing(("a", 100), ("b", 100), ("a", 100))
    playback.report(*report)
    assert heard(playback) == unheard


@pytest.mark.parametrize(("open", "cuts"), [((), ["b"]), (("a",), ["a", "b"])])
def test_a_response_that_a_report_has_passed_is_cut_only_if_it_is_open(open, cuts):
    playback, _ = playing(("a", 100), ("b", 100), open=open)
    playback.report("b", 50)
    assert [cut.response_id for cut in playback.cut((), None)] == cuts


def test_short_gaps_add_up_to_a_break_from_where_a_response_went_on():
    playback, clock = playing(("a", 100), ("b", 100), ("a", 100))
    breaks = []
    for _ in range(3):
        clock.now = playback.ends_at() + 0.1
        breaks.append(playback.has_broken_off("a"))
        playback.add("a", 100)
    assert breaks == [False, False, True]
    assert not playback.has_broken_off("unknown")


@pytest.mark.parametrize(("b_comes_at", "is_a_break"), [(0.3, True), (0.4, False)])
def test_so_do_those_of_the_response_that_it_was_queued_behind(b_comes_at, is_a_break):
    playback, clock = playing(("a", 100), open=("a",))
    for clock.now, id in ((0.25, "a"), (b_comes_at, "b")):
        playback.add(id, 100)
    clock.now = playback.ends_at() + 0.15
    assert playback.has_broken_off("b") == is_a_break


@pytest.mark.parametrize(("played_ms", "heard_ms"), [(None, 1500), (700, 700)])
def test_audio_that_the_provider_plays_is_cut_by_the_clock_or_the_apps_word(played_ms, heard_ms):
    playback, clock = playing()
    playback.remote["a"], clock.now = 1, 2.5
    assert playback.position("a") == ev.PlaybackCut("a", 1500, 0)
    assert playback.cut(["a"], played_ms) == [ev.PlaybackCut("a", heard_ms, 0)]


def test_the_apps_word_cuts_the_last_response_though_the_clock_is_past_it():
    playback, clock = playing(("a", 100), ("b", 100))
    clock.now = 1
    assert playback.cut((), 50) == [ev.PlaybackCut("b", 50, 100)]


def test_the_apps_word_is_on_the_first_response_and_none_of_the_next_was_heard():
    playback, _ = playing(("a", 100), ("b", 100))
    assert playback.cut((), 50) == [ev.PlaybackCut("a", 50, 100), ev.PlaybackCut("b", 0, 100)]


def test_playback_is_over_once_it_is_reported_whatever_the_clock_says():
    playback, _ = playing(("a", 100))
    assert playback.finishes_at(()) == 0.1
    playback.report("a", 100)
    assert playback.finishes_at(()) is None


def test_only_so_many_responses_wait_to_be_played():
    playback, _ = playing(*((str(number), 100) for number in range(limits.UNPLAYED_RESPONSES + 1)))
    assert next(iter(heard(playback))) == "1"


# The speaker


def speaking(*events):
    ledger = Ledger(Clock(), Projections())
    for event in events:
        ledger.record(event)
    ledger.log.fresh.clear()
    return Speaker(ledger, ULAW, hold_audio=False), ledger


def logged(ledger):
    return [record.event for record in ledger.log.fresh]


def test_a_converters_last_samples_go_to_the_response_that_they_are_of():
    speaker, _ = speaking(ev.ResponseStarted("a"), ev.ResponseStarted("b"))
    speaker.converter = Lagging()
    for id, data in (("a", b"12"), ("a", b"34"), ("b", b"56")):
        speaker.add(id, data)
    speaker.end("a")
    speaker.end("b")
    chunks = [(chunk.response_id, chunk.data) for chunk in speaker.chunks]
    assert chunks == [("a", b"1"), ("a", b"23"), ("a", b"4"), ("b", b"5"), ("b", b"6")]


def test_audio_of_no_open_response_or_of_no_length_is_passed_over():
    speaker, ledger = speaking(ev.ResponseStarted("a"))
    speaker.add("unknown", b"1")
    speaker.add("a", b"")
    assert speaker.chunks == logged(ledger) == []


def test_the_provider_plays_a_response_from_its_word_to_its_word():
    speaker, ledger = speaking(ev.ResponseStarted("a"))
    speaker.play_remotely(RemotePlayback("a", "started"))
    assert speaker.has_audio_of("a")
    speaker.play_remotely(RemotePlayback("", "drained"))
    assert not speaker.has_audio_of("a")
    assert logged(ledger) == [ev.AudioBegan("a")]


@pytest.mark.parametrize(
    ("heard_chars", "cuts"),
    [
        (15, [("a", 1000, 15), ("b", 0, 0)]),
        (30, [("b", 0, 0)]),
        (34, [("b", 200, 3)]),
        (None, [("b", 400, 6)]),
    ],
)
def test_text_that_the_app_speaks_is_cut_across_the_responses_of_its_reply(heard_chars, cuts):
    speaker, ledger = speaking(
        *(ev.ResponseStarted("a"), ev.TextGenerated("a", "x" * 30), ev.CallAssembled("a", "c", "f", {})),
        *(ev.ResponseEnded("a", "completed"), ev.ResponseStarted("b", ("c",)), ev.TextGenerated("b", "y" * 6)),
    )
    speaker.cut_text(heard_chars)
    assert logged(ledger) == [ev.PlaybackCut(id, ms, 0, chars) for id, ms, chars in cuts]
    ledger.log.fresh.clear()
    speaker.cut_text(None)
    assert logged(ledger) == []


def test_held_audio_is_released_only_by_its_own_verdict():
    _, ledger = speaking(ev.HeldForCheck("a"), ev.ResponseStarted("a"))
    speaker = Speaker(ledger, ULAW, hold_audio=True)
    speaker.add("a", b"1")
    speaker.release()
    assert speaker.chunks == []
    ledger.record(ev.Released("a"))
    speaker.release()
    assert [chunk.data for chunk in speaker.chunks] == [b"1"]
