"""Tells sound from silence. It runs on every frame, so it works on whole buffers and never loops over samples."""

import functools
from collections.abc import Iterable

from turnlog.core.audio import g711

SPEECH_PEAK = 511  # about -36 dBFS: over a phone line's noise, and under a quiet voice
_DOUBLINGS = [((SPEECH_PEAK + 1) << step) - 1 for step in range(6)]


@functools.cache
def _quiet_codes(encoding: str, peak: int) -> bytes:
    """For PCM, the high bytes that a sample within the peak can have."""
    if encoding == "pcm16":
        return bytes(high & 0xFF for high in range(-peak >> 8, (peak >> 8) + 1))
    return bytes(code for code, level in enumerate(g711.levels(encoding)) if abs(level) <= peak)


def is_loud(data: bytes, encoding: str, peak: int = SPEECH_PEAK) -> bool:
    if encoding != "pcm16":
        return bool(data.translate(None, _quiet_codes(encoding, peak)))
    if data[1::2].translate(None, _quiet_codes(encoding, peak)):
        return True
    if peak & 0xFF == 0xFF or data.count(0) == len(data):
        return False
    samples = memoryview(data)[: len(data) & ~1].cast("h")
    return max(samples, default=0) > peak or min(samples, default=0) < -peak


def levels_of(pieces: Iterable[bytes], encoding: str) -> set[int]:
    """In steps of 6 dB, with 0 for quiet."""
    return {sum(is_loud(piece, encoding, peak) for peak in _DOUBLINGS) for piece in pieces}


def is_steady(levels: set[int]) -> bool:
    """Whether it is all noise, or all quiet: no piece is some 10 dB louder than another."""
    return len(levels) < 2 or (min(levels) > 0 and max(levels) - min(levels) < 2)
