"""A Realtime server, put together from its parts: the connection, the session, and which part gets each frame.

Each part builds on those before it: `Items`, `Outputs`, `Responses`, `ToolCalls`, `HostedCalls`, `Speech`. A dialect
swaps some. A move, or the `on_*` method for a client's frame, is that of the last part that has one by that name.
"""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar
from urllib.parse import parse_qsl, urlsplit

from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.composed import Composed
from turnlog.simulation.servers.realtime.calls import ToolCalls
from turnlog.simulation.servers.realtime.hosted import HostedCalls
from turnlog.simulation.servers.realtime.items import Items
from turnlog.simulation.servers.realtime.line import Line, Variant
from turnlog.simulation.servers.realtime.output import Outputs
from turnlog.simulation.servers.realtime.responses import ALREADY_ACTIVE, Responses, TurnedDown
from turnlog.simulation.servers.realtime.rules import Refused, invalid
from turnlog.simulation.servers.realtime.speech import CommittedSpeech, Speech
from turnlog.simulation.servers.truth import Item, Json, Response, Truth


def query_of(path: str) -> dict[str, str]:
    return dict(parse_qsl(urlsplit(path).query))


def has_key(headers: Mapping[str, str], *, azure: bool = False) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    key = (azure and headers.get("api-key")) or (token if scheme == "Bearer" else "")
    return key not in ("", "wrong-key")


def either_way(*names: str) -> dict[str, Sequence[object]]:
    """Fields of `Variant`, each with its default first."""
    return {name: (getattr(Variant, name), not getattr(Variant, name)) for name in names}


