"""The one way into the log. It admits an event only if the lifecycles allow it, and adds what follows from it."""

import hashlib
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from typing import Any, Protocol

from msgspec import structs

from turnlog.core import limits
from turnlog.core.errors import LimitError
from turnlog.core.log import events as ev
from turnlog.core.log.records import Fold, Log, on
from turnlog.core.log.values import Clock, Commit, Content, ImageRef, Message, Problem, Request, Said, Seed, Setup
from turnlog.core.state.connections import Connections
from turnlog.core.state.controls import Controls
from turnlog.core.state.lifecycle import Lifecycle
from turnlog.core.state.outbox import Outbox
from turnlog.core.state.rounds import ENDLESS_ROUNDS, Call, Rounds

CALLERS_ROLES = ("user", "keys")

_BLOCKED_CALL = Problem("call_blocked", "the call belongs to a response that a guardrail had blocked")


class Conversation(Protocol):
    """What the core needs to read from the projections."""

    @property
    def folds(self) -> Iterable[Fold]: ...

    def causes(self) -> Mapping[str, float]:
        """What is waiting for an answer, and since when."""

    def owed_entries(self) -> Mapping[str, str]:
        """Each of those, and the id that it has in a seed. A commit's is that of its turn."""

    @property
    def directions(self) -> Mapping[str, Request]:
        """Those that are owed, in order."""

    @property
    def unheard(self) -> Collection[str]:
        """The responses that have ended, and whose replies wait for their playback."""

    def seed(self) -> tuple[Seed, list[str]]:
        """The conversation as it was heard, and the ids of turns that have no words to give."""

    def transcript(self, turn_id: str) -> str:
        """Of a turn that is open."""

    def text_of(self, response_id: str) -> str:
        """All that was generated."""

    def latest_texts(self) -> dict[str, str]:
        """The text of each response of the reply that the app is playing, by id."""

    def has_blocked_content(self) -> bool: ...


