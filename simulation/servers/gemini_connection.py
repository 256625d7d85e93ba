"""A Gemini Live connection from upgrade to close: keys, the handshake, resumption and time limits."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

from turnlog.simulation.servers import gemini_frames as frames
from turnlog.simulation.servers.base import Server, move
from turnlog.simulation.servers.gemini_schema import Refused
from turnlog.simulation.servers.gemini_setup import GEMINI_API, Setup, read_setup
from turnlog.simulation.servers.gemini_state import Floor, Handle, Session
from turnlog.simulation.servers.truth import Frame, Item, Json, Response, Truth

HANDLE_SECONDS = 2 * 3600
NOTICE_SECONDS = 50.0
_CLOSE_REASON_BYTES = 123  # all that a WebSocket close frame holds


class GeminiConnection(Server):
    VARIANTS: ClassVar[Mapping[str, Sequence[object]]] = {
        "answer_per_result": (False, True),
        "every_turn_completes": (True, False),
        "context_interrupts": (False, True),
        "barge_in_spares_calls": (True, False),
        "resumes_past_handle": (True, False),
    }

    def __init__(
        self,
        truth: Truth | None = None,
        *,
        lifetime: float = 600.0,
        session_lifetime: float = 900.0,
        answer_per_result: bool = False,
        every_turn_completes: bool = True,
        context_interrupts: bool = False,
        barge_in_spares_calls: bool = True,
        resumes_past_handle: bool = True,
        refuses_history: bool = False,
        refuses_overlapping_resume: bool = False,
        refuses_input_during_call: bool = False,
    ) -> None:
        """
        Args:
            lifetime: Seconds that a connection lasts.
            session_lifetime: Seconds that a session lasts, over all its connections, without context compression.
            answer_per_result: Each result of a non-blocking batch gets its own answer. Otherwise one follows the last.
            every_turn_completes: A turn that is cut before any output gets its own `interrupted` and `turnComplete`,
                and each queued typed turn its own reply. Otherwise it merges into the next without a trace.
            context_interrupts: Content without `turnComplete` cuts a reply too, on models whose typed turns do.
            barge_in_spares_calls: Speech cancels only the blocking calls.
            resumes_past_handle: On 3.1, a resumed session knows what came after its handle.
            refuses_history: Close with 1007 on history, even if `historyConfig` announced it (F9).
            refuses_overlapping_resume: Close a resume with 1011 if the earlier socket was still open (F10).
            refuses_input_during_call: Close with 1008 on `realtimeInput` while a blocking call is open (F16).
        """
        super().__init__(truth)
        self.lifetime = lifetime
        self.session_lifetime = session_lifetime
        self.answer_per_result = answer_per_result
        self.every_turn_completes = every_turn_completes
        self.context_interrupts = context_interrupts
        self.barge_in_spares_calls = barge_in_spares_calls
        self.resumes_past_handle = resumes_past_handle
        self.refuses_history = refuses_history
        self.refuses_overlapping_resume = refuses_overlapping_resume
        self.refuses_input_during_call = refuses_input_during_call
        self.setup = Setup()
        self._floor = Floor()
        self._session = Session(self.connection)
        self._handles: dict[str, Handle] = {}
        self._key = ""
        self._overlaps = False
        self._opened("")

    @property
    def closes_at(self) -> float:
        return min(self._deadline, self._session.ends_at)

    def advance(self, now: float) -> None:
        super().advance(now)
        if not self.ready:
            return
        if now >= self.closes_at:
            self.expire()
        elif not self._warned and self.closes_at - now <= min(NOTICE_SECONDS, self.lifetime / 10):
            self.go_away(self.closes_at - now)

    def disconnect(self) -> None:
        if self.ready:
            self._note("SIM-1", self._floor.turn or self._floor.due)
            self._note("F5", self._session.open_calls)
        self._floor = Floor()
        super().disconnect()

    @move(lambda server: server.setup.model.modern or server.setup.resumption is not None, weight=1)
    def issue_handle(self) -> None:
        """Send a resumption handle. During a turn, the older models send an update without one."""
        turn = self._floor.turn
        update: Json = {}
        if self.setup.model.modern or not turn:
            name = f"handle-{self._serial()}"
            covers = turn.start if turn else len(self.conversation)
            self._handles[name] = Handle(self._session, self.connection, covers, self.now)
            update = {"newHandle": name, "resumable": True}
            if self.setup.resumption and self.setup.resumption.get("transparent"):
                update["lastConsumedClientMessageIndex"] = str(self._received)
        self._send({"sessionResumptionUpdate": update})

    @move(lambda server: server._handles, weight=1, fault=True)
    def forget_handles(self) -> None:
        """No handle issued so far will resume its session."""
        self._handles.clear()

    @move(lambda server: server.setup.model.bare_frames, weight=1)
    def send_bare_frame(self) -> None:
        self._send({})

    @move(lambda server: not server._warned, weight=1, fault=True)
    def go_away(self, seconds: float = 5.0) -> None:
        """Announce the close, which `advance` brings about when the time is up."""
        self._warned = True
        self._deadline = min(self.closes_at, self.now + seconds)
        self._send({"goAway": {"timeLeft": frames.duration(self._deadline - self.now)}})
        self._note("F10")

    @move(lambda server: True, weight=1, fault=True)
    def expire(self) -> None:
        self._close(*self.setup.model.expiry)

    @move(lambda server: True, weight=1, fault=True)
    def crash(self) -> None:
        self._close(1011, "Internal error encountered.")

    @move(lambda server: True, weight=1, fault=True)
    def exhaust_quota(self) -> None:
        """Close for a reason that no redial cures."""
        self._note("SIM-15", self._floor.turn and self._floor.due)
        self._close(1011, "RESOURCE_EXHAUSTED: You exceeded your current quota.")

    def _refuse_upgrade(self, path: str, headers: Mapping[str, str]) -> int | None:
        if ".v1." in path:
            return 404
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if not (scheme == "Token" or (scheme == "Bearer" and GEMINI_API not in path)):
            token = ""
        if token == "wrong-key":
            return 401
        if not (key := headers.get("x-goog-api-key") or token):
            return 403
        self._key, self._overlaps = key, self.open
        return None

    def _opened(self, path: str) -> None:
        self._path = path
        self._deadline = self.now + self.lifetime
        self._warned = False
        self._received = 0  # frames since `setup`
        self._audio = bytearray()
        self._audio_rate = 16000

    def _close(self, code: int, reason: str = "") -> Frame:
        return super()._close(code, reason.encode()[:_CLOSE_REASON_BYTES].decode(errors="ignore"))

    def _note(self, trigger: str, happened: object = True) -> None:
        if happened:
            self.truth.triggers.append(trigger)

    def _was_read(self, frame: Frame | None) -> bool:
        """Whether the client had read `frame` when it wrote the one in hand."""
        return frame is not None and frame.read_tick is not None and frame.read_tick <= self.sent_tick

    def _set_up(self, body: Json) -> None:
        if self._key == "wrong-key":
            raise Refused("API key not valid. Please pass a valid API key.", knowable=False)
        self.setup = setup = read_setup(body, self._path)
        if handle := (setup.resumption or {}).get("handle"):
            self._resume(handle)
        else:
            ends_at = math.inf if setup.compresses else self.now + self.session_lifetime
            self._session = Session(self.connection, ends_at)
        self._floor.taking_history = setup.history_first
        self.ready = True
        self._send({"setupComplete": {"sessionId": frames.uuid(self._serial())} if setup.vertex else {}})

    def _resume(self, name: str) -> None:
        if self._overlaps and self.refuses_overlapping_resume:
            self._note("F10")
            raise Refused("Internal error encountered.", 1011)
        handle = self._handles.get(name)
        if not handle or self.now >= min(handle.issued_at + HANDLE_SECONDS, handle.session.ends_at):
            raise Refused("BidiGenerateContent session not found", 1008, knowable=False)
        model, session = self.setup.model, handle.session
        if self.resumes_past_handle if model.resumes_past_handle is None else model.resumes_past_handle:
            kept = self.truth.conversations[session.connection]
        else:
            kept = self.truth.conversations[handle.connection][: handle.covers]
        forgotten = session.seeded_functions if model.function_history == "forgotten_on_resume" else set()
        self.conversation.extend(entry for entry in kept if entry not in forgotten)
        self._floor.unanswered = _left_unanswered(self.conversation)
        if model.stuck_on_open_call:
            self._floor.stale_calls = {id: session.calls[id] for id in session.open_calls}
        else:
            session.open_calls.clear()
        session.connection = self.connection
        self._session = session


def _left_unanswered(conversation: list[Item | Response]) -> list[Item]:
    """What a restored conversation would take up if asked for a reply. It never does so by itself."""
    waiting: list[Item] = []
    for entry in conversation:
        if isinstance(entry, Response):
            if entry.final and entry.status != "lost" and (entry.status != "cancelled" or entry.words):
                waiting = [item for item in waiting if item not in entry.answers]
        elif entry.kind in ("assistant", "tool_call"):
            waiting = []
        elif entry.kind != "image":
            waiting.append(entry)
    return waiting
