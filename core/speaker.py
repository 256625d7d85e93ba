"""Takes the model's audio round the log, to the listener."""

import math
from typing import Protocol

from turnlog.core import events as ev
from turnlog.core.ledger import Ledger
from turnlog.core.playback import Playback
from turnlog.core.values import AudioChunk, AudioFormat


class Converter(Protocol):
    """Turns a stream of audio into another format."""

    def convert(self, data: bytes) -> bytes: ...

    def flush(self) -> bytes: ...


class Speaker:
    def __init__(self, ledger: Ledger, format: AudioFormat, *, hold_audio: bool) -> None:
        self.playback = Playback(ledger.log.clock, ledger.lifecycle.responses)
        self.chunks: list[AudioChunk] = []  # the shell takes them from here
        self.converter: Converter | None = None  # from the wire's format
        self._converting: str | None = None
        self._ledger = ledger
        self._bytes_per_ms = format.bytes_per_ms
        self._hold_audio = hold_audio
        self._withheld: dict[str, list[bytes]] = {}  # until a guardrail's verdict; later responses wait behind

    def finishes_at(self) -> float | None:
        return math.inf if self._withheld else self.playback.finishes_at()

    def has_audio_of(self, response_id: str) -> bool:
        return response_id in self._withheld or self.playback.is_playing(response_id)

    def add(self, response_id: str, data: bytes) -> None:
        if self.converter:
            if self._converting and self._converting != response_id:
                self.end(self._converting)
            self._converting, data = response_id, self.converter.convert(data)
        self._accept(response_id, data)

    def end(self, response_id: str) -> None:
        """A converter keeps the last samples back."""
        if self.converter and self._converting == response_id:
            self._converting = None
            self._accept(response_id, self.converter.flush())

    def _accept(self, response_id: str, data: bytes) -> None:
        response = self._ledger.lifecycle.responses.get(response_id)
        if response is None or not data:
            return
        if not response.audio_ms:
            self._ledger.record(ev.AudioBegan(response_id))
        response.audio_ms += len(data) / self._bytes_per_ms
        if response_id in self.playback.muted:
            return
        if self._hold_audio and (self._withheld or response_id in self._ledger.outbox.held):
            self._withheld.setdefault(response_id, []).append(data)
        else:
            self._play(response_id, data)

    def release(self) -> None:
        """Play what no longer waits for a verdict."""
        while self._withheld and (id := next(iter(self._withheld))) not in self._ledger.outbox.held:
            for data in self._withheld.pop(id):
                self._play(id, data)

    def play_remotely(self, response_id: str, playing: bool) -> None:
        if playing:
            self._ledger.record(ev.AudioBegan(response_id))
            self.playback.remote[response_id] = self._ledger.log.clock.now
        else:
            self.playback.remote.pop(response_id, None)

    def cut(self, played_ms: int | None) -> list[ev.PlaybackCut]:
        speaking = [id for id, response in self._ledger.lifecycle.responses.items() if not response.backend]
        cuts = self.playback.cut([*self._withheld, *speaking], played_ms)
        self._withheld.clear()
        for cut in cuts:
            self._ledger.record(cut)
        if heard := [cut for cut in cuts if cut.audio_ms]:
            self.chunks.append(AudioChunk(b"", heard[0].response_id, heard[0].heard_ms, clear=True))
        return cuts

    def _play(self, response_id: str, data: bytes) -> None:
        self.chunks.append(
            AudioChunk(data, response_id, self.playback.add(response_id, len(data) / self._bytes_per_ms))
        )
