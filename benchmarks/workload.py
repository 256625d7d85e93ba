"""The call that every client makes. Peers import this in their own environments, so it needs only the stdlib."""

import random
from array import array
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import NamedTuple

BYTES_PER_MS = 48  # PCM16 at 24 kHz
TURN_MS = 5000
WARM_UP_MS = 500
MIC_FRAME_MS = 20
REPLY_FRAME_MS = 100
STAGGER_MS = 1000  # paced calls begin at random moments within this
STAMP_BYTES = 9  # a frame of a reply begins with the time of its sending; a multiple of 3 splices into base64

WARM_UP = "Are you there?"  # gets a short reply, at once
INSTRUCTIONS = "Answer in one sentence."
API_KEY = "not-a-key-" + "BenchmarkOnly0123456789" * 4  # of a real length, since frames are searched for it
MODELS = {"openai": "gpt-realtime", "gemini": "gemini-3.8-live", "gpt-live": "gpt-live-1"}


@dataclass(frozen=True)
class Job:
    """One sample: what a fresh worker process does, against a fresh server."""

    client: str = "turnlog"
    measure: str = "speed"
    provider: str = "openai"
    calls: int = 1
    turns: int = 1
    paced: bool = False
    mic_frame_ms: int = MIC_FRAME_MS
    tls: bool = False
    one_write: bool = False  # the server sends a reply in one piece, so that the number of reads hardly varies
    traced: bool = False  # memory is counted by tracemalloc, not as resident pages
    log: str | None = None  # a path or a URL, with {} where the name of the call goes
    mic_batch_ms: int = 0
    reads_history: bool = False
    uvloop: bool = False
    open_microphone: str | None = None  # "quiet" or "loud": what goes on in real time while memory is measured
    commit: str | None = None  # of turnlog, in place of the one that is installed


class Line(NamedTuple):
    """An open call, whatever the library."""

    send_audio: Callable[[bytes], Awaitable[None]]
    ask: Callable[[str], Awaitable[None]]  # returns when the reply has ended, where the protocol tells


Sample = dict[str, float]
OnAudio = Callable[[bytes], None]
Dial = Callable[[OnAudio], AbstractAsyncContextManager[Line]]


def even_noise(peak: int, ms: int) -> bytes:
    return array("h", random.Random(peak).choices(range(-peak, peak), k=ms * BYTES_PER_MS // 2)).tobytes()


def sound(frame_ms: int) -> list[bytes]:
    """A turn of noise. Nothing is compressed, and to a loudness test noise is speech."""
    source = random.Random(frame_ms)
    return [source.randbytes(frame_ms * BYTES_PER_MS) for _ in range(TURN_MS // frame_ms)]
