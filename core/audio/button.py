"""With push-to-talk no provider reports speech in time, so a press is told from the app's own calls.

It begins with `interrupt()` or with audio, and ends with a commit or a clear. The microphone may stay open in between.
"""

import math

from turnlog.core.audio.loudness import is_loud
from turnlog.core.log.values import AudioFormat

_LONGEST_PRESS_SECONDS = 30
_PAUSE_SECONDS = 2
_TRAILING_MS = 150


class Button:
    def __init__(self, format: AudioFormat) -> None:
        self._encoding, self._trailing_bytes = format.encoding, format.size_of(_TRAILING_MS)
        self.pressed_at = self.sound_at = -math.inf  # each since the last release
        self._has_audio = False
        self.spoke_at = -math.inf  # the last sound in any press that began with `interrupt()`
        self._trailing: bytes | None = None  # the audio since the last release, while that is too little for a press

    def hear(self, data: bytes, now: float) -> bytes:
        """Returns what is to be sent. A chunk that only trails the commit would begin a turn, and cut its answer."""
        if self._trailing is not None:
            data, self._trailing = self._trailing + data, None
            if len(data) < self._trailing_bytes and self.pressed_at == -math.inf:
                self._trailing = data
                return b""
        self._has_audio = True
        if is_loud(data, self._encoding):
            self.sound_at = now
            self.spoke_at = now if now < self.held_until else self.spoke_at
        return data

    def release(self) -> bytes:
        """Returns the audio that was kept back."""
        trailing, self._trailing, self._has_audio = self._trailing, b"", False
        self.pressed_at = self.sound_at = -math.inf
        return trailing or b""

    @property
    def last_sign_at(self) -> float:
        return max(self.pressed_at, self.sound_at) if self._has_audio else -math.inf

    @property
    def held_until(self) -> float:
        """Only `interrupt()` tells a press from a noisy microphone that is merely open."""
        return min(self.pressed_at + _LONGEST_PRESS_SECONDS, self.last_sign_at + _PAUSE_SECONDS)
