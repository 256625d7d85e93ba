"""Audio in both directions: telling voice from silence, and keeping the model's clock running."""

import math

import pybase64

from turnlog.adapters.live.port import Port
from turnlog.core.audio.loudness import is_loud
from turnlog.core.log import events as ev

_PEAK = 64  # idle frames are zeros, apart from start-up noise that peaks at about 45
# The provider drops audio beyond 1.2 times real time plus a burst of 5 s (reported).
_CATCH_UP = 1.15
_BURST_SECONDS = 1
_TICK_MS = 100
_LATE_SECONDS = 0.15  # a microphone may be this late before silence fills in for it


def is_voiced(data: bytes, encoding: str) -> bool:
    return is_loud(data, encoding, _PEAK)


class AudioClock:
    """Input audio is the model's clock: without it, it never speaks. This paces the app's, and fills its gaps."""

    def __init__(self, port: Port) -> None:
        self._port = port
        self._used_up_at = -_LATE_SECONDS

    @property
    def has_room(self) -> bool:
        return self._used_up_at - self._port.clock.now <= _BURST_SECONDS

    def send(self, data: bytes) -> None:
        ms = len(data) / self._port.setup.input_format.bytes_per_ms
        if self._port.setup.call_id:
            self._port.emit(ev.AudioDiscarded(round(ms), "an attached call takes its audio from the caller's own path"))
            return
        self._used_up_at = max(self._used_up_at, self._port.clock.now) + ms / 1000 / _CATCH_UP
        self._write(data)

    def start(self) -> None:
        """It sleeps through the ticks for which the microphone has left no gap to fill."""
        covered_ms = (self._used_up_at + _LATE_SECONDS - self._port.clock.now) * 1000
        self._port.after(self, max(1, math.ceil(covered_ms / _TICK_MS - 1e-6)) * _TICK_MS / 1000, self._tick)

    def stop(self) -> None:
        self._port.stop_timer(self)

    def _tick(self) -> None:
        if self._port.clock.now >= self._used_up_at + _LATE_SECONDS:
            format = self._port.setup.input_format
            self._write(format.silence(format.size_of(_TICK_MS)))
        self.start()

    def _write(self, data: bytes) -> None:
        self._port.frames.append(b'{"type":"session.input_audio.append","audio":"%b"}' % pybase64.b64encode(data))
