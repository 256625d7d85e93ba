"""Conversion between audio formats. The references are `audioop` for G.711, and sine waves worked out here."""

import itertools
import sys
import warnings

import numpy as np
import pytest

import turnlog
from turnlog import AudioFormat
from turnlog._transport.resample import Resampler
from turnlog.simulation.serve import serve
from turnlog.simulation.world.call import Call

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    import audioop

pytestmark = pytest.mark.anyio

ULAW, ALAW = AudioFormat("ulaw", 8000), AudioFormat("alaw", 8000)
PEAK = 10000
EVERY_SAMPLE = np.arange(-32768, 32768)


def pcm(rate):
    return AudioFormat("pcm16", rate)


PAIRS = [
    (ULAW, pcm(16000)),
    (ALAW, pcm(16000)),
    (pcm(24000), ULAW),
    (pcm(24000), ALAW),
    (pcm(48000), pcm(24000)),
    (pcm(24000), pcm(44100)),
    (pcm(11025), pcm(24000)),
    (pcm(192000), pcm(16000)),
]
each_pair = pytest.mark.parametrize(("source", "target"), PAIRS, ids=str)
each_law = pytest.mark.parametrize("law", [ULAW, ALAW], ids=str)


def encoded(samples, format):
    data = np.rint(samples).astype(np.int16)
    if format.encoding == "pcm16":
        return data.astype("<i2").tobytes()
    return getattr(audioop, f"lin2{format.encoding}")(data.tobytes(), 2)


def decoded(data, format):
    if format.encoding == "pcm16":
        return np.frombuffer(data, "<i2").astype(float)
    return np.frombuffer(getattr(audioop, f"{format.encoding}2lin")(data, 2), np.int16).astype(float)


def sine(hz, rate, seconds=1.0):
    return PEAK * np.sin(2 * np.pi * hz * np.arange(round(rate * seconds)) / rate)


def converted(data, source, target):
    resampler = Resampler(source, target)
    return resampler.convert(data) + resampler.flush()


def through(samples, source, target):
    return decoded(converted(encoded(samples, source), source, target), target)


def most_held_ms(source, target):
    resampler, frame = Resampler(source, target), encoded(sine(440, source.rate, 0.02), source)
    gaps = [len(frame) / source.bytes_per_ms - len(resampler.convert(frame)) / target.bytes_per_ms for _ in range(500)]
    return max(itertools.accumulate(gaps))


def decibels(samples):
    """Relative to `sine`, and leaving out the filter's ringing at either end."""
    return 20 * np.log10(np.sqrt(2 * np.mean(samples[200:-200] ** 2)) / PEAK + 1e-9)


@each_pair
@pytest.mark.parametrize("hz", [220, 997, 2500])
def test_a_tone_keeps_its_length_level_pitch_and_timing(source, target, hz):
    heard = through(sine(hz, source.rate), source, target)

    assert len(heard) == target.rate
    assert decibels(heard) == pytest.approx(0, abs=0.2)
    assert np.argmax(abs(np.fft.rfft(heard))) == hz  # over one second, each bin is 1 Hz
    assert decibels(heard - sine(hz, target.rate)) < (-30 if {source, target} & {ULAW, ALAW} else -60)


@pytest.mark.parametrize(("source", "target", "held_ms"), [(ULAW, pcm(16000), 60), (pcm(24000), ULAW, 40)], ids=str)
def test_the_cost_to_a_phone_call_is_as_documented(source, target, held_ms):
    assert most_held_ms(source, target) == pytest.approx(held_ms, abs=5)
    assert decibels(through(sine(3400, source.rate), source, target)) == pytest.approx(-8, abs=0.5)


@pytest.mark.parametrize("hz", [4200, 7000, 11000])
def test_what_is_too_high_for_a_phone_does_not_fold_back(hz):
    assert decibels(through(sine(hz, 24000), pcm(24000), pcm(8000))) < -60


