"""Tells voice from silence. It runs on every frame, so it works on whole buffers and never loops over samples."""

import functools

from turnlog.core import g711
from turnlog.core.values import AudioFormat

_PEAK = 64  # idle frames are zeros, apart from start-up noise that peaks at about 45
_NEAR_ZERO_HIGH_BYTES = b"\x00\xff"
_SILENCE = {"pcm16": b"\0", "ulaw": b"\xff", "alaw": b"\xd5"}


@functools.cache
def _quiet_codes(encoding: str) -> bytes:
    return bytes(code for code, level in enumerate(g711.levels(encoding)) if abs(level) <= _PEAK)


def is_voiced(data: bytes, encoding: str) -> bool:
    if encoding != "pcm16":
        return bool(data.translate(None, _quiet_codes(encoding)))
    if data.count(0) == len(data):
        return False
    if data[1::2].translate(None, _NEAR_ZERO_HIGH_BYTES):
        return True
    samples = memoryview(data)[: len(data) & ~1].cast("h")
    return max(samples, default=0) > _PEAK or min(samples, default=0) < -_PEAK


def silence(format: AudioFormat, ms: int) -> bytes:
    return _SILENCE[format.encoding] * int(ms * format.bytes_per_ms)
