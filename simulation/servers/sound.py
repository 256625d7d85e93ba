"""Audio for simulated speech: a hum that a voice detector takes for a voice, and silence."""

import base64
import functools
import math
import struct

_SILENCE = {"pcm16": b"\0\0", "ulaw": b"\xff", "alaw": b"\xd5"}
_HALF_WAVES = {"ulaw": (b"\xb0", b"\x30"), "alaw": (b"\x9a", b"\x1a")}  # about a tenth of full scale, up and down


def bytes_per_ms(encoding: str, rate: int) -> float:
    return len(_SILENCE[encoding]) * rate / 1000


def silence(ms: int, encoding: str, rate: int) -> bytes:
    return _SILENCE[encoding] * (rate * ms // 1000)


@functools.lru_cache(maxsize=64)
def hum(ms: int, encoding: str, rate: int) -> bytes:
    wave = [math.sin(2 * math.pi * 200 * i / rate) for i in range(rate * ms // 1000)]
    if encoding == "pcm16":
        return struct.pack(f"<{len(wave)}h", *(int(4000 * level) for level in wave))
    up, down = _HALF_WAVES[encoding]
    return b"".join(up if level > 0 else down for level in wave)


@functools.lru_cache(maxsize=64)
def hum_base64(ms: int, encoding: str, rate: int) -> str:
    return base64.b64encode(hum(ms, encoding, rate)).decode()


def is_loud(audio: bytes, encoding: str) -> bool:
    """Whether any sample is above about 3% of full scale. Its high byte, or its G.711 exponent, is enough to tell."""
    if encoding == "pcm16":
        return any(3 < high < 252 for high in audio[1::2])
    mask = 0xFF if encoding == "ulaw" else 0x55
    return any((byte ^ mask) & 0x70 >= 0x30 for byte in audio)
