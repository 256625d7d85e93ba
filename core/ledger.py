"""The one way into the log. It admits an event only if the lifecycles allow it, and adds what follows from it."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Protocol

from msgspec import structs

from turnlog.core import events as ev
from turnlog.core import limits
from turnlog.core.errors import LimitError
from turnlog.core.lifecycle import Lifecycle
from turnlog.core.log import Fold, Log, on
from turnlog.core.outbox import Outbox
from turnlog.core.rounds import Rounds
from turnlog.core.values import Clock, Commit, Content, ImageRef, Message, Problem, Said, Seed


class Conversation(Protocol):
    """What the core needs to read from the projections."""

    @property
    def folds(self) -> Iterable[Fold]: ...

    def causes(self) -> Mapping[str, float]:
        """What is waiting for an answer, and since when."""

    def seed(self) -> tuple[Seed, list[str]]:
        """The conversation as it was heard, and the ids of turns that have no words to give."""

    def has_blocked_content(self) -> bool: ...


class Images(Fold):
    """The newest images, which a new connection needs again."""

    def __init__(self) -> None:
        self.kept: dict[str, bytes] = {}

    @on(ev.ImageStored)
    def _stored(self, event: ev.ImageStored) -> None:
        self.kept[event.image.digest] = event.data

    def trim(self, needed: Collection[str]) -> None:
        excess = sum(map(len, self.kept.values())) - limits.SEEDABLE_IMAGE_BYTES
        for digest in [digest for digest in self.kept if digest not in needed]:
            if excess > 0:
                excess -= len(self.kept.pop(digest))


class Ledger:
    def __init__(self, clock: Clock, conversation: Conversation, checked: Collection[str] = ()) -> None:
        """`checked` names what waits for guardrails: any of `input`, `tool_result` and `response`."""
        self.conversation = conversation
        self.lifecycle = Lifecycle()
        self.rounds = Rounds()
        self.outbox = Outbox(self.rounds)
        self.images = Images()
        self.log = Log(clock, [self.lifecycle, self.rounds, self.outbox, self.images, *conversation.folds])
        self._checked = checked

    def record(self, event: ev.Event) -> None:
        if not self.lifecycle.admits(event):
            return
        match event:
            case ev.TextGenerated():  # the same as the default, but spares the commonest event the tests below
                self.log.append(event)
            case ev.ResponseStarted():
                self._hold("response", event.response_id)
                self.log.append(event)
            case ev.ResponseEnded():
                audio_ms = round(self.lifecycle.responses[event.response_id].audio_ms)
                self.log.append(structs.replace(event, audio_ms=audio_ms))
                self.outbox.asked.intersection_update(self.conversation.causes())
            case ev.CallAssembled() | ev.CallRejected():
                self._record_call(event)
            case ev.CallVoided():
                self._record_void(event)
            case _:
                self.log.append(event)

    def queue(self, content: Content, respond: bool) -> str:
        id = f"in_{self.log.length}"
        if isinstance(content, Message):
            self._hold("input", id)
        self.log.append(ev.InputQueued(id, content, respond))
        return id

    def is_input(self, id: object) -> bool:
        number = id.removeprefix("in_") if isinstance(id, str) and id.startswith("in_") else ""
        return number.isdecimal() and int(number) < self.log.length

    def add_history(self, said: Said) -> None:
        """Record something from before the session began. It reaches the provider as part of a seed."""
        id = f"in_{self.log.length}"
        self.log.append(ev.InputQueued(id, said))
        self.log.append(ev.InputJoined(id))

    def store_image(self, data: bytes, media_type: str) -> ImageRef:
        image = ImageRef(hashlib.sha256(data).hexdigest()[:32], media_type)
        if image.digest not in self.images.kept:
            self.log.append(ev.ImageStored(image, data))
        return image

    def trim_images(self) -> None:
        undelivered = [*self.outbox.waiting.values(), *self.outbox.in_flight.values()]
        self.images.trim({image.digest for m in undelivered if isinstance(m, Message) for image in m.images})

    def finish_call(self, call_id: str, status: str, output: Any) -> None:
        if call := self.rounds.unfinished.get(call_id):
            if call.started and not call.voided:
                self._hold("tool_result", call_id)
            self.log.append(ev.ToolFinished(call_id, call.name, status, output))
            if call.voided:
                self.log.append(ev.InputDiscarded(call_id, "the provider voided the call"))

    def drop(self, dropped: ev.ConnectionDropped) -> None:
        """The connection is gone. What it was working on ends here; what is owed stays owed if it can be asked for."""
        error = dropped.error or Problem("connection_lost", dropped.reason)
        self._cut_off("lost", error)
        if lost := tuple(cause for cause in self.conversation.causes() if cause in self.lifecycle.wordless):
            self.log.append(ev.ReplyGivenUp(lost, "lost", error))
        self.lifecycle.wordless.clear()
        self.log.append(dropped)

    def forget_unseeded_calls(self) -> None:
        """A new connection is told of neither a broken call nor a blocked response, so it wants no result for them."""
        for id in [*self.outbox.waiting, *self.rounds.unfinished]:
            if (call := self.rounds.calls.get(id)) and call.response_id in self.rounds.blocked:
                self.record(ev.CallVoided(id, "blocked"))
            elif call and not call.runnable:
                self.log.append(ev.InputDiscarded(id, "the next connection will not know the call"))

    def end(self, ended: ev.SessionEnded) -> None:
        """Make everything final."""
        for call in list(self.rounds.unfinished.values()):
            status = "cancelled" if call.started else "not_run"
            self.log.append(ev.ToolFinished(call.id, call.name, status, {"error": "The session ended first."}))
        self._cut_off("interrupted" if ended.error is None else "lost", ended.error, ending=True)
        for id in list(self.outbox.in_flight):
            self.log.append(ev.InputJoined(id, confirmed=False))
        for id in list(self.outbox.waiting):
            self.log.append(ev.InputDiscarded(id, "the session ended"))
        self.log.append(ended)

    def _cut_off(self, status: str, error: Problem | None, *, ending: bool = False) -> None:
        # The audio behind a commit is gone, so the commit cannot be sent again. But the user did speak.
        for id, content in list(self.outbox.in_flight.items()):
            if isinstance(content, Commit):
                if (turn_id := self.lifecycle.turn_for_commit()) is None:
                    self.log.append(ev.SpeechStarted(turn_id := f"turn_{self.log.length}"))
                self.log.append(ev.InputJoined(id, confirmed=False, turn_id=turn_id))
        for event in self.lifecycle.cut_off(status, error):
            if not (ending and isinstance(event, ev.ReplyGivenUp)):
                self.record(event)

    def _hold(self, kind: str, id: str) -> None:
        if kind in self._checked:
            self.log.append(ev.HeldForCheck(id))

    def _record_call(self, event: ev.CallAssembled | ev.CallRejected) -> None:
        if known := self.rounds.calls.get(event.call_id or ""):
            if known.response_id != event.response_id:
                self.log.append(ev.CallRepeated(event.response_id, known.id))
            return
        if isinstance(event, ev.CallAssembled) and len(self.rounds.unfinished) >= limits.OPEN_CALLS:
            raise LimitError(f"The provider left more than {limits.OPEN_CALLS} tool calls open.")
        self.log.append(event)
        if isinstance(event, ev.CallRejected) and event.call_id:
            self.finish_call(event.call_id, "not_run", {"error": f"The call was not run: {event.error.message}."})

    def _record_void(self, event: ev.CallVoided) -> None:
        if (call := self.rounds.calls.get(event.call_id)) and not call.voided:
            self.log.append(event)
            if call.id in self.outbox.waiting:
                self.log.append(ev.InputDiscarded(call.id, "the provider voided the call"))
