"""A self-hosted cascade, after Hugging Face's speech-to-speech 1.1.0: from calls to it, and from its source.

It needs no key, and accepts settings that it then ignores. A pause is not yet the end of a turn: nothing reports it,
the caller can go on, and the stop, the commit and the transcript all come when the reply has its first output. From
that pause until the reply's end, a request is refused and items are put off.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.realtime.items import Items
from turnlog.simulation.servers.realtime.line import Line
from turnlog.simulation.servers.realtime.output import Output, Outputs, Reply
from turnlog.simulation.servers.realtime.responses import ALREADY_ACTIVE, Responses
from turnlog.simulation.servers.realtime.rules import Refused
from turnlog.simulation.servers.realtime.server import RealtimeServer, either_way
from turnlog.simulation.servers.realtime.shapes import OpenAIShapes, Settings
from turnlog.simulation.servers.realtime.speech import CommittedSpeech
from turnlog.simulation.servers.truth import Item, Json

_PCM = ("pcm16", 24000)
_UNSET_PART = dict.fromkeys(("audio", "detail", "image_url", "text", "transcript"))  # it writes every field


class SelfHostedShapes(OpenAIShapes):
    DEFAULT_MODEL = "local"
    RENAMED: ClassVar[Mapping[str, str]] = {"conversation.item.added": "conversation.item.created"}
    PADS_DELTAS = ITEM_DONE = REPORTS_LIMITS = False

    def new_session(self, id: str, model: str, expires_at: int) -> Json:
        return {key: value for key, value in super().new_session(id, model, expires_at).items() if key != "expires_at"}

    def event(self, kind: str, serial: int, fields: Json) -> Json:
        if "part" in fields:
            fields["part"] = {"audio": "", "text": None} | fields["part"]
        return super().event(kind, serial, fields | ({"logprobs": None} if kind.endswith(".completed") else {}))

    def item(self, item: Json) -> Json:
        parts = {"content": [_UNSET_PART | part for part in item["content"]]} if "content" in item else {}
        return {"object": "realtime.item", "status": None} | item | parts

    def response(self, body: Json, session: Json, conversation_id: str | None) -> Json:
        ending = {"type": body["status"], "reason": None, "error": None} | (body["status_details"] or {})
        filled = {"status_details": body["usage"] and ending, "usage": body["usage"] or self.usage(0, False, False)}
        return super().response(body | filled, session, conversation_id)

    def usage(self, scale: int, speaks: bool, thinks: bool) -> Json:
        return super().usage(scale, speaks, thinks=False)

    def settings(self, session: Json) -> Settings:
        asked = super().settings(session)
        detection = asked.detection or {"type": "server_vad", "create_response": True, "interrupt_response": True}
        return replace(asked, input=_PCM, output=_PCM, detection=detection, transcribes=True)

    def error(self, refused: Refused, event_id: object, serial: int) -> Json:
        return {"type": refused.code, "code": None, "message": refused.message, "param": None, "event_id": event_id}


class WholeCalls(Outputs):
    def stream(self, reply: Reply, output: Output, length: int, omitted: tuple[str, ...] = ()) -> None:
        """Arguments have no deltas."""
        output.text, output.unsent = output.text + output.unsent[:length], output.unsent[length:]


class HeldSpeech(CommittedSpeech):
    def __init__(self, line: Line, items: Items, outputs: Outputs, responses: Responses) -> None:
        super().__init__(line, items, outputs, responses)
        self._put_off: list[tuple[int, Json]] = []  # frames, each with the tick at which it was sent
        responses.watchers.append(self._take_put_off)

    @property
    def _paused(self) -> bool:
        return bool(self._turn and self._turn.paused)

    @property
    def _unshown_reply(self) -> None:
        """Its caller goes on only within a turn."""

    def proceed(self) -> bool:
        if self._paused:
            self.user_stops()
            return True
        return super().proceed()

    @move(lambda self: self._listening and not self._turn, weight=4)
    def user_starts(self, text: str | None = None) -> None:
        super().user_starts(text)

    @move(lambda self: self._speaking, weight=2)
    def user_pauses(self) -> None:
        self._open_turn.paused = True

    @move(lambda self: self._paused, weight=2)
    def user_resumes(self, text: str | None = None) -> None:
        turn = self._open_turn
        turn.paused, turn.item.text = False, f"{turn.item.text} {text or self._line.word('s')}"

    @move(lambda self: self._turn, weight=6)
    def user_stops(self) -> None:
        turn = self._open_turn
        super().user_stops()
        self._finish_transcript(turn, usage={"type": "duration", "seconds": turn.duration_ms / 1000})
        self._take_put_off()

    @move(lambda self: self._listening and not (self._turn or self._responses.active), weight=1, fault=True)
    def user_coughs(self) -> None:
        """A turn in which no words are found is committed, and gets no reply."""
        self.user_starts("")
        self._emit_stop(turn := self._open_turn)
        self._commit(turn)
        self._finish_transcript(turn)
        self._items.unanswered.remove(turn.item)

    def on_conversation_item_create(self, frame: Json) -> None:
        self._put_off.append((self._line.sent_tick, frame))
        self._take_put_off()

    def _take_put_off(self) -> None:
        now = self._line.sent_tick
        while self._put_off and not (self._paused or self._responses.active):
            self._line.sent_tick, frame = self._put_off.pop(0)
            try:
                self._items.on_conversation_item_create(frame)
            except Refused as refused:
                self._line.refusal(f"{refused.code}: {refused.message}")
                self._items.refuse(refused, frame | {"event_id": None})
        self._line.sent_tick = now

    def on_response_create(self, frame: Json) -> None:
        if self._paused:
            raise Refused(ALREADY_ACTIVE, "Another response is in progress or pending.", knowable=False)
        facts = self._line.conversation
        results = {fact.call_id for fact in facts if isinstance(fact, Item) and fact.kind == "tool_result"}
        made = [call for fact in facts for call in getattr(fact, "calls", ()) if call.completed]
        pending = [call.completed for call in made if call.id not in results]
        if pending and not self._responses.active:
            raise Refused("function_call_output_pending", "Function call outputs are pending.", None, pending[0], False)
        self._responses.on_response_create(frame)

    def on_conversation_item_truncate(self, frame: Json) -> None:
        """It is accepted, and the whole reply is kept."""


class SelfHostedServer(RealtimeServer):
    SHAPES = SelfHostedShapes()
    VARIANTS = either_way("refusal_names_request")
    DEFAULTS: ClassVar[Json] = {"lifetime": 86400, "cancel_precedes_start": True}
    PARTS = RealtimeServer.PARTS | {"outputs": WholeCalls, "speech": HeldSpeech}

    _dials_to_refuse = 0

    @move(lambda self: not self._dials_to_refuse, weight=1, fault=True)
    def fill_up(self, dials: int = 2) -> None:
        """Other callers take every slot, for the next few dials."""
        self._dials_to_refuse = dials

    def _refuse_upgrade(self, path: str, headers: Mapping[str, str]) -> int | None:
        return None

    def _greet(self, query: dict[str, str]) -> None:
        if not self._dials_to_refuse:
            super()._greet(query)
            return
        self._dials_to_refuse -= 1
        self.emit_error("session_limit_reached", None, "All 2 session slots are in use.")
        self._close(1008, "All session slots are in use")
