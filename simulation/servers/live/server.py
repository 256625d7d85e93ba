"""A simulated GPT-Live: how its sessions begin and end, and how their parts take turns."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.composed import Composed
from turnlog.simulation.servers.live import schema
from turnlog.simulation.servers.live.backend import Backend
from turnlog.simulation.servers.live.caller import Caller
from turnlog.simulation.servers.live.chain import Chain
from turnlog.simulation.servers.live.line import Line
from turnlog.simulation.servers.live.schema import Refused
from turnlog.simulation.servers.live.timeline import Timeline
from turnlog.simulation.servers.live.voice import Voice
from turnlog.simulation.servers.truth import Item, Json, Response, Truth

_TARGET = re.compile(r"/sessions/([^/?]+)/(fork|attach)\b")
DROP_AFTER_REFUSAL_S = 2.0


class _Session:
    """A call over WebRTC keeps it from one sideband connection to the next."""

    def __init__(self, line: Line, resource: Json, *, webrtc: bool = False) -> None:
        self.timeline = timeline = Timeline(line, resource, webrtc=webrtc)
        self.caller, self.chain = Caller(line, timeline), Chain(line, timeline)
        self.voice = Voice(line, timeline, self.caller, self.chain)
        self.backend = Backend(line, timeline, self.caller, self.chain, self.voice)
        self.over = self.finalized = False  # `finalized`: it ended with `session.closed`


class LiveServer(Composed, Line):
    VARIANTS: ClassVar[Mapping[str, Sequence[object]]] = {
        **dict.fromkeys(("azure", "tolerates_repeated_output", "finishes_on_close"), (False, True)),
        **dict.fromkeys(("sentences", "audio_leads", "other_fields"), (False, True)),
        "barrier_code": ("function_call_outputs_required", "tool_outputs_required"),
        "forks_after_drop": (True, False),
        "item_cap": (None, (10, 32_768)),  # far fewer items than reported, so that a short call can reach it
    }
    PARTS: ClassVar[dict[str, Any]] = {"timeline": Timeline, "caller": Caller, "voice": Voice, "backend": Backend}

    def __init__(self, truth: Truth | None = None, **variant: Any) -> None:
        super().__init__(truth, **variant)
        self._use(_Session(self, schema.resolve({}, {})))
        self._session.over = True
        self._sessions: dict[str, _Session] = {}
        self._fork_of: _Session | None = None
        self._full = False
        self._drop_at: float | None = None  # set once the handshake has been refused

    def _use(self, session: _Session) -> None:
        self._session, self.timeline, self.caller = session, session.timeline, session.caller
        self.chain, self.voice, self.backend = session.chain, session.voice, session.backend

    def place_call(self, settings: Json) -> str:
        """Start a call over WebRTC, as the provider's HTTP API does, and return the id that a sideband attaches to."""
        schema.check_start(settings)
        timeline = self._new_session(schema.resolve({}, settings), webrtc=True).timeline
        self.outgoing.remove(timeline.emit("session.started", session=timeline.resource))  # it is only replayed
        return str(timeline.resource["id"])

    @property
    def tools(self) -> dict[str, Json]:
        return self.backend.tools

    @property
    def instructions(self) -> str:
        return str(self.timeline.resource.get("instructions"))

    def microphone(self) -> tuple[bytes, str, int]:
        audio, self.timeline.microphone = self.timeline.microphone, bytearray()
        return bytes(audio), *self.timeline.audio_format

    # The network's side

    def receive(self, frame: Json) -> None:
        if self._drop_at is not None:
            return
        try:
            self._obey(frame, schema.read_event(frame))
        except Refused as refused:
            echo = frame["event_id"] if isinstance(frame.get("event_id"), str) else None
            error = self.timeline.error(refused.code, refused.message, echo, param=refused.param)
            self._refusal(f"{refused.code}: {refused.message}", refused.warning, knowable=refused.knowable)
            for item in refused.items:
                item.refused = error
                self.truth.refused.append(item)
                if item.call_id in self.chain.unanswered:
                    self.chain.unanswered[item.call_id] = error
            if not self.ready:
                self._drop_at = self.now + DROP_AFTER_REFUSAL_S

    def advance(self, now: float) -> None:
        if not self._session.over:
            self.timeline.run_until(min(now, self.timeline.expires_at))
            while self.ready and self.voice.appends and self.voice.appends[0][-1] <= round(self.timeline.ms):
                self.voice.acknowledge()
            if now >= self.timeline.expires_at:
                self.expire() if self.ready else self._end_session()
        self.now = now
        if self._drop_at is not None and now >= self._drop_at:
            self._close(1008)

    def disconnect(self) -> None:
        self.trigger("SIM-1", self.ready and not self._session.over and self._owes_reply)
        self.open = self.ready = False
        self._drop_at = None
        if not self.timeline.webrtc:  # such a call goes on without its sideband
            self._end_session()

    # Moves

    @property
    def generating(self) -> Response | None:
        return (self.chain.run.response if self.chain.run else self.voice.speech) if self.ready else None

    @move(lambda self: self.voice.audible if self.voice.speech else self.chain.run, weight=6)
    def finish(self) -> None:
        """End the speech, which no frame marks; with no speech, complete the backend's response."""
        if self.voice.speech:
            self.voice.end_sentence()
            self.voice.stop()
        else:
            self.backend.backend_finish()

    @move(lambda self: True, weight=1, fault=True)
    def expire(self) -> None:
        """The session reaches its time limit, with no warning."""
        self._close_session("expired")

    @move(lambda self: True, weight=1, fault=True)
    def lose_connection(self) -> None:
        """The provider ends the session with the reason `connection_lost`."""
        self._close_session("connection_lost")

    @move(lambda self: not self.timeline.webrtc, weight=1, fault=True)
    def crash(self) -> None:
        """The socket closes with 1011 and no `session.closed`."""
        self.trigger("SIM-8")
        self._close(1011)

    @move(lambda self: not self.timeline.webrtc, weight=1, fault=True)
    def shed_load(self) -> None:
        """The socket closes with 1013, and the next session is refused for want of room."""
        self._full = True
        self._close(1013, "try again later")

    @move(lambda self: self.voice.audible, weight=1, fault=True)
    def end_for_content(self) -> None:
        """Moderation ends the session for good."""
        self.trigger("SIM-15", self.chain.queue)
        self._close_session("content")

    @move(lambda self: self.chain.queue or self.chain.inbox, weight=1, fault=True)
    def exhaust_quota(self) -> None:
        """A fatal error ends the session."""
        self.trigger("SIM-15", self.chain.queue)
        self.timeline.error("insufficient_quota", "The account has run out of credit.", type="insufficient_quota")
        self._end_session()
        self._close(1008)

    @move(lambda self: self.timeline.webrtc, weight=1, fault=True)
    def hang_up(self) -> None:
        """The caller leaves a call over WebRTC."""
        self._close_session("remote_hangup")

    @move(lambda self: self.timeline.webrtc, weight=1)
    def press_key(self, key: str | None = None) -> None:
        """On a SIP call."""
        key = key or "0123456789*#"[self.serial() % 12]
        self.truth.keys.append((self.timeline.emit("transport.dtmf.received", event=key), key))

    def proceed(self) -> bool:
        if self._drop_at is not None:
            self._close(1008)
            return True
        owed = ("user_stops", "transcribe", "acknowledge", "backend_finish", "finish", "say", "backend_begin", "begin")
        filler_only = self.voice.due is None  # a healthy provider owes none
        step = next((name for name in owed if self.ready and self.can(name)), None)
        if step is None or (step == "begin" and filler_only):
            return False
        getattr(self, step)()
        return True

    @property
    def _owes_reply(self) -> bool:
        voice = self.voice
        return bool(voice.speech or voice.due is not None or voice.turn or self.chain.task or self.chain.queue)

    # Commands

    def _obey(self, frame: Json, event: schema.Event) -> None:
        kind = frame["type"]
        if self.ready == (kind == "session.start"):
            raise Refused("invalid_value", "`session.start` must come first, and only once.", "type")
        match event:
            case schema.AudioAppend():
                self.timeline.hear(event.audio)
            case schema.TextAppend():
                self.voice.append(kind.split(".")[1], event)
            case schema.ItemCreate():
                compact = json.dumps(frame["item"], ensure_ascii=False, separators=(",", ":"))
                items = self.chain.create_item(event.item, len(compact.encode(errors="replace")))
                if any(item.kind == "text" for item in items):
                    self.backend.note_text()
            case schema.WithSession() if kind == "session.start":
                self._start(event)
            case schema.WithSession():
                self._update(event)
                self.voice.show_completed_tasks(self.outgoing[-1])
            case _ if kind == "response.create":
                self.chain.create_response(event.event_id)
            case _ if kind == "session.close":
                if self.variant.finishes_on_close and self.chain.run:
                    self.backend.backend_finish()
                self._close_session("close_requested", event.event_id)
            case _:
                self.timeline.muted = kind == "session.input_audio.mute"
                self.timeline.emit(f"{kind}d", event.event_id)

    def _start(self, event: schema.WithSession) -> None:
        if self._full and not self.admitted:
            self._full = False
            raise Refused("server_overloaded", "There is no room for another session.", knowable=False)
        if stored := self._fork_of:
            resource = stored.timeline.resource
            schema.check_change(event.session, schema.ForkSettings, resource["delegation"]["type"])
            inherited = {**resource, "audio": {**resource["audio"], "format": schema.DEFAULT_FORMAT}}
            self.conversation.extend(e for e in stored.timeline.conversation if _survives_fork(e, stored.chain))
        else:
            schema.check_start(event.session)
            inherited = {}
        session = self._new_session(schema.resolve(inherited, event.session))
        session.timeline.emit("session.started", event.event_id, session=session.timeline.resource)
        self._adopt(session, seed=not stored)
        self._check_backend()

    def _update(self, event: schema.WithSession) -> None:
        timeline = self.timeline
        schema.check_change(event.session, schema.UpdateSettings, timeline.resource["delegation"]["type"])
        timeline.resource = schema.resolve(timeline.resource, event.session)
        updated = timeline.emit("session.updated", event.event_id, session=timeline.resource)
        for item in self.conversation:
            if isinstance(item, Item):
                item.shown = item.shown or updated  # commands are obeyed in order
                if item.call_id and item.connection == self.connection:
                    self.chain.receipts.setdefault(item.call_id, updated)
        self._check_backend()

    def _check_backend(self) -> None:
        if self.backend.is_unusable:
            param = "session.delegation.responses.model"
            self.timeline.error("responses_validation_failed", "The backend model does not exist.", param=param)
            self._refusal("responses_validation_failed", knowable=False)

    # Sessions

    def _refuse_upgrade(self, path: str, headers: Mapping[str, str]) -> int | None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        key = (self.variant.azure and headers.get("api-key")) or (scheme.lower() == "bearer" and bearer.strip())
        if not key or key == "wrong-key":
            return 401
        if not (target := _TARGET.search(path)):
            return None
        if (session := self._sessions.get(target[1])) is None:
            return 404
        if target[2] == "attach":
            found = session.timeline.webrtc and not session.over and self.now < session.timeline.expires_at
        else:
            found = session.timeline.resource.get("store", False) and (
                session.finalized or self.variant.forks_after_drop
            )
        return None if found else 404

    def _opened(self, path: str) -> None:
        target = _TARGET.search(path)
        named = self._sessions[target[1]] if target else None
        attached = named if target and target[2] == "attach" else None
        if attached is not self._session:
            self._end_session()
        self._fork_of = None if attached else named
        if attached:
            self.conversation.extend(attached.timeline.conversation)
            attached.timeline.replay()
            self._adopt(attached, seed=attached is not self._session)

    def _new_session(self, resource: Json, *, webrtc: bool = False) -> _Session:
        id = f"live_{self.serial()}"
        resource = {**resource, "id": id, "expires_at": int(self.now + self.variant.lifetime)}
        session = self._sessions[id] = _Session(self, resource, webrtc=webrtc)
        return session

    def _adopt(self, session: _Session, *, seed: bool) -> None:
        self._use(session)
        self.timeline.conversation, self.ready = self.conversation, True
        for message in self.timeline.resource["input"] if seed else ():
            item = self.new_item(schema.ROLE_KINDS.get(message["role"], "context"), message["content"][0]["text"])
            self.join(item).shown = self.outgoing[-1] if self.outgoing else None  # `session.started`

    def _close_session(self, reason: str, echo: str | None = None) -> None:
        self.trigger("SIM-1", reason in ("expired", "connection_lost") and self._owes_reply)
        for _, id, _, _ in self.voice.appends:
            self.timeline.error("session_closed", "The session ended with the append still pending.", id)
        self.timeline.bill("session.closed", echo, reason=reason, session=self.timeline.resource)
        self._session.finalized = True
        self._end_session()
        self._close(1000)

    def _end_session(self) -> None:
        self._session.over = True
        for entry in self.timeline.conversation:
            if isinstance(entry, Response) and entry.status == "open":
                entry.status = "lost"


def _survives_fork(entry: Item | Response, chain: Chain) -> bool:
    return isinstance(entry, Item) or not (entry.status == "lost" or any(c.id in chain.unanswered for c in entry.calls))