@each_pair
def test_where_chunks_end_makes_no_difference(source, target):
    data = encoded(sine(440, source.rate, 0.5), source)
    resampler, start, pieces = Resampler(source, target), 0, []
    for size in itertools.cycle([1, 0, 7, 1, 1, 160, 333, 2, 1001]):
        pieces.append(resampler.convert(data[start : start + size]))
        if (start := start + size) >= len(data):
            break

    assert b"".join([*pieces, resampler.flush()]) == converted(data, source, target)
    assert target.encoding != "pcm16" or all(len(piece) % 2 == 0 for piece in pieces)


@each_pair
def test_little_is_kept_back(source, target):
    assert most_held_ms(source, target) < 70


@each_pair
def test_nothing_carries_over_a_flush(source, target):
    data = encoded(sine(440, source.rate, 0.1), source)
    resampler = Resampler(source, target)
    resampler.convert(data[:-1])  # for PCM, it ends inside a sample
    resampler.flush()

    assert resampler.flush() == b""
    assert resampler.convert(data) + resampler.flush() == converted(data, source, target)


@pytest.mark.parametrize(("source", "target"), [pair for pair in PAIRS if pair[0] != ALAW], ids=str)
def test_silence_stays_silence(source, target):
    """A-law has no code for zero, so it cannot be the source."""
    silence = converted(encoded(np.zeros(source.rate), source), source, target)
    assert silence == encoded(np.zeros(target.rate), target)


def test_overshoot_is_clipped_and_does_not_wrap_round():
    step = np.repeat([-32768, 32767], 2400)
    heard = through(step, pcm(24000), pcm(48000))
    assert heard[100:4795].max() < -20000
    assert heard[4805:-100].min() > 20000


@each_law
def test_every_code_decodes_as_the_reference_does(law):
    codes = bytes(range(256))
    assert np.array_equal(decoded(converted(codes, law, pcm(8000)), pcm(8000)), decoded(codes, law))


@each_law
def test_every_sample_encodes_at_least_as_closely_as_the_reference_does(law):
    """The reference drops low bits first and splits segments by their edges, so it can pick the next code along."""
    ours, reference = through(EVERY_SAMPLE, pcm(8000), law), decoded(encoded(EVERY_SAMPLE, law), law)
    levels = np.unique(reference)

    assert np.all(abs(ours - EVERY_SAMPLE) <= abs(reference - EVERY_SAMPLE))
    assert abs(np.searchsorted(levels, ours) - np.searchsorted(levels, reference)).max() <= 1


@pytest.mark.parametrize("format", [ULAW, ALAW, pcm(44100)], ids=str)
async def test_a_reply_from_gemini_arrives_whole_in_the_apps_format(format):
    async with (
        serve("gemini") as served,
        turnlog.connect(served.model, url=served.url, api_key="test", audio_format=format) as session,
    ):
        speech = session.audio()
        await session.send("Hi")
        await session.wait_for_reply()
    heard = decoded(b"".join([chunk.data async for chunk in speech]), format)

    assert len(heard) == format.rate * 0.6  # three words, each 200 ms of a 200 Hz hum
    assert np.argmax(abs(np.fft.rfft(heard))) == 200 * 0.6
    assert session.history[-1].audio_ms == 600


def test_a_very_short_reply_does_not_leak_into_the_next():
    with Call("gemini", audio_format="ulaw") as call:
        for ms in (10, 200):
            call.send("Hi")
            call.provider.begin()
            call.provider.say("Hm", ms)
            call.heal()
        assert [entry.audio_ms for entry in call.session.history if entry.kind == "assistant"] == [10, 200]


async def test_without_the_extra_only_a_conversion_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "soxr", None)
    monkeypatch.setitem(sys.modules, "numpy", None)
    monkeypatch.delitem(sys.modules, "turnlog._transport.resample")

    async with serve("gemini") as served:
        with pytest.raises(turnlog.UnsupportedError, match=r"ulaw at 8000 Hz.*pip install 'turnlog\[resample\]'"):
            async with turnlog.connect(served.model, url=served.url, api_key="test", audio_format="ulaw"):
                pass
        async with turnlog.connect(served.model, url=served.url, api_key="test") as session:
            assert session.output_format == pcm(24000)
