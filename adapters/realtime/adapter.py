"""One connection: the handshake, errors, and which part of the adapter each frame goes to."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pybase64

from turnlog.adapters import common
from turnlog.adapters.realtime import dialects, wire
from turnlog.adapters.realtime.items import Items
from turnlog.adapters.realtime.requests import Requests
from turnlog.adapters.realtime.responses import Responses
from turnlog.adapters.realtime.speech import Speech
from turnlog.core import events as ev
from turnlog.core import jsontext
from turnlog.core.adapter import Adapter, Ending, Endpoint, Expiring, Failed, Followed, Link
from turnlog.core.errors import ConfigError
from turnlog.core.values import Clear, Commit, Content, Json, Problem, Request, Said, Seed, Setup, Update

_SESSION_OVER = ("session_expired", "max_duration", "timeout", "session_output_overflow")
_TOO_LATE = ("response_cancel", "no active response", "truncat", "audio_end_ms", "unsupported_content_type", "shorter")


class RealtimeAdapter(Adapter[dialects.Dialect]):
    def __init__(self, setup: Setup, profile: dialects.Dialect, link: Link) -> None:
        super().__init__(setup, profile, link)
        self.items = Items(self)
        self.requests = Requests(self)
        self.speech = Speech(self)
        self.responses = Responses(self)
        self.following = True  # until `open` shows that the connection is ours
        self._seed: Seed = []
        self._restored = link.resumption is not None
        self._last_error: Ending | None = None
        self._bytes_per_ms = setup.input_format.bytes_per_ms

    # Connecting

    def check(self, setup: Setup) -> None:
        if not isinstance(setup.options.get("tools", []), list):
            raise ConfigError("options['tools'] must be a list of the provider's own tool definitions.")

    def endpoint(self, key: str, url: str | None, environ: Mapping[str, str]) -> Endpoint:
        return dialects.endpoint(self.profile, self.setup, key, url, environ)

    def open(self, seed: Seed) -> None:
        self.following, self._seed = False, [] if self._restored else seed
        session = dialects.configuration(self.profile, self.setup)
        self.setup = dialects.adopted(self.setup, session)  # `options=` can change turn detection too
        self.write({"type": "session.update", "session": session})

    def _configured(self, frame: wire.Frame) -> None:
        if frame.session and frame.session.expires_at:
            self.link.memory["expires_at"] = frame.session.expires_at
        if frame.type == "session.updated" and self.ready:
            self.items.updated()
        elif frame.type == "session.updated":
            self._become_ready()

    def _become_ready(self) -> None:
        self.ready = True
        self.emit(ev.ConnectionOpened(self._restored))
        expires_at = self.link.memory.pop("expires_at", 0) - self.link.epoch
        if not self.setup.call_id:  # an attached call cannot move
            if expires_at > self.clock.now:
                self.emit(Expiring(expires_at))
            elif self.profile.lifetime_seconds:
                self.emit(Expiring(self.clock.now + self.profile.lifetime_seconds))
        for id, said in self._seed:
            self.send_seed(id, said)
        self._seed = []

    def _conversation_created(self, frame: wire.Frame) -> None:
        self.responses.conversation_id = frame.conversation.id if frame.conversation else None

    def diagnose(self, code: int, reason: str) -> Ending:
        error = Problem(f"close_{code}", reason or "the provider closed the connection")
        if self._last_error:
            return self._last_error._replace(close_code=code)
        if common.names_fatal_error(reason) or code in (3000, 4000, 4004) or (code in (1007, 1008) and not self.ready):
            return Ending("provider_error", error, "give_up", code)
        if code in (1000, 1001) and self.setup.call_id:
            return Ending("closed", None, "hang_up", code)
        return Ending("read_failed" if code == 1006 else "closed", error, "redial", code)

    def diagnose_status(self, status: int, error: Problem) -> Ending:
        if status == 404 and self._restored:
            return Ending("closed", None, "hang_up")
        if common.names_fatal_error(error.message):
            return Ending("dial_failed", error, "give_up")
        return super().diagnose_status(status, error)

    def close(self) -> None:
        self.items.blame()
        self.responses.close()
        if not self.speech.detecting and (ms := round(self.speech.buffered_ms)):
            self.emit(ev.AudioDiscarded(ms, "it was not committed when the connection ended"))

    def resumption(self) -> object:
        """An attached call lives on without us. xAI's own resumption loses user text and calls, so it is not used."""
        return self.setup.call_id if self.ready or self._restored else None

    # Receiving

    def receive(self, data: bytes) -> None:
        frame = jsontext.decode(wire.DECODER, data)
        if route := _ROUTES.get(frame.type):
            part, handler = route
            handler(getattr(self, part) if part else self, frame)

    def note_gap(self) -> None:
        self.responses.note_gap()

    def _item_added(self, frame: wire.Frame) -> None:
        if frame.item:
            self._restored |= self.following and not self.ready  # xAI replays a resumed conversation first
            if frame.item.is_speech:
                self.speech.item_added(frame.item)
            else:
                self.items.added(frame.item)

    def _error(self, frame: wire.Frame) -> None:
        error = frame.error or common.WireError()
        problem, message = error.problem, (error.message or "").lower()
        self.emit(ev.ProviderComplained(problem))
        if error.fatal or not self.ready or error.code in _SESSION_OVER or error.type in _SESSION_OVER:
            fatal = error.fatal or not (self.ready or error.passing)
            self._last_error = Ending("provider_error", problem, "give_up" if fatal else "redial")
            self.emit(Failed(self._last_error))
        elif error.code == "conversation_already_has_active_response" or "already has an active response" in message:
            oldest = next(iter(self.requests.outstanding), None)
            disown = self.responses.disown
            if request := self.requests.named(error.event_id) or oldest or disown(error.event_id) or disown(None):
                self.requests.busy(request, problem)
        elif error.code == "input_audio_buffer_commit_empty":
            self.speech.commit_refused(problem)
        elif request := self.requests.named(error.event_id):
            self.requests.refuse(request, problem)
        elif (
            # With no name, `commit_refused` would blame the oldest commit; "?" matches none.
            self.items.refused(error) or self.speech.commit_refused(problem, error.event_id or "?") or _harmless(error)
        ):
            return
        else:
            self._suspect(error)

    def _suspect(self, error: common.WireError) -> None:
        """The error names no frame. Until a server has acknowledged an item, its silence about one shows nothing."""
        subject = error.param or str(error.code)
        blames_item = not subject.startswith("response") and self.items.suspect(error.problem)
        if not subject.startswith(("item", "invalid_tool_call_id")) and not (blames_item and self.items.echoed):
            self.requests.suspect(error.problem)

    # Sending

    def _replying(self) -> bool:
        return bool(self.responses.active or self.requests.outstanding or self.speech.reply_expected)

    def takes(self, content: Content) -> bool:
        return not (isinstance(content, Commit | Clear) and self.speech.fragile and self._replying())

    def send(self, id: str, content: Content) -> None:
        if isinstance(content, Commit):
            self.speech.commit(id)
        elif isinstance(content, Clear):
            self.speech.clear()
            self.emit(ev.InputJoined(id))
        elif isinstance(content, Update):
            self.items.update(id, dialects.changeable(self.profile, self.setup))
        elif isinstance(content, Said):
            self.items.send(id, content, seed=False)

    def send_seed(self, id: str, said: Said) -> None:
        self.items.send(id, said, seed=True)

    def takes_audio(self, ms: float) -> bool:
        return not (self.profile.commit_replies and self.speech.fragile and self._replying())

    def send_audio(self, data: bytes) -> None:
        self.speech.buffered_ms += len(data) / self._bytes_per_ms
        self.speech.last_audio_at = self.clock.now
        self.frames.append(b'{"type":"input_audio_buffer.append","audio":"%b"}' % pybase64.b64encode(data))

    def takes_request(self) -> bool:
        busy = self.responses.active or self.requests.outstanding or self.requests.paused
        return not (busy or self.speech.holds_requests())

    def request(self, causes: ev.Causes) -> None:
        self.speech.before_request()
        self.requests.send(causes)

    def cancel(self, response_id: str) -> None:
        self.responses.cancel(response_id)

    def truncate(self, response_id: str, heard_ms: int) -> None:
        if self.setup.call_id:
            self.write({"type": "output_audio_buffer.clear"})
        self.responses.truncate(response_id, heard_ms)

    def abandon(self, error: Problem) -> None:
        self.requests.outstanding.clear()
        self.speech.abandon()
        self.responses.abandon(error)

    def holds_input(self) -> bool:
        return self.speech.reply_expected or (not self.speech.detecting and self.speech.buffered_ms > 0)

    # Following

    def follow(self, frame: Json) -> Iterator[Followed]:
        if frame.get("type") == "session.update":
            self.setup = dialects.adopted(self.setup, common.shaped(frame.get("session"), Json))
            return
        if not self.ready:
            self._become_ready()
        sent = common.shaped({key: value for key, value in frame.items() if key != "response"}, wire.Frame)
        self.items.followed_names = (sent.event_id, sent.item.id if sent.item else None)
        if sent.type == "conversation.item.create" and sent.item and (said := self.items.read(sent.item)):
            yield Followed(said)
        elif sent.type == "input_audio_buffer.commit":
            yield Followed(Commit(), respond=self.speech.fragile)
        elif sent.type == "input_audio_buffer.clear":
            yield Followed(Clear())
        elif sent.type == "response.create":
            yield Followed(Request(), respond=True)
        elif sent.type == "conversation.item.truncate":
            self.responses.truncated(sent)


