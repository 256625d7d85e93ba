"""Builds a log from a capture of another client's call. It watches, and decides nothing."""

from collections.abc import Callable
from typing import Any

import msgspec

from turnlog.core import events as ev
from turnlog.core import jsontext
from turnlog.core.adapter import Adapter, AudioReceived, Followed, Link
from turnlog.core.ledger import Ledger
from turnlog.core.speaker import Speaker
from turnlog.core.values import Json, Message, PastCall, Problem, Request, Said, Setup, ToolOutput

_OBJECT = msgspec.json.Decoder(Json)


class Follower:
    def __init__(self, ledger: Ledger, setup: Setup, new_adapter: Callable[[Setup, Link], Adapter[Any]]) -> None:
        self._ledger = ledger
        self._setup = setup
        self._new_adapter = new_adapter
        self._link = Link(
            ledger.log.clock,
            response_ids=ledger.lifecycle.response_ids,
            images=ledger.images.kept,
            store_image=ledger.store_image,
        )
        self._adapter = new_adapter(setup, self._link)
        self._speaker = Speaker(ledger, setup.output_format, hold_audio=False)
        self._unseeded: list[Said] | None = None  # while a later connection may still be getting its seed
        self._configured = False

    def use_model(self, model: str) -> None:
        """Between connections: the call failed over."""
        if model != self._setup.model:
            self._adapter = self._new_adapter(Setup(model=model), self._link)
            self._take()

    def advance(self, now: float) -> None:
        clock = self._ledger.log.clock
        while self._adapter.deadline <= now:
            clock.now = max(clock.now, self._adapter.deadline)
            self._adapter.tick()
            self._take()
        clock.now = max(clock.now, now)

    def received(self, frame: bytes) -> None:
        try:
            self._adapter.receive(frame)
        except jsontext.Malformed as error:
            self._ledger.record(ev.FrameSkipped(Problem("malformed_frame", str(error))))
        self._take()

    def sent(self, frame: bytes) -> None:
        try:
            commands = list(self._adapter.follow(jsontext.decode(_OBJECT, frame)))
        except jsontext.Malformed as error:
            commands = []
            self._ledger.record(ev.FrameSkipped(Problem("malformed_frame", str(error))))
        self._take()
        for command in commands:
            self._follow(command)
            self._take()
        self._adapter.flush()
        self._take()

    def closed(self, code: int, reason: str) -> None:
        ending = self._adapter.diagnose(code, reason)
        self._close()
        # Whether the other client sends these again is its own affair; if it does, they count as seed.
        for id, content in self._ledger.outbox.in_flight.copy().items():
            if isinstance(content, Said):
                self._ledger.record(ev.InputJoined(id, confirmed=False))
        self._ledger.drop(ev.ConnectionDropped(ending.reason, ending.error, code))
        self._ledger.forget_unseeded_calls()
        self._unseeded = [said for _, said in self._ledger.conversation.seed()[0]] or None
        self._link.serial = self._ledger.log.length
        self._adapter = self._new_adapter(self._setup, self._link)

    def end(self) -> None:
        self._close()
        self._ledger.end(ev.SessionEnded("closed"))

    def _close(self) -> None:
        self._adapter.close()
        self._take()

    def _follow(self, command: Followed) -> None:
        ledger, content = self._ledger, command.content
        if isinstance(content, Said) and self._is_seed(content, command):
            self._adapter.send_seed("seed", content)
            return
        if isinstance(content, ToolOutput) and (call := ledger.rounds.calls.get(content.call_id)):
            if call.output:
                return
            ledger.finish_call(id := call.id, content.status, content.output)
            if call.voided:
                return
        elif command.seed and isinstance(content, Said):
            ledger.add_history(content)
            return
        elif isinstance(content, Request) and self._unasked_results():
            id = ""
        else:
            id = ledger.queue(content, command.respond)
        if id:
            ledger.record(ev.InputSent(id))
        if not isinstance(content, Request):
            self._adapter.send(id, content)
            self._take()
        if command.respond:
            self._unseeded = None
            causes = tuple(
                cause for cause in [*self._unasked_results(), id] if cause and cause not in ledger.outbox.asked
            )
            if causes:
                ledger.record(ev.ReplyRequested(causes))
                self._adapter.request(causes)

    def _unasked_results(self) -> list[str]:
        ledger = self._ledger
        unasked = [cause for cause in ledger.conversation.causes() if cause not in ledger.outbox.asked]
        return [cause for cause in unasked if cause in ledger.rounds.calls and ledger.rounds.calls[cause].output]

    def _is_seed(self, said: Said, command: Followed) -> bool:
        """Whether a later connection is being told something that history has."""
        if self._unseeded is None or command.respond:
            return False
        if isinstance(said, ToolOutput):
            return said.call_id not in self._ledger.rounds.unfinished
        if command.seed or isinstance(said, PastCall) or said.role == "assistant":
            return True
        for index, known in enumerate(self._unseeded):
            if isinstance(known, Message) and known.role != "assistant" and known.text.split() == said.text.split():
                del self._unseeded[: index + 1]
                return True
        return False

    def _take(self) -> None:
        adapter = self._adapter
        adapter.frames.clear()
        taken, adapter.events = adapter.events, []
        if adapter.setup != self._setup or (taken and not self._configured):
            self._setup, self._configured = adapter.setup, True
            self._speaker = Speaker(self._ledger, self._setup.output_format, hold_audio=False)
            self._ledger.record(ev.SessionConfigured(self._setup))
        for item in taken:
            if isinstance(item, AudioReceived):
                self._speaker.add(item.response_id, item.data)
                self._speaker.chunks.clear()
            elif isinstance(item, ev.Event):
                self._ledger.record(item)
                if isinstance(item, ev.ResponseStarted) or (isinstance(item, ev.ConnectionOpened) and item.resumed):
                    self._unseeded = None
