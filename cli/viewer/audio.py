"""Lays recorded audio out in time, as it would have sounded."""

from dataclasses import dataclass, field

from turnlog.core.log import events as ev
from turnlog.core.log.records import Fold, on
from turnlog.core.log.values import AudioFormat, Setup

_CLIP_SECONDS = 10  # the page decodes one clip at a time
_JITTER_SECONDS = 0.2  # a chunk that is less late than this still follows on without a gap


@dataclass(slots=True)
class Clip:
    response_id: str | None  # none for the microphone
    format: AudioFormat
    start: float
    data: bytearray = field(default_factory=bytearray)

    @property
    def end(self) -> float:
        return self.start + len(self.data) / self.format.bytes_per_ms / 1000

    @property
    def sample_bytes(self) -> int:
        return 2 if self.format.encoding == "pcm16" else 1


class Soundtrack(Fold):
    def __init__(self) -> None:
        self._setup = Setup(model="")
        self._microphone: list[Clip] = []
        self._speaker: list[Clip] = []

    @property
    def clips(self) -> list[Clip]:
        whole = (clip for clip in self._microphone + self._speaker if len(clip.data) >= clip.sample_bytes)
        return sorted(whole, key=lambda clip: clip.start)

    @on(ev.SessionConfigured)
    def _configured(self, event: ev.SessionConfigured) -> None:
        self._setup = event.setup

    @on(ev.AudioRecorded)
    def _recorded(self, event: ev.AudioRecorded) -> None:
        id = event.response_id
        clips, format = (
            (self._speaker, self._setup.output_format) if id else (self._microphone, self._setup.input_format)
        )
        last, data = clips[-1] if clips else None, event.data
        follows = last is not None and self.at < last.end + _JITTER_SECONDS
        if last is None or (last.response_id, last.format) != (id, format):
            clips.append(Clip(id, format, max(self.at, last.end if last else 0)))
        elif not follows or last.end - last.start >= _CLIP_SECONDS:
            if len(last.data) % last.sample_bytes:  # a chunk may end in mid-sample
                data = bytes([last.data.pop()]) + data
            clips.append(Clip(id, format, last.end if follows else self.at))
        clips[-1].data += data

    @on(ev.PlaybackCut)
    def _cut(self, event: ev.PlaybackCut) -> None:
        heard_ms = float(event.heard_ms)
        for clip in self._speaker:
            if clip.response_id == event.response_id:
                samples = max(0, round(heard_ms * clip.format.rate / 1000))
                heard_ms -= len(clip.data) / clip.format.bytes_per_ms
                del clip.data[samples * clip.sample_bytes :]
        self._speaker = [clip for clip in self._speaker if clip.data]
