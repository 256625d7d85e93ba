"""Microphone audio that could not be sent at once."""

import math
from collections import deque
from collections.abc import Sequence

from turnlog.core import limits
from turnlog.core.audio.button import Button
from turnlog.core.audio.loudness import is_loud, is_steady, levels_of
from turnlog.core.log.values import AudioFormat

_PIECE_MS = 500  # a whole file given at once must still pace, and fit in a frame
_PAUSE_MS = 2000  # longer than the silence that ends a turn
_SHORT_PAUSE_MS = 700
_SOUND_MS = 20  # short enough to fall between two syllables
_NOISE_LEVEL = 2  # at the most: about -24 dBFS


class Microphone:
    """A queue of audio, with marks where a commit, a clear or the change to push-to-talk has to go in between."""

    def __init__(self, format: AudioFormat, batch_ms: int) -> None:
        self.bytes_per_ms = format.bytes_per_ms
        self.piece_bytes = int(_PIECE_MS * format.bytes_per_ms)
        self._batch_ms = batch_ms
        self.batch_bytes = int(batch_ms * format.bytes_per_ms)
        self.capacity = int(limits.MIC_BACKLOG_SECONDS * 1000 * format.bytes_per_ms)
        self.queue: deque[bytes | str] = deque()  # audio, or the id of such an input
        self.size = 0
        self.repeated_bytes = 0  # at the head of the queue: an earlier connection was sent them too
        self.has_news = False  # audio has come since the last commit or clear
        self.lost_bytes = 0  # not yet logged
        self.deadline = math.inf  # call `check_batch` by then; it stays put as batches fill, to spare the alarm
        self._batch = bytearray()
        self._batch_due_at = 0.0
        self._encoding = format.encoding
        self._sample_bytes, self._half_sample = format.sample_bytes, b""
        self._whole_repeat: list[bytes | str] = []  # what was put back, until any of it goes
        self.button = Button(format)
        self._quiet_bytes = 0
        self._quiet_levels = {0}
        self._is_behind = False  # an outage has left a backlog

    def whole_samples(self, data: bytes) -> bytes:
        """A stream may part one, and a connection that began in its middle would hear only noise."""
        data = self._half_sample + data
        whole = len(data) - len(data) % self._sample_bytes
        self._half_sample = data[whole:]
        return data[:whole]

    def gather(self, data: bytes, now: float) -> bytes:
        """The batch if this fills it, or else nothing."""
        if not self._batch:
            self._batch_due_at = now + 2 * self._batch_ms / 1000  # a steady microphone fills it well before
        self._batch += data
        if len(self._batch) >= self.batch_bytes:
            return self._take_batch()
        if self.deadline == math.inf:
            self.deadline = self._batch_due_at
        return b""

    def check_batch(self, now: float) -> None:
        if now >= self._batch_due_at:
            self.end_batch()
        self.deadline = self._batch_due_at if self._batch else math.inf

    def end_batch(self) -> bool:
        """Whether there was one."""
        self.add(batch := self._take_batch())
        return bool(batch)

    def _take_batch(self) -> bytes:
        batch, self._batch = self._batch, bytearray()
        return bytes(batch)

    def add(self, data: bytes) -> None:
        step = self.piece_bytes
        self.queue.extend(data[start : start + step] for start in range(0, len(data), step))
        self.size += len(data)

    def take_back(self, size: int) -> None:
        """Up to this much of the newest audio, as far as no connection has had it."""
        size = min(size, self.size - self.repeated_bytes)
        while self.queue and isinstance(newest := self.queue[-1], bytes) and size > 0:
            self.queue.pop()
            self.size -= len(newest)
            self.add(newest[:-size])
            size -= len(newest)

    def mark(self, id: str) -> None:
        self.end_press()
        self.queue.append(id)
        self.has_news = False

    def end_press(self) -> None:
        self.end_batch()
        self.add(self.button.release())

    @property
    def has_paused(self) -> bool:
        """In an outage."""
        return self._is_behind and self._quiet_bytes >= _SHORT_PAUSE_MS * self.bytes_per_ms

    @property
    def has_loss_to_log(self) -> bool:
        """While it catches up, that would otherwise be a record for each frame."""
        return not self._is_behind or self.lost_bytes >= _PIECE_MS * self.bytes_per_ms

    @property
    def has_marks(self) -> bool:
        return any(isinstance(item, str) for item in self.queue)

    def pop(self) -> None:
        self._whole_repeat = []
        if isinstance(head := self.queue.popleft(), bytes):
            self.size -= len(head)
            self.repeated_bytes = max(0, self.repeated_bytes - len(head))
        self._is_behind &= bool(self.queue)

    def add_live(self, data: bytes) -> None:
        """A provider that takes audio at little over real time would hear the caller late for long after an outage."""
        self._add_shortened(data) if self._is_behind else self.add(data)

    def add_in_outage(self, data: bytes) -> None:
        self._is_behind = True
        self._add_shortened(data)
        self._drop_oldest()

    def _add_shortened(self, data: bytes) -> None:
        """Long pauses are shortened, or they would push the caller's question out, and delay its answer."""
        self._count_quiet(data)
        if self._quiet_bytes - len(data) >= _PAUSE_MS * self.bytes_per_ms:
            self.lost_bytes += len(data)
        else:
            self.add(data)

    def _count_quiet(self, data: bytes) -> None:
        """A line's noise counts as quiet if it is low and steady, which a soft voice is not."""
        levels, step = {0}, int(_SOUND_MS * self.bytes_per_ms) & ~1
        if is_loud(data, self._encoding):
            levels = levels_of((data[start : start + step] for start in range(0, len(data), step)), self._encoding)
        size, since_sound = self._quiet_bytes + len(data), self._quiet_levels | levels
        if not is_steady(since_sound):
            size, since_sound = len(data), levels
        is_quiet = self.queue and is_steady(since_sound) and max(since_sound) <= _NOISE_LEVEL
        self._quiet_bytes, self._quiet_levels = (size, since_sound) if is_quiet else (0, set())

    def _drop_oldest(self) -> None:
        marks = []
        while self.size > self.capacity:
            if isinstance(head := self.queue[0], str):
                marks.append(head)
            else:
                self.lost_bytes += len(head)
            self.pop()
        self.queue.extendleft(reversed(marks))

    def drop_all(self) -> None:
        self.end_press()
        self.lost_bytes += self.size
        self.queue.clear()
        self._whole_repeat = []
        self.size = self.repeated_bytes = 0

    def put_back(self, items: Sequence[bytes | str]) -> None:
        self.queue.extendleft(reversed(items))
        self._whole_repeat = list(items)
        size = sum(len(item) for item in items if isinstance(item, bytes))
        self.size += size
        self.repeated_bytes += size

    def take_unsent_repeat(self) -> list[bytes | str]:
        """What was put back, if the connection never took any of it."""
        items = self._whole_repeat
        for _ in items:
            self.pop()
        return items