def _harmless(error: common.WireError) -> bool:
    """A cancel or a truncate that came too late."""
    about = f"{error.code} {error.param} {error.message}".lower()
    return any(sign in about for sign in _TOO_LATE)


_Handler = Callable[[Any, wire.Frame], None]
_TRANSCRIPTION = "conversation.item.input_audio_transcription."
# The older names in a row are the beta protocol's, which Voice Live still uses.
_TABLE: list[tuple[str, _Handler, str]] = [
    ("", RealtimeAdapter._configured, "session.created session.updated"),
    ("", RealtimeAdapter._conversation_created, "conversation.created"),
    ("", RealtimeAdapter._item_added, "conversation.item.added conversation.item.done conversation.item.created"),
    ("", RealtimeAdapter._error, "error"),
    ("speech", Speech.started, "input_audio_buffer.speech_started"),
    ("speech", Speech.stopped, "input_audio_buffer.speech_stopped"),
    ("speech", Speech.timed_out, "input_audio_buffer.timeout_triggered"),
    ("speech", Speech.committed, "input_audio_buffer.committed"),
    ("speech", Speech.cleared, "input_audio_buffer.cleared"),
    (
        "speech",
        Speech.transcript,
        " ".join(_TRANSCRIPTION + end for end in ("delta", "updated", "completed", "failed")),
    ),
    ("responses", Responses.created, "response.created"),
    ("responses", Responses.done, "response.done"),
    ("responses", Responses.audio, "response.output_audio.delta response.audio.delta"),
    ("responses", Responses.text, "response.output_text.delta response.text.delta"),
    ("responses", Responses.text, "response.output_audio_transcript.delta response.audio_transcript.delta"),
    ("responses", Responses.text_done, "response.output_text.done response.text.done"),
    ("responses", Responses.text_done, "response.output_audio_transcript.done response.audio_transcript.done"),
    ("responses", Responses.item_added, "response.output_item.added"),
    ("responses", Responses.item_done, "response.output_item.done"),
    ("responses", Responses.arguments, "response.function_call_arguments.delta response.function_call_arguments.done"),
    ("responses", Responses.truncated, "conversation.item.truncated"),
    ("responses", Responses.remote_playback, "output_audio_buffer.started output_audio_buffer.stopped"),
    ("responses", Responses.remote_playback, "output_audio_buffer.cleared"),
]
_ROUTES = {kind: (part, handler) for part, handler, kinds in _TABLE for kind in kinds.split()}
