"""A simulated GPT-Live: how its sessions begin and end, and how its two actors take turns.

The server is built in layers: `live_timeline` keeps the clock, `live_voice` listens and speaks, and `live_backend`
does the delegated work.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import ClassVar

from turnlog.simulation.servers import live_schema as schema
from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.live_backend import ROLE_KINDS, LiveBackend
from turnlog.simulation.servers.live_schema import Refused
from turnlog.simulation.servers.live_state import DEFAULT_FORMAT, Session, resolve
from turnlog.simulation.servers.truth import Frame, Item, Json, Response, Truth

_TARGET = re.compile(r"/sessions/([^/?]+)/(fork|attach)\b")
DROP_AFTER_REFUSAL_S = 2.0


class LiveServer(LiveBackend):
    VARIANTS: ClassVar[Mapping[str, Sequence[object]]] = {
        "azure": (False, True),
        "barrier_code": ("function_call_outputs_required", "tool_outputs_required"),
        "tolerates_repeated_output": (False, True),
        "finishes_on_close": (False, True),
        "forks_after_drop": (True, False),
    }

    def __init__(
        self,
        truth: Truth | None = None,
        *,
        azure: bool = False,  # also takes `api-key`; echoes no event id on delegations and errors
        lifetime: float = 7200.0,
        idle_frames: bool = True,
        item_cap: tuple[int, int] | None = None,  # items and bytes, such as `REPORTED_ITEM_CAP`
        cap_frees_consumed: bool = False,
        barrier_code: str = "function_call_outputs_required",
        tolerates_repeated_output: bool = False,
        finishes_on_close: bool = False,  # a running backend response completes ahead of `session.closed`
        forks_after_drop: bool = True,
    ) -> None:
        super().__init__(truth, azure=azure, idle_frames=idle_frames)
        self.lifetime = lifetime
        self.item_cap = item_cap
        self.cap_frees_consumed = cap_frees_consumed
        self.barrier_code = barrier_code
        self.tolerates_repeated_output = tolerates_repeated_output
        self.finishes_on_close = finishes_on_close
        self.forks_after_drop = forks_after_drop
        self._sessions: dict[str, Session] = {}
        self._fork_of: Session | None = None
        self._drop_at: float | None = None  # set once the handshake has been refused

    def place_call(self, settings: Json) -> str:
        """Start a call over WebRTC, as the provider's HTTP API does, and return the id that a sideband attaches to."""
        schema.check_start(settings)
        session = self._new_session(resolve({}, settings))
        session.webrtc = True
        session.recent.append((self.now, Frame(self._event("session.started", session=session.resource))))
        return str(session.resource["id"])

    # The network's side

    def receive(self, frame: Json) -> None:
        if self._drop_at is not None:
            return
        try:
            self._obey(frame, schema.read_event(frame))
        except Refused as refused:
            echo = frame.get("event_id")
            error = self._error(
                refused.code, refused.message, param=refused.param, echo=echo if isinstance(echo, str) else None
            )
            self._refusal(f"{refused.code}: {refused.message}", refused.warning, knowable=refused.knowable)
            for item in refused.items:
                item.refused = error
                self.truth.refused.append(item)
            if not self.ready:
                self._drop_at = self.now + DROP_AFTER_REFUSAL_S

    def advance(self, now: float) -> None:
        session = self._session
        if not session.over:
            expires_at = session.started_at + self.lifetime
            self._note_pause(min(now, expires_at))
            self._run_clock(min(now, expires_at))
            if now >= expires_at and self.ready:
                self.expire()
            elif now >= expires_at:
                self._end_session()
        self.now = now
        if self._drop_at is not None and now >= self._drop_at:
            self._close(1008)

    def disconnect(self) -> None:
        self._trigger("SIM-1", self.ready and not self._session.over and self._owes_reply)
        self.open = self.ready = False
        self._drop_at = None
        if not self._session.webrtc:  # such a call goes on without its sideband
            self._end_session()

    # Moves

    @property
    def generating(self) -> Response | None:
        if not self.ready:
            return None
        return self._backend.run.response if self._backend.run else self._voice.speech

    @move(lambda self: (self._ticking and self._audible) if self._voice.speech else self._backend.run, weight=6)
    def finish(self) -> None:
        """End the speech, which sends nothing; with no speech, complete the backend's response."""
        if self._voice.speech:
            self._end_speech()
        else:
            self.backend_finish()

    @move(lambda self: True, weight=1, fault=True)
    def expire(self) -> None:
        """The session reaches its time limit, with no warning."""
        self._close_session("expired")

    @move(lambda self: True, weight=1, fault=True)
    def lose_connection(self) -> None:
        """The provider ends the session with the reason `connection_lost`."""
        self._close_session("connection_lost")

    @move(lambda self: not self._session.webrtc, weight=1, fault=True)
    def crash(self) -> None:
        """The socket closes with 1011 and no `session.closed`."""
        self._trigger("SIM-8")
        self._close(1011)

    @move(lambda self: self._audible, weight=1, fault=True)
    def end_for_content(self) -> None:
        """Moderation ends the session for good."""
        self._trigger("SIM-15", self._backend.queue)
        self._close_session("content")

    @move(lambda self: self._backend.queue, weight=1, fault=True)
    def exhaust_quota(self) -> None:
        """A fatal error ends the session."""
        self._trigger("SIM-15", self._backend.queue)
        self._error("insufficient_quota", "The account has run out of credit.", kind="insufficient_quota")
        self._end_session()
        self._close(1008)

    @move(lambda self: self._session.webrtc, weight=1, fault=True)
    def hang_up(self) -> None:
        """The caller leaves a call over WebRTC."""
        self._close_session("remote_hangup")

    def proceed(self) -> bool:
        if self._drop_at is not None:
            self._close(1008)
            return True
        if not self.ready:
            return False
        caller, voice, ticking = self._session.caller, self._voice, self._ticking
        steps = (
            (caller.turn, self.user_stops),
            (caller.fragments, self.transcribe),
            (ticking and voice.appends, self.acknowledge),
            (self._backend.run, self.backend_finish),
            (ticking and self._audible, self.finish),
            (ticking and voice.speech, self.say),
            (self._backend_is_due, self.backend_begin),
            (ticking and voice.due is not None, self.begin),
        )
        for owed, step in steps:
            if owed:
                step()
                return True
        return False

    @property
    def _owes_reply(self) -> bool:
        return bool(self._owes_speech or self._backend.task or self._backend.queue)

    # Commands

    def _obey(self, frame: Json, event: schema.Event) -> None:
        kind = frame["type"]
        if self.ready == (kind == "session.start"):
            raise Refused("invalid_value", "`session.start` must come first, and only once.", "type")
        match event:
            case schema.AudioAppend():
                self._hear(event.audio)
            case schema.TextAppend():
                self._append(kind.split(".")[1], event)
            case schema.ItemCreate():
                compact = json.dumps(frame["item"], ensure_ascii=False, separators=(",", ":"))
                self._create_item(event.item, len(compact.encode(errors="replace")))
            case schema.WithSession() if kind == "session.start":
                self._start(event)
            case schema.WithSession():
                self._update(event)
            case _ if kind == "response.create":
                self._create_response(event.event_id)
            case _ if kind == "session.close":
                if self.finishes_on_close and self._backend.run:
                    self.backend_finish()
                self._close_session("close_requested", event.event_id)
            case _:
                self._session.caller.muted = kind == "session.input_audio.mute"
                self._emit(f"{kind}d", event.event_id)

    def _start(self, event: schema.WithSession) -> None:
        if stored := self._fork_of:
            schema.check_change(event.session, schema.ForkSettings, stored.resource["delegation"]["type"])
            inherited = {**stored.resource, "audio": {**stored.resource["audio"], "format": DEFAULT_FORMAT}}
            self.conversation.extend(entry for entry in stored.conversation if _survives_fork(entry, stored))
        else:
            schema.check_start(event.session)
            inherited = {}
        self._adopt(self._new_session(resolve(inherited, event.session)))
        started = self._emit("session.started", event.event_id, session=self._session.resource)
        if not stored:
            self._seed(started)
        self._check_backend()

    def _update(self, event: schema.WithSession) -> None:
        session = self._session
        schema.check_change(event.session, schema.UpdateSettings, session.resource["delegation"]["type"])
        session.resource = resolve(session.resource, event.session)
        self._emit("session.updated", event.event_id, session=session.resource)
        self._check_backend()

    def _check_backend(self) -> None:
        if self._backend_is_unusable:
            param = "session.delegation.responses.model"
            self._error("responses_validation_failed", "The backend model does not exist.", param=param)
            self._refusal("responses_validation_failed", knowable=False)

    # Sessions

    def _refuse_upgrade(self, path: str, headers: Mapping[str, str]) -> int | None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        key = (self.azure and headers.get("api-key")) or (scheme.lower() == "bearer" and bearer.strip())
        if not key or key == "wrong-key":
            return 401
        if not (target := _TARGET.search(path)):
            return None
        session = self._sessions.get(target[1])
        if session is None:
            return 404
        if target[2] == "attach":
            found = session.webrtc and not session.over and self.now < session.started_at + self.lifetime
        else:
            found = bool(session.resource.get("store")) and (session.finalized or self.forks_after_drop)
        return None if found else 404

    def _opened(self, path: str) -> None:
        target = _TARGET.search(path)
        named = self._sessions[target[1]] if target else None
        attaching = target is not None and target[2] == "attach"
        if not (attaching and named is self._session):
            self._end_session()
        self._fork_of = None if attaching else named
        if named and attaching:
            self._attach(named)

    def _new_session(self, resource: Json) -> Session:
        id = f"live_{self._serial()}"
        resource = {**resource, "id": id, "expires_at": int(self.now + self.lifetime)}
        session = self._sessions[id] = Session(resource, self.now, usage_reported_at=self.now)
        return session

    def _adopt(self, session: Session) -> None:
        self._session, session.conversation = session, self.conversation
        self._microphone.clear()
        self.ready = True

    def _seed(self, shown: Frame | None) -> None:
        for message in self._session.resource["input"]:
            self._join(self._item(ROLE_KINDS[message["role"]], message["content"][0]["text"])).shown = shown

    def _attach(self, session: Session) -> None:
        first = session is not self._session
        self.conversation.extend(session.conversation)
        self._adopt(session)
        self._forget_old_events()
        if first:
            self._seed(session.recent[0][1] if session.recent else None)
        # Sending an unread frame again, and not a copy, keeps the truth pointing at the one that the client reads.
        self.outgoing.extend(Frame(frame.payload) if frame.read else frame for _, frame in session.recent)
        self._carry_missed_seconds()

    def _carry_missed_seconds(self) -> None:
        """The total is cumulative, so what a frame lost for good would have added comes with the next one."""
        session, seconds, missed = self._session, self.truth.seconds, 0.0
        for index in session.bills:
            frame, added = seconds[index]
            if frame.read or frame in self.outgoing:
                seconds[index], missed = (frame, added + missed), 0.0
            else:
                seconds[index], missed = (frame, 0.0), missed + added
        session.billed_seconds -= missed

    def _close_session(self, reason: str, echo: str | None = None) -> None:
        session = self._session
        self._trigger("SIM-1", reason in ("expired", "connection_lost") and self._owes_reply)
        for append in session.voice.appends:
            self._error("session_closed", "The session ended with the append still pending.", echo=append.event_id)
        self._bill_seconds("session.closed", echo, reason=reason, session=session.resource)
        session.finalized = True
        self._end_session()
        self._close(1000)

    def _end_session(self) -> None:
        self._session.over, self._pausing = True, False
        for entry in self._session.conversation:
            if isinstance(entry, Response) and entry.status == "open":
                entry.status = "lost"


def _survives_fork(entry: Item | Response, stored: Session) -> bool:
    if isinstance(entry, Item):
        return True
    return entry.status != "lost" and not any(call.id in stored.backend.unanswered for call in entry.calls)
