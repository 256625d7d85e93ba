"""GPT-Live's timeline: input audio drives it, and output audio, acknowledgements and the bill follow it."""

import base64
import functools
import struct

from turnlog.simulation.servers import sound
from turnlog.simulation.servers.base import Server, move
from turnlog.simulation.servers.live_schema import Refused, tokens
from turnlog.simulation.servers.live_state import GRID_MS, Session, resolve
from turnlog.simulation.servers.truth import Frame, Item, Json, Truth

CLOCK_RUNS_ON_S = 2.0  # after the last input audio
FRAME_MS = 100
FIRST_OUTPUT_MS = 600
USAGE_EVERY_S = 15.0
REPLAY_S = 5.0
MICROPHONE_MS = 10_000
RATE_LIMIT = 1.2
BURST_MS = 5_000
CONTEXT_TOKENS = 128_000


@functools.cache
def _idle_frame(encoding: str, rate: int, *, first: bool = False) -> str:
    audio = sound.silence(FRAME_MS, encoding, rate)
    if first and encoding == "pcm16":
        audio = struct.pack("<2h", -45, 20) * (len(audio) // 4)  # start-up noise, at its loudest
    return base64.b64encode(audio).decode()


class LiveTimeline(Server):
    def __init__(self, truth: Truth | None, *, azure: bool, idle_frames: bool) -> None:
        super().__init__(truth)
        self.azure = azure
        self.idle_frames = idle_frames
        self._session = Session(resolve({}, {}), self.now, over=True)
        self._microphone = bytearray()

    def microphone(self) -> tuple[bytes, str, int]:
        audio = bytes(self._microphone)
        self._microphone.clear()
        return audio, *self._session.audio_format

    @move(lambda self: self._ticking and self._session.voice.appends, weight=4)
    def acknowledge(self) -> None:
        """Acknowledge the oldest pending append."""
        append = self._session.voice.appends.popleft()
        end_ms = min(append.end_ms, self._session.grid_ms + GRID_MS)
        ack = self._emit(f"session.{append.kind}.appended", append.event_id, start_ms=end_ms - GRID_MS, end_ms=end_ms)
        if append.item:
            append.item.shown = ack

    @move(lambda self: self._session.timeline_ms >= 1000, weight=1)
    def report_usage(self) -> None:
        """Send the running total of seconds now."""
        self._session.usage_reported_at = self.now
        used = sum(tokens(item.text) for item in self.conversation if isinstance(item, Item) and item.kind != "image")
        used += tokens(self._session.resource.get("instructions", ""))
        self._bill_seconds("session.usage.updated", context_window={"usage_ratio": min(used / CONTEXT_TOKENS, 0.9)})

    @property
    def _ticking(self) -> bool:
        return self._session.webrtc or self.now - self._session.last_audio_at <= CLOCK_RUNS_ON_S

    def _hear(self, audio: bytes) -> None:
        session = self._session
        if session.webrtc:
            raise Refused("invalid_value", "A sideband takes no audio.", "type")
        per_ms = sound.bytes_per_ms(*session.audio_format)
        total_ms = session.input_ms + len(audio) / per_ms
        # Counted from the session's start, so that audio which the network held up is not blamed on the client.
        if total_ms > RATE_LIMIT * 1000 * (self.now - session.started_at) + BURST_MS:
            raise Refused("input_audio_rate_limit_exceeded", "Audio came faster than real time and was dropped.")
        if not audio:
            return
        session.input_ms, session.last_audio_at = total_ms, self.now
        if not session.caller.muted:
            session.caller.heard = True
            self._microphone += audio
            del self._microphone[: -int(MICROPHONE_MS * per_ms)]

    def _run_clock(self, now: float) -> None:
        session = self._session
        until = now if session.webrtc else min(now, session.last_audio_at + CLOCK_RUNS_ON_S)
        session.timeline_ms += max(0.0, until - self.now) * 1000
        self.now = now
        if not self.ready:
            return
        if self.idle_frames:
            self._fill_with_silence()
        while session.voice.appends and session.voice.appends[0].end_ms <= round(session.timeline_ms):
            self.acknowledge()
        if now - session.usage_reported_at >= USAGE_EVERY_S:
            self.report_usage()

    def _fill_with_silence(self) -> None:
        """Voiced frames that were sent ahead of time stand in for idle ones, so the output keeps to real time."""
        session = self._session
        for start_ms in range(
            max(session.voice.audio_ms, FIRST_OUTPUT_MS), round(session.timeline_ms) - FRAME_MS + 1, FRAME_MS
        ):
            self._mirror_input(_idle_frame(*session.audio_format))
            self._play(_idle_frame(*session.audio_format, first=not session.voice.audio_ms), start_ms, FRAME_MS)

    def _play_voice(self, ms: int) -> None:
        session = self._session
        start_ms = max(session.voice.audio_ms, round(session.timeline_ms) // FRAME_MS * FRAME_MS)
        for offset in range(0, ms, FRAME_MS):
            length = min(FRAME_MS, ms - offset)
            self._play(sound.hum_base64(length, *session.audio_format), start_ms + offset, length)

    def _play(self, audio: str, start_ms: int, ms: int) -> None:
        self._session.voice.audio_ms = start_ms + ms
        timing = {"start_ms": start_ms, "end_ms": start_ms + ms} if self._session.webrtc else {}
        self._send({"type": "session.output_audio.delta", "delta": audio, **timing})

    def _mirror_input(self, audio: str) -> None:
        if self._session.webrtc:
            self._send({"type": "session.input_audio.append", "audio": audio})

    def _bill_seconds(self, kind: str, echo: str | None = None, **fields: object) -> None:
        session = self._session
        seconds = float(round(session.timeline_ms) // 1000)
        frame = self._emit(kind, echo, usage={"seconds": seconds}, **fields)
        session.bills.append(len(self.truth.seconds))
        self.truth.seconds.append((frame, seconds - session.billed_seconds))
        session.billed_seconds = seconds

    def _event(self, kind: str, echo: str | None = None, /, **fields: object) -> Json:
        event = {"type": kind, "event_id": f"event_{self._serial()}", **fields}
        return event if echo is None else {**event, "client_event_id": echo}

    def _emit(self, kind: str, echo: str | None = None, /, **fields: object) -> Frame:
        frame = self._send(self._event(kind, echo, **fields))
        if self._session.webrtc:
            self._session.recent.append((self.now, frame))
            self._forget_old_events()
        return frame

    def _forget_old_events(self) -> None:
        recent = self._session.recent
        while recent and recent[0][0] < self.now - REPLAY_S:
            recent.popleft()

    def _error(
        self,
        code: str | None,
        message: str,
        *,
        kind: str = "invalid_request_error",
        param: str | None = None,
        echo: str | None = None,
    ) -> Frame:
        error = {"type": kind, "code": code, "message": message}
        if param:
            error["param"] = param
        if echo is not None and not self.azure:
            error["client_event_id"] = echo
        return self._emit("error", error=error)

    def _trigger(self, name: str, when: object = True) -> None:
        if when:
            self.truth.triggers.append(name)
