"""A simulated Gemini Live provider, on the Gemini API and on Vertex AI: the connection, and which part gets each frame.

The model named in `setup` selects the behaviour (`models.py`). Each part builds on those before it in `PARTS`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.composed import Composed
from turnlog.simulation.servers.gemini import frames
from turnlog.simulation.servers.gemini.faults import Faults
from turnlog.simulation.servers.gemini.inputs import Inputs
from turnlog.simulation.servers.gemini.line import Line, Variant
from turnlog.simulation.servers.gemini.schema import INVALID_ARGUMENT, Refused, read_frame, unknown_field
from turnlog.simulation.servers.gemini.sessions import Sessions
from turnlog.simulation.servers.gemini.setup import AFFECTIVE_DIALOG, GEMINI_API, read_setup
from turnlog.simulation.servers.gemini.speech import Speech
from turnlog.simulation.servers.gemini.tools import ToolCalls
from turnlog.simulation.servers.gemini.transcripts import Transcripts
from turnlog.simulation.servers.gemini.turns import Turns
from turnlog.simulation.servers.truth import Json, Response, Truth

NOTICE_SECONDS = 50.0
_UNKNOWNS = "answer_per_result every_turn_completes context_interrupts barge_in_spares_calls resumes_past_handle"


class GeminiServer(Line, Composed):
    VARIANTS: ClassVar[Mapping[str, Sequence[object]]] = {
        name: (getattr(Variant, name), not getattr(Variant, name)) for name in _UNKNOWNS.split()
    }
    PARTS: ClassVar[dict[str, Any]] = {
        "sessions": Sessions,
        "transcripts": Transcripts,
        "turns": Turns,
        "faults": Faults,
        "calls": ToolCalls,
        "speech": Speech,
    }

    def __init__(self, truth: Truth | None = None, **variant: Any) -> None:
        super().__init__(truth, **variant)
        self.sessions = Sessions(self)
        self._key, self._overlaps = "", False
        self._opened("")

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
        self._path, self._deadline, self._warned, self.received = path, self.now + self.variant.lifetime, False, 0
        self.transcripts = Transcripts(self)
        self.turns = Turns(self, self.sessions, self.transcripts)
        self.faults, self.calls = Faults(self, self.turns), ToolCalls(self, self.turns)
        self.speech = Speech(self, self.transcripts, self.turns)
        self.inputs = Inputs(self, self.turns, self.speech)

    def disconnect(self) -> None:
        if self.ready:
            self.note("SIM-1", self.turns.turn or self.turns.due)
            self.note("F5", self.session.open_calls)
        super().disconnect()
        self._opened(self._path)  # a drop loses all that was under way

    # Time limits

    @property
    def closes_at(self) -> float:
        return min(self._deadline, self.session.ends_at)

    def advance(self, now: float) -> None:
        super().advance(now)
        if self.ready and now >= self.closes_at:
            self.expire()
        elif (
            self.ready and not self._warned and self.closes_at - now <= min(NOTICE_SECONDS, self.variant.lifetime / 10)
        ):
            self.go_away(self.closes_at - now)

    @move(lambda server: not server._warned, weight=1, fault=True)
    def go_away(self, seconds: float = 5.0) -> None:
        """Announce the close, which `advance` brings about when the time is up."""
        self._warned, self._deadline = True, min(self.closes_at, self.now + seconds)
        self.send({"goAway": {"timeLeft": frames.duration(self._deadline - self.now)}})
        self.note("F10")

    @move(lambda server: True, weight=1, fault=True)
    def expire(self) -> None:
        self.close(*self.setup.model.expiry)

    @move(lambda server: server.setup.model.bare_frames, weight=1)
    def send_bare_frame(self) -> None:
        self.send({})

    # The client's frames

    def receive(self, frame: Json) -> None:
        handlers = {
            "setup": self._set_up,
            "clientContent": self.inputs.client_content,
            "realtimeInput": self.inputs.realtime_input,
            "toolResponse": self.calls.tool_response,
            "contextUpdate": self._context_update,
        }
        try:
            kind, body = read_frame(frame)
            if (kind == "setup") == self.ready:
                raise Refused(f"{INVALID_ARGUMENT} The first message, and no other, must be setup.")
            if self.ready and self.setup.affective_dialog and self.setup.model.affective_dialog == "refused_late":
                raise Refused(AFFECTIVE_DIALOG)
            self.received += self.ready
            handlers[kind](body)
        except Refused as refused:
            self.refusal(refused.reason, knowable=refused.knowable)
            self.close(refused.code, refused.reason)

    def _set_up(self, body: Json) -> None:
        if self._key == "wrong-key":
            raise Refused("API key not valid. Please pass a valid API key.", knowable=False)
        self.setup = setup = read_setup(body, self._path)
        self.turns.unanswered = self.sessions.begin_session(overlaps=self._overlaps)
        self.inputs.taking_history, self.ready = setup.history_first, True
        self.send({"setupComplete": {"sessionId": frames.uuid(self.serial())} if setup.vertex else {}})

    def _context_update(self, body: Json) -> None:
        if not self.setup.model.context_update:
            raise unknown_field("contextUpdate", "message")
        self.setup.update(body.get("systemInstruction"), body["tools"].get("tools", []) if "tools" in body else None)

    # What every server offers

    def proceed(self) -> bool:
        # As recorded, the newer models send a transcript whole, and just before the activity ends.
        first = ["transcribe_rest"] if self.setup.model.modern else []
        silent = "say_last" if frames.brackets_transcript(self.setup) else "say"
        owed = [*first, "user_stops", "transcribe", "begin", "finish", "complete_turn", silent]
        if name := next(filter(self.can, owed), None):
            getattr(self, name)()
        return name is not None

    @property
    def generating(self) -> Response | None:
        return self.turns.generating

    @property
    def tools(self) -> dict[str, Json]:
        return {name: tool.parameters for name, tool in self.setup.tools.items()}

    @property
    def instructions(self) -> str:
        return self.setup.instructions

    @property
    def switches(self) -> dict[str, bool]:
        own = self.setup
        hears = {"detects": own.detects_voice, "barges_in": own.detects_voice and own.barge_in}
        return {"speaks": own.speaks, **hears} | ({} if own.model.modern else {"transcribes": own.transcribes_input})

    def microphone(self) -> tuple[bytes, str, int]:
        audio, self.speech.audio = bytes(self.speech.audio), bytearray()
        return audio, "pcm16", self.speech.rate
