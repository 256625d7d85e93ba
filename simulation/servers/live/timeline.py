"""A session's timeline: input audio drives it, and output audio and the bill follow it."""

import base64
import functools
import struct
from collections import deque
from collections.abc import Iterator

from turnlog.simulation.servers import sound
from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.live.line import Line
from turnlog.simulation.servers.live.schema import DEFAULT_FORMAT, Refused, tokens
from turnlog.simulation.servers.truth import Frame, Item, Json, Response

GRID_MS = 200
CLOCK_RUNS_ON_S = 2.0  # after the last input audio
FRAME_MS = 100
FIRST_OUTPUT_MS = 600
USAGE_EVERY_S = 15.0
REPLAY_S = 5.0
MICROPHONE_MS = 10_000
RATE_LIMIT = 1.2
BURST_MS = 5_000
CONTEXT_TOKENS = 128_000
_ENCODINGS = {"audio/pcm": "pcm16", "audio/pcmu": "ulaw", "audio/pcma": "alaw"}


@functools.cache
def _idle_frame(encoding: str, rate: int, *, first: bool = False) -> str:
    audio = sound.silence(FRAME_MS, encoding, rate)
    if first and encoding == "pcm16":
        audio = struct.pack("<2h", -45, 20) * (len(audio) // 4)  # start-up noise, at its loudest
    return base64.b64encode(audio).decode()


class Timeline:
    def __init__(self, line: Line, resource: Json, *, webrtc: bool) -> None:
        self._line = line
        self.resource = resource  # as `session.started` shows it; replaced, never changed, since sent frames share it
        self.webrtc = webrtc  # the call's audio takes its own path, and it outlives a sideband connection
        self.expires_at = line.now + line.variant.lifetime
        self.conversation: list[Item | Response] = []
        self.ms = self._input_ms = self._billed_seconds = 0.0
        self.muted = self.heard = False  # `heard`: audio has come since the caller's last turn
        self.microphone = bytearray()
        self.recent: deque[tuple[float, Frame]] = deque()  # for a sideband to replay
        self._started_at = self._usage_reported_at = line.now
        self._last_audio_at = float("-inf")
        self._output_ms = 0  # how much of the timeline the output audio covers
        self._bills: list[int] = []  # its entries in `Truth.seconds`

    @property
    def grid_ms(self) -> int:
        return round(self.ms) // GRID_MS * GRID_MS

    @property
    def ticking(self) -> bool:
        return self.webrtc or self._line.now - self._last_audio_at <= CLOCK_RUNS_ON_S

    @property
    def audio_format(self) -> tuple[str, int]:
        chosen = DEFAULT_FORMAT if self.webrtc else self.resource["audio"]["format"]
        return _ENCODINGS[chosen["type"]], chosen["rate"]

    @property
    def backend_settings(self) -> Json:
        """Empty under client delegation."""
        return dict(self.resource["delegation"].get("responses", {}))

    # Audio

    def hear(self, audio: bytes) -> None:
        if self.webrtc:
            raise Refused("invalid_value", "A sideband takes no audio.", "type")
        per_ms = sound.bytes_per_ms(*self.audio_format)
        total_ms = self._input_ms + len(audio) / per_ms
        # Counted from the session's start, so that audio which the network held up is not blamed on the client.
        if total_ms > RATE_LIMIT * 1000 * (self._line.now - self._started_at) + BURST_MS:
            raise Refused("input_audio_rate_limit_exceeded", "Audio came faster than real time and was dropped.")
        if audio:
            self._input_ms, self._last_audio_at = total_ms, self._line.now
        if audio and not self.muted:
            self.heard = True
            self.microphone += audio
            del self.microphone[: -int(MICROPHONE_MS * per_ms)]

    def run_until(self, now: float) -> None:
        line = self._line
        until = now if self.webrtc else min(now, self._last_audio_at + CLOCK_RUNS_ON_S)
        self.ms += max(0.0, until - line.now) * 1000
        line.now = now
        if line.ready and line.variant.idle_frames:
            # Voiced frames that were sent ahead of time stand in for idle ones, so the output keeps to real time.
            for start_ms in range(max(self._output_ms, FIRST_OUTPUT_MS), round(self.ms) - FRAME_MS + 1, FRAME_MS):
                self.mirror_input(_idle_frame(*self.audio_format))
                self._play(_idle_frame(*self.audio_format, first=not self._output_ms), start_ms, FRAME_MS)
        if line.ready and now - self._usage_reported_at >= USAGE_EVERY_S:
            self.report_usage()

    def play_voice(self, ms: int) -> Iterator[tuple[Frame, int]]:
        start_ms = max(self._output_ms, round(self.ms) // FRAME_MS * FRAME_MS)
        for offset in range(0, ms, FRAME_MS):
            length = min(FRAME_MS, ms - offset)
            yield self._play(sound.hum_base64(length, *self.audio_format), start_ms + offset, length), length

    def _play(self, audio: str, start_ms: int, ms: int) -> Frame:
        self._output_ms = start_ms + ms
        timing = {"start_ms": start_ms, "end_ms": start_ms + ms} if self.webrtc else {}
        return self._line.send({"type": "session.output_audio.delta", "delta": audio, **timing})

    def mirror_input(self, audio: str) -> None:
        if self.webrtc:
            self._line.send({"type": "session.input_audio.append", "audio": audio})

    # The bill

    @move(lambda self: self.ms >= 1000, weight=1)
    def report_usage(self) -> None:
        """Send the running total of seconds now."""
        self._usage_reported_at = self._line.now
        texts = [item.text for item in self.conversation if isinstance(item, Item) and item.kind != "image"]
        used = sum(map(tokens, [*texts, self.resource.get("instructions", "")]))
        self.bill("session.usage.updated", context_window={"usage_ratio": min(used / CONTEXT_TOKENS, 0.9)})

    def bill(self, kind: str, echo: str | None = None, **fields: object) -> None:
        seconds = float(round(self.ms) // 1000)
        frame = self.emit(kind, echo, usage={"seconds": seconds}, **fields)
        self._bills.append(len(self._line.truth.seconds))
        self._line.truth.seconds.append((frame, seconds - self._billed_seconds))
        self._billed_seconds = seconds

    # Events

    def emit(self, kind: str, echo: str | None = None, /, **fields: object) -> Frame:
        event = {"type": kind, "event_id": f"event_{self._line.serial()}", **fields}
        frame = self._line.send(event if echo is None else {**event, "client_event_id": echo})
        if self.webrtc:
            self.recent.append((self._line.now, frame))
            self._forget_old_events()
        return frame

    def error(self, code: str | None, message: str, echo: str | None = None, **more: str | None) -> Frame:
        variant = self._line.variant
        echo = None if variant.azure else echo
        optional = {name: value for name, value in {**more, "client_event_id": echo}.items() if value is not None}
        error = {"type": "invalid_request_error", "code": code, "message": message, **optional}
        return self.emit("error", echo if variant.other_fields else None, error=error)

    def _forget_old_events(self) -> None:
        while self.recent and self.recent[0][0] < self._line.now - REPLAY_S:
            self.recent.popleft()

    def replay(self) -> None:
        """A sideband has attached."""
        self._forget_old_events()
        # Sending an unread frame again, and not a copy, keeps the truth pointing at the one that the client reads.
        self._line.outgoing.extend(Frame(frame.payload) if frame.read else frame for _, frame in self.recent)
        # The total is cumulative, so what a frame lost for good would have added comes with the next one.
        seconds, missed = self._line.truth.seconds, 0.0
        for index in self._bills:
            frame, added = seconds[index]
            arrives = frame.read or frame in self._line.outgoing
            seconds[index], missed = ((frame, added + missed), 0.0) if arrives else ((frame, 0.0), missed + added)
        self._billed_seconds -= missed
