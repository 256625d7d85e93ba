"""A provider of OpenAI's Realtime protocol that detects turns, and has the fault that a call's plan gives it."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import msgspec
import pybase64
from scripts import Frames, Json, Realtime
from silence_apps import SECOND_MODEL, Plan
from silence_caller import ANSWER, FAULTY_QUESTION, FRAME_BYTES, FRAME_SECONDS, MICROPHONE, OUTAGE_AFTER_SECONDS, WORDS
from websockets.frames import DATA_OPCODES
from websockets.http11 import Request
from websockets.protocol import State
from websockets.server import ServerProtocol

DIAL_SECONDS = 0.3  # as over a real network, or a break before a make would cost nothing
QUIET_FRAMES = 5  # that end a turn
TRANSCRIPT_SECONDS = 0.2
THINK_SECONDS = 0.3
LONG_THINK_SECONDS = 9
SLOW_PONG_SECONDS = 20
OVERLOAD_SECONDS = 1

_PONG = b"\x8a"
_numbers = itertools.count(1)


@dataclass
class Call:
    """What the provider knows of a call, over all its connections."""

    plan: Plan
    dials: int = 0
    struck_at: float | None = None
    frames: list[int] = field(default_factory=list)
    heard_at: float = 0
    gap: float = 0  # from the last frame of the microphone on one connection to the first on the next

    def strikes(self) -> bool:
        """A fault comes once."""
        if is_first := self.struck_at is None:
            self.struck_at = time.monotonic()
        return is_first

    def struck_within(self, seconds: float) -> bool:
        return self.struck_at is not None and time.monotonic() < self.struck_at + seconds

    def refuses(self, path: str) -> bool:
        if self.plan.fault == "fallback":
            return self.struck_at is not None and SECOND_MODEL not in path
        return self.plan.fault == "outage" and self.struck_within(self.plan.outage_seconds)


class Conversation(Realtime):
    def __init__(self, lifetime: float) -> None:
        super().__init__()
        self._session |= {"expires_at": int(time.time() + lifetime)}
        self.words: list[str] = []  # of all the user's turns, whether heard or told

    def commit(self, id: str) -> Frames:
        item = {"id": id, "type": "message", "role": "user", "content": [{"type": "input_audio"}]}
        yield {"type": "input_audio_buffer.committed", "item_id": id, "previous_item_id": self._last_item}
        yield from self.add(item)

    def add(self, item: Json) -> Frames:
        item = {"id": f"item_{next(_numbers)}", **item, "status": "completed"}
        if item.get("role") == "user":
            self.words += " ".join(part.get("text") or part.get("transcript") or "" for part in item["content"]).split()
        previous, self._last_item = self._last_item, item["id"]
        for kind in ("added", "done"):
            yield {"type": f"conversation.item.{kind}", "previous_item_id": previous, "item": item}

    @property
    def latest(self) -> int:
        return int(self.words[-1].partition(".")[0]) if self.words else 0

    def _speak(self) -> Frames:
        words = [word for word in self.words if word.startswith(f"{self.latest}.")]
        label = ANSWER.pack(next(_numbers) % 2**15, self.latest, len(words), len(set(words)))
        yield self._word("Yes.", 0)
        yield from [self._audio(pybase64.b64encode_as_string(label * (FRAME_BYTES // len(label))))] * 10


class Connection(asyncio.Protocol):
    _transport: asyncio.Transport
    _call: Call
    _talk: Conversation

    def __init__(self, calls: Mapping[str, list[Call]]) -> None:
        self._calls, self._socket = calls, ServerProtocol()
        self._microphone = b""
        self._turn, self._heard, self._quiet = "", list[str](), 0
        self._response: list[Json] = []  # the frames that the active one has yet to send
        self._is_stuck = self._is_frozen = self._has_slow_pongs = self._has_listened = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._socket.receive_data(data)
        for event in self._socket.events_received():
            if isinstance(event, Request):
                self._later(DIAL_SECONDS, lambda request=event: self._open(request))
            elif event.opcode in DATA_OPCODES and self._is_live():
                self._take(msgspec.json.decode(event.data))
        self._send()

    def _is_live(self) -> bool:
        return not (self._is_frozen or self._transport.is_closing())

    def _later(self, seconds: float, act: Callable[[], object]) -> None:
        asyncio.get_running_loop().call_later(seconds, lambda: self._is_live() and act())

    def _send(self, frames: Iterable[Json] = ()) -> None:
        for frame in frames if self._socket.state is State.OPEN else ():
            self._socket.send_text(msgspec.json.encode({"event_id": f"event_{next(_numbers)}"} | frame))
        for piece in self._socket.data_to_send() if self._is_live() else ():
            if piece.startswith(_PONG) and self._has_slow_pongs:
                self._later(SLOW_PONG_SECONDS, lambda pong=piece: self._transport.write(pong))
            else:
                self._transport.write(piece) if piece else self._transport.close()

    def _open(self, request: Request) -> None:
        _, library, number, *_ = request.path.partition("?")[0].split("/")
        call = self._call = self._calls[library][int(number)]
        call.dials += 1
        if call.refuses(request.path):
            self._socket.send_response(self._socket.reject(503, "The service is down."))
            return self._send()
        self._socket.send_response(self._socket.accept(request))
        self._talk, self._has_slow_pongs = Conversation(call.plan.lifetime), "slow_pongs" in call.plan.fault
        self._later(call.plan.lifetime, self._expire)
        return self._send(self._talk.greet())

    def _expire(self) -> None:
        self._refuse("session_expired", "Your session hit the maximum duration.")
        if self._socket.state is State.OPEN:
            self._socket.send_close(1001)
        self._send()

    def _refuse(self, code: str, message: str, event_id: str | None = None) -> None:
        error = {"type": "invalid_request_error", "code": code, "message": message, "event_id": event_id}
        self._send([{"type": "error", "error": error}])

    def _take(self, frame: Json) -> None:
        match frame["type"]:
            case "input_audio_buffer.append":
                self._microphone += pybase64.b64decode(frame["audio"])
                while len(self._microphone) >= FRAME_BYTES and self._is_live():
                    self._listen(*MICROPHONE.unpack_from(self._microphone))
                    self._microphone = self._microphone[FRAME_BYTES:]
            case "conversation.item.create":
                self._send(self._talk.add(frame["item"]))
            case "conversation.item.truncate":
                self._send([frame | {"type": "conversation.item.truncated"}])
            case "response.create" if self._response:
                self._refuse("conversation_already_has_active_response", "One is active.", frame.get("event_id"))
            case "response.create":
                self._respond(frame)
            case "response.cancel" if not self._response:
                self._refuse("response_cancel_not_active", "None is active.", frame.get("event_id"))
            case "response.cancel":
                self._end_response("cancelled", reason="client_cancelled")
            case "conversation.item.retrieve":
                pass
            case _:
                self._send(self._talk.answer(frame))

    def _listen(self, hundreds: int, units: int, question: int, word: int) -> None:
        call = self._call
        call.frames.append(hundreds * 100 + units)
        now = time.monotonic()
        if call.heard_at and not self._has_listened:
            call.gap = max(call.gap, now - call.heard_at - FRAME_SECONDS)
        call.heard_at, self._has_listened = now, True
        cut_words = {"drop": WORDS - int(call.plan.phase * WORDS), "fallback": WORDS, "freeze": WORDS}
        if (question, word) == (FAULTY_QUESTION, cut_words.get(call.plan.fault)) and call.strikes():
            self._is_frozen = call.plan.fault == "freeze"
            self._transport.pause_reading() if self._is_frozen else self._transport.abort()
        elif question:
            if not self._turn:
                self._turn = f"item_{next(_numbers)}"
                self._send([{"type": "input_audio_buffer.speech_started", "item_id": self._turn, "audio_start_ms": 0}])
                self._end_response("cancelled", reason="turn_detected")
            self._heard.append(f"{question}.{word}")
            self._quiet = 0
        elif self._turn:
            self._quiet += 1
            if self._quiet == QUIET_FRAMES:
                self._end_turn()

    def _end_turn(self) -> None:
        id, words, self._turn, self._heard = self._turn, self._heard, "", []
        self._talk.words += words
        self._send([{"type": "input_audio_buffer.speech_stopped", "item_id": id, "audio_end_ms": 100 * len(words)}])
        self._send(self._talk.commit(id))
        transcript = {"type": "conversation.item.input_audio_transcription.completed", "transcript": " ".join(words)}
        transcript |= {"item_id": id, "content_index": 0, "usage": {"type": "duration", "seconds": 2}}
        self._later(TRANSCRIPT_SECONDS, lambda: self._send([transcript]))
        if not self._response:
            self._respond({"type": "response.create"})

    def _respond(self, request: Json) -> None:
        call, fault = self._call, self._call.plan.fault
        created, *rest = self._talk.answer(request)
        self._response = rest
        self._send([created])
        may_strike = fault in ("overload", "stall", "endless", "endless_typed")
        strikes = may_strike and self._talk.latest == FAULTY_QUESTION and call.strikes()
        if fault == "overload" and call.struck_within(OVERLOAD_SECONDS):
            error = {"type": "tokens", "code": "rate_limit_exceeded", "message": "Rate limit reached."}
            self._end_response("failed", error=error)
        elif strikes and fault == "stall":
            self._is_stuck = True
        else:
            think = LONG_THINK_SECONDS if "long_thinks" in fault else THINK_SECONDS
            self._later(think, lambda: self._response is rest and self._speak(rest[:-1] if strikes else rest))

    def _speak(self, frames: list[Json]) -> None:
        self._response = []
        self._send(frames)
        if self._call.plan.fault == "outage":
            self._later(OUTAGE_AFTER_SECONDS, lambda: self._call.strikes() and self._transport.abort())

    def _end_response(self, status: str, **details: object) -> None:
        if self._response and not self._is_stuck:
            done = self._response[-1]
            done["response"] |= {"status": status, "status_details": {"type": status, **details}, "output": []}
            self._speak([done])