class Images(Fold):
    """The newest images, which a new connection needs again."""

    def __init__(self, outbox: Outbox) -> None:
        self.kept: dict[str, bytes] = {}
        self._outbox = outbox

    @on(ev.ImageStored)
    def _stored(self, event: ev.ImageStored) -> None:
        self.kept[event.image.digest] = event.data

    @on(ev.InputQueued)
    def _queued(self, event: ev.InputQueued) -> None:
        if isinstance(event.content, Message) and event.content.images:
            undelivered = (self._outbox.waiting | self._outbox.in_flight).values()
            needed = {image.digest for said in undelivered if isinstance(said, Message) for image in said.images}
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
        self.outbox = Outbox(self.rounds, conversation.causes)
        self.images = Images(self.outbox)
        self.connections = Connections()
        self.controls = Controls()
        own = [self.lifecycle, self.rounds, self.outbox, self.images, self.connections, self.controls]
        self.log = Log(clock, [*conversation.folds, *own])
        self.audio_ms: dict[str, float] = {}  # by open response; audio goes round the log, and its end tells the sum
        self._checked = checked

    def record(self, event: ev.Event) -> None:
        if not self.lifecycle.admits(event):
            return
        match event:
            case ev.TextGenerated():  # the same as the default, but spares the commonest event the tests below
                self.log.append(event)
            case ev.ResponseStarted(given=False):
                self._hold("response", event.response_id)
                self.log.append(event)
            case ev.TranscriptEnded(turn_id=id):
                is_new = id not in self.outbox.held and id not in self.rounds.blocked
                if is_new and "input" in self._checked and (event.text or self.conversation.transcript(id)).strip():
                    self._hold("input", id)
                self.log.append(event)
            case ev.ResponseEnded():
                self.log.append(structs.replace(event, audio_ms=round(self.audio_ms.pop(event.response_id, 0))))
            case ev.CallAssembled() | ev.CallRejected():
                self._record_call(event)
            case ev.CallVoided():
                self._record_void(event)
            case ev.ToolStarted() | ev.ApprovalRequested() if event.call_id not in self.rounds.unfinished:
                pass  # the provider went on with its own tool after that was given up
            case ev.ToolFinished():
                self.finish_call(event.call_id, event.status, event.output)
            case _:
                self.log.append(event)

    def queue(self, content: Content, respond: bool) -> str:
        id = f"in_{self.log.length}"
        if isinstance(content, Message) and content.role in CALLERS_ROLES:
            self._hold("input", id)
        self.log.append(ev.InputQueued(id, content, respond))
        return id

    def is_input(self, id: object) -> bool:
        number = id.removeprefix("in_") if isinstance(id, str) and id.startswith("in_") else ""
        return number.isdecimal() and int(number) < self.log.length

    def begin(self, setup: Setup, past: Sequence[Said]) -> None:
        self.log.append(ev.SessionConfigured(setup, history_records=2 * len(past)))
        for said in past:
            self.add_history(said)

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

    def give_up_on(self, response_id: str, status: str, error: Problem | None = None, also: ev.Causes = ()) -> None:
        """Settle what waits on a response, without waiting for its end."""
        response = self.lifecycle.responses.get(response_id)
        answers = (cause for cause in (response.answers if response else ()) if cause not in self.rounds.unfinished)
        causes = (*also, response_id, *answers)  # filler is no answer to a call that has no result yet
        if owed := tuple(cause for cause in causes if cause in self.conversation.causes()):
            self.log.append(ev.ReplyGivenUp(owed, status, error))

    def give_up_if_endless(self, call: Call) -> None:
        """The model was told in the round before that it had to answer."""
        if call.rounds_too_many > 1:
            self.give_up_on(call.response_id, "failed", ENDLESS_ROUNDS, also=(call.id,))

    def finish_call(self, call_id: str, status: str, output: Any) -> None:
        if call := self.rounds.unfinished.get(call_id):
            if call.started and not (call.voided or call.hosted):  # the provider has a hosted call's result already
                self._hold("tool_result", call_id)
            self.log.append(ev.ToolFinished(call_id, call.name, status, output))
            if call.voided:
                self.log.append(ev.InputDiscarded(call_id, "the provider voided the call"))
            if self.rounds.blocked & {call.response_id, call.made_in} and call_id in self.conversation.causes():
                self.log.append(ev.ReplyGivenUp((call_id,), "blocked", _BLOCKED_CALL))

    def drop(self, dropped: ev.ConnectionDropped, resent: Collection[str] = ()) -> None:
        """The connection is gone. What it was working on ends here; what is owed stays owed if it can be asked for.

        The `resent` turns and commits stay open, since the next connection will get their audio.
        """
        error = dropped.error or Problem("connection_lost", dropped.reason)
        calling = {call.response_id for id in self.conversation.causes() if (call := self.rounds.calls.get(id))}
        for id in [id for id, response in self.lifecycle.responses.items() if response.cut and id not in calling]:
            self.give_up_on(id, "interrupted")
        attached, stays = bool(self.connections.setup.call_id), not dropped.ends_process
        going_on = [id for id, r in self.lifecycle.responses.items() if (r.backend and attached) or (r.given and stays)]
        self._cut_off("lost", error, {*going_on, *resent})
        self.end_turns([id for id in self.lifecycle.turns if id not in resent], error)
        self._lose_hosted_calls()
        if lost := tuple(cause for cause in self.conversation.causes() if cause in self.lifecycle.wordless - {*resent}):
            self.log.append(ev.ReplyGivenUp(lost, "lost", error))
        self.log.append(dropped)

    def _lose_hosted_calls(self) -> None:
        """The provider runs them whether or not we stay to see it."""
        for call in [call for call in self.rounds.unfinished.values() if call.hosted]:
            if isinstance(call.approval, ev.ApprovalRequested):
                self.finish_call(call.id, "not_run", {"error": "The connection ended before it was approved."})
            else:
                self.finish_call(call.id, "unknown", {"error": "The connection ended. It may have taken effect."})

    def paused_responses(self) -> set[str]:
        """Those that wait for a tool's result. Some providers keep them open, and a backend does nothing else."""
        undelivered = (self.rounds.calls.get(id) for id in (*self.rounds.unfinished, *self.outbox.waiting))
        calling = {call.response_id for call in undelivered if call}
        return calling | {id for id, response in self.lifecycle.responses.items() if calling and response.backend}

    def awaited_calls(self) -> list[str]:
        undelivered = (*self.rounds.unfinished, *self.outbox.waiting, *self.outbox.in_flight)
        return [id for id in undelivered if (call := self.rounds.calls.get(id)) and not call.voided]

    def forget_unseeded_calls(self) -> None:
        """A new connection is told of neither a broken call nor a blocked response, so it wants no result for them."""
        for id in [*self.outbox.waiting, *self.rounds.unfinished]:
            if (call := self.rounds.calls.get(id)) and call.response_id in self.rounds.blocked:
                self.record(ev.CallVoided(id, "blocked", _BLOCKED_CALL))
            elif call and not call.runnable:
                self.log.append(ev.InputDiscarded(id, "the next connection will not know the call"))

    def end(self, ended: ev.SessionEnded) -> None:
        """Make everything final."""
        self._lose_hosted_calls()
        for call in list(self.rounds.unfinished.values()):
            status = "cancelled" if call.started else "not_run"
            self.log.append(ev.ToolFinished(call.id, call.name, status, {"error": "The session ended first."}))
        self._cut_off("interrupted" if ended.error is None else "lost", ended.error, ())
        for id in list(self.lifecycle.turns):
            for event in self.lifecycle.end_of_turn(id, ended.error):
                if not isinstance(event, ev.ReplyGivenUp):
                    self.record(event)
        for id in [*self.outbox.in_flight, *filter(self.outbox.resending.__contains__, self.outbox.waiting)]:
            self.log.append(ev.InputJoined(id, confirmed=False))
        for id in list(self.outbox.waiting):
            self.log.append(ev.InputDiscarded(id, "the session ended"))
        self.log.append(ended)

    def end_turns(self, ids: Iterable[str], error: Problem) -> None:
        for event in (event for id in ids for event in self.lifecycle.end_of_turn(id, error)):
            if not isinstance(event, ev.ReplyGivenUp) or not self.conversation.causes().keys().isdisjoint(event.causes):
                self.record(event)

    def _cut_off(self, status: str, error: Problem | None, going_on: Container[str]) -> None:
        # The audio behind a commit is gone, so the commit cannot be sent again. But the user did speak.
        sent_before = {id: content for id, content in self.outbox.waiting.items() if id in self.outbox.resending}
        for id, content in (self.outbox.in_flight | sent_before).items():
            if isinstance(content, Commit) and id not in going_on:
                if (turn_id := self.lifecycle.turn_for_commit()) is None:
                    self.log.append(ev.SpeechStarted(turn_id := f"turn_{self.log.length}"))
                self.log.append(ev.InputJoined(id, confirmed=False, turn_id=turn_id))
        for id, response in list(self.lifecycle.responses.items()):
            if id not in going_on:
                self.record(ev.ResponseEnded(id, status, response.answers, False, True, error, given=response.given))

    def _hold(self, kind: str, id: str) -> None:
        if kind in self._checked:
            self.log.append(ev.HeldForCheck(id))

    def _record_call(self, event: ev.CallAssembled | ev.CallRejected) -> None:
        if known := self.rounds.calls.get(event.call_id or ""):
            if known.response_id != event.response_id:
                self.log.append(ev.CallRepeated(event.response_id, known.id))
                self.give_up_if_endless(known)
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