class RealtimeServer(Composed, Line):
    VARIANTS: ClassVar[Mapping[str, Sequence[object]]] = either_way(
        *("refusal_names_request", "early_cancel_misses", "answers_overlap"),
        *("audio_leads", "closes_in_reverse", "limits_lead", "cancel_precedes_start", "slow_cancel"),
    )
    PARTS: ClassVar[dict[str, Any]] = {
        "items": Items,
        "outputs": Outputs,
        "responses": Responses,
        "calls": ToolCalls,
        "hosted": HostedCalls,
        "speech": CommittedSpeech,
    }

    def __init__(self, truth: Truth | None = None, **variant: Any) -> None:
        super().__init__(truth, **variant)
        self._ended_calls: set[str | None] = set()
        self._new_conversation(self.SHAPES.DEFAULT_MODEL)

    def _new_conversation(self, model: str) -> None:
        self.begin_session(model)
        self.items: Items = self.PARTS["items"](self)
        self._new_socket()

    def _new_socket(self) -> None:
        parts, items = self.PARTS, self.items
        items.connected()
        self.outputs: Outputs = parts["outputs"](self, items)
        self.responses: Responses = parts["responses"](self, items, self.outputs)
        self.calls: ToolCalls = parts["calls"](self, self.outputs, self.responses)
        self.hosted: HostedCalls = parts["hosted"](self, items, self.outputs, self.responses)
        self.speech: Speech = parts["speech"](self, items, self.outputs, self.responses)

    # The connection

    def _opened(self, path: str) -> None:
        query = query_of(path)
        if self.call_id is not None and self.call_id == query.get("call_id"):
            self.conversation.extend(self._kept)
        else:
            self._new_conversation(query.get("model", self.SHAPES.DEFAULT_MODEL))
        self._kept: list[Item | Response] = self.conversation
        self.call_id = query.get("call_id")
        self._greet(query)

    def _greet(self, query: dict[str, str]) -> None:
        if self.call_id is None:
            self.emit("session.created", session=self.SHAPES.greeting(self.session))

    def _call_is_gone(self, path: str) -> bool:
        return query_of(path).get("call_id") in self._ended_calls

    def disconnect(self) -> None:
        if self.open:
            self.speech.disconnected()
            self.responses.disconnected()
        super().disconnect()
        self._new_socket()

    def advance(self, now: float) -> None:
        super().advance(now)
        if self.open and now >= self.expires_at:
            self.expire()

    def receive(self, frame: Json) -> None:
        try:
            self.SHAPES.check(frame, "")  # which refuses any type that has no handler
            self._before_handling(frame)
            getattr(self, "on_" + frame["type"].replace(".", "_"))(frame)
        except TurnedDown as refused:
            event_id = frame.get("event_id") if self.variant.refusal_names_request else None
            seen = [fact for fact in self.conversation if isinstance(fact, Item)]
            self.truth.turned_down[self.emit_refusal(refused, event_id)] = seen
        except Refused as refused:
            self.refusal(f"{refused.code}: {refused.message}", refused.warning, knowable=refused.knowable)
            (self.responses if refused.code == ALREADY_ACTIVE else self.items).refuse(refused, frame)
        else:
            self.ready = self.open  # a client may also go ahead on the default configuration

    def _before_handling(self, frame: Json) -> None:
        """A well-formed frame has come."""

    def proceed(self) -> bool:
        return self.speech.proceed() or self.responses.proceed() or self.hosted.proceed()

    @property
    def generating(self) -> Response | None:
        return reply.record if (reply := self.responses.current) else None

    @property
    def tools(self) -> dict[str, Json]:
        return self.settings.tools

    @property
    def instructions(self) -> str:
        return str(self.session["instructions"])

    @property
    def switches(self) -> dict[str, bool]:
        own, detection = self.settings, self.settings.detection or {}
        barges_in = bool(detection) and detection.get("interrupt_response") is not False
        return {
            "speaks": own.speaks,
            "transcribes": own.transcribes,
            "detects": bool(detection),
            "barges_in": barges_in,
        }

    def microphone(self) -> tuple[bytes, str, int]:
        audio, self.speech.microphone = self.speech.microphone, bytearray()
        return bytes(audio), *self.settings.input

    @move(lambda self: True, weight=1, fault=True)
    def expire(self) -> None:
        self.trigger("F8")
        self._ended_calls |= {self.call_id} - {None}
        self._announce_expiry()

    @move(lambda self: True, weight=1, fault=True)
    def hang_up(self, code: int = 1000) -> None:
        """Close cleanly, with no error frame. On a sideband this is the end of the call."""
        self.trigger("F12")
        self._ended_calls |= {self.call_id} - {None}
        self._close(code)

    @move(lambda self: True, weight=1, fault=True)
    def exhaust_quota(self) -> None:
        """End the session for a reason that no redial cures."""
        self.emit_error("insufficient_quota", "insufficient_quota", "The account has no credit left.")
        self._close(1013, "insufficient_quota")

    @move(lambda self: self.call_id, weight=1)
    def press_key(self, key: str | None = None) -> None:
        """On a SIP call."""
        key = key or "0123456789*#"[self.serial() % 12]
        pressed = self.emit("input_audio_buffer.dtmf_event_received", event=key, received_at=int(self.now))
        self.truth.keys.append((pressed, key))

    def _announce_expiry(self) -> None:
        message = f"Your session hit the maximum duration of {self.variant.lifetime / 60:g} minutes."
        self.emit_error("invalid_request_error", "session_expired", message)
        self._close(1001, message)

    # The session

    def on_session_update(self, frame: Json) -> None:
        session = self.SHAPES.updated(self.session, frame["session"])
        if session["model"] != self.session["model"]:
            raise invalid(session["model"], "session.model", "the model that the session began with")
        self._take_update(frame["session"], session)
        self.configure(session)
        self.emit("session.updated", session=self.SHAPES.echo(session))

    def _take_update(self, update: Json, session: Json) -> None:
        """Refuse a well-formed update that does not suit the model or the moment."""
        if self.has_spoken and self.SHAPES.settings(session).voice != self.settings.voice:
            raise Refused("cannot_update_voice", "The voice cannot change once the conversation has assistant audio.")
        self.SHAPES.check_model(update, session["model"])
