"""What a call has bought, with no prices. Every session keeps this, so that a look at its cost never reads the log."""

from collections.abc import Sequence
from typing import NamedTuple

from turnlog import adapters
from turnlog.core.log import events as ev
from turnlog.core.log.records import Fold, Record, apply, on
from turnlog.core.log.values import Message, Setup, Usage

_LAST_SECONDS = 10  # of a call may go unreported, or no call that is metered only with its replies would have a total


class Bill(NamedTuple):
    model: str
    response_id: str | None
    usage: Usage


class Purchases(Fold):
    """Bills are kept apart, because a rate can depend on the size of one request."""

    def __init__(self) -> None:
        self.models: dict[str, None] = {}
        self.bills: list[Bill] = []
        self.messages: dict[str, int] = {}  # how many text messages went to each model
        self.seeded: dict[str, None] = {}  # models that were told the conversation so far
        self.unbilled: dict[str, list[str]] = {}  # the responses of each model that has sent no bill at all
        self.lost: dict[str, str] = {}  # responses that were lost before their bill, and their models
        self.timed: set[str] = set()  # models that have billed for the call's own seconds
        self.unmetered: list[str] = []  # the model of each connection whose last seconds went unreported
        self._setup = self._latest_setup = Setup(model="")  # they differ while a handoff waits for its pause
        self._metered_at: float | None = None
        self._connected = False
        self._message_ids: set[str] = set()
        self._has_history = False
        self._billed_models: set[str] = set()
        self._awaited: dict[str, str] = {}  # responses that have ended since the last bill of tokens, and had none
        self._backend: set[str] = set()  # responses that work behind a voice
        self._in_gap: set[str] = set()  # responses whose bill may have been in a frame that could not be read
        self._open: dict[str, bool] = {}  # responses, and whether each has had its bill
        self._asides: dict[str, str] = {}  # those that are open and have had no bill of tokens, and their models

    def read(self, records: Sequence[Record]) -> None:
        for record in records:
            if type(record.event) in self._handlers:
                apply((self,), record)

    @on(ev.SessionConfigured)
    def _configured(self, event: ev.SessionConfigured) -> None:
        self._latest_setup = event.setup
        if not self._connected or event.setup.model == self._setup.model:
            self._setup = event.setup

    @on(ev.InputQueued)
    def _queued(self, event: ev.InputQueued) -> None:
        if isinstance(event.content, Message):
            self._message_ids.add(event.id)

    @on(ev.InputSent)
    def _sent(self, event: ev.InputSent) -> None:
        if event.id in self._message_ids:
            self._count_message(self._setup.model)

    @on(ev.AsideAsked)
    def _aside_asked(self, event: ev.AsideAsked) -> None:
        self._count_message(model := self._latest_setup.model)
        self._asides[event.id] = model
        if self._has_history:
            self.seeded[model] = None

    @on(ev.AsideEnded)
    def _aside_ended(self, event: ev.AsideEnded) -> None:
        if (model := self._asides.pop(event.id, None)) and event.status in ("closed", "lost", "timed_out"):
            self.lost[event.id] = model

    def _count_message(self, model: str) -> None:
        self.messages[model] = self.messages.get(model, 0) + 1

    @on(ev.InputJoined, ev.SpeechJoined)
    def _joined(self, event: ev.InputJoined | ev.SpeechJoined) -> None:
        self._has_history = True
        if isinstance(event, ev.InputJoined):
            self._message_ids.discard(event.id)

    @on(ev.ConnectionOpened)
    def _opened(self, event: ev.ConnectionOpened) -> None:
        if self._has_history and not event.resumed:
            self.seeded[self._setup.model] = None
        if event.resumed and self.unmetered:
            self.unmetered.pop()  # the running total goes on
        self.models[self._setup.model] = None
        self._connected = True

    @on(ev.ConnectionDropped)
    def _dropped(self, event: ev.ConnectionDropped) -> None:
        if self._connected and self._metered_at != self.at:
            self.unmetered.append(self._setup.model)
        self._leave(with_asides=event.ends_process)

    @on(ev.SessionEnded)
    def _session_ended(self, event: ev.SessionEnded) -> None:
        if self._connected and self._metered_at is not None and self.at - self._metered_at > _LAST_SECONDS:
            self.unmetered.append(self._setup.model)
        self._leave(with_asides=True)

    def _leave(self, *, with_asides: bool) -> None:
        """Gemini bills a reply only once it would have played, and a voice that is billed by time has no such bills."""
        self.lost |= {
            id: model for id, model in self._awaited.items() if model not in self.timed or id in self._backend
        }
        self.lost |= self._asides if with_asides else {}
        self._connected, self._setup, self._awaited = False, self._latest_setup, {}

    @on(ev.ResponseStarted)
    def _started(self, event: ev.ResponseStarted) -> None:
        self._open[event.response_id] = False
        self._backend.update([event.response_id] * event.backend)

    @on(ev.ResponseEnded)
    def _ended(self, event: ev.ResponseEnded) -> None:
        id, model = event.response_id, self._setup.model
        if self._open.pop(id, False) or event.given:
            return
        self._awaited |= {id: model} if event.status != "failed" else {}
        if event.status == "lost":
            self.lost[id] = model
        elif model not in self._billed_models:
            self.unbilled.setdefault(model, []).append(id)

    @on(ev.FrameSkipped)
    def _skipped(self, event: ev.FrameSkipped) -> None:
        self._in_gap.update(self._open)

    @on(ev.UsageReported)
    def _billed(self, event: ev.UsageReported) -> None:
        usage = event.usage
        heard = Usage(
            input_tokens=usage.transcription_input_tokens,
            input_audio_tokens=usage.transcription_input_tokens,
            output_tokens=usage.transcription_output_tokens,
            billed_seconds=usage.transcription_seconds,
        )
        if usage.billed_seconds and not event.aside:
            self._metered_at = self.at
            self.timed.add(event.model or self._setup.model)
        if heard != Usage():
            self.bills.append(Bill(_transcriber(self._setup), None, heard))
        if usage.responses or usage.billed_seconds or token_count(usage):
            self.bills.append(bill := Bill(event.model or self._setup.model, event.response_id, usage))
            self.lost.pop(id := event.response_id or "", None)
            if token_count(usage):
                self._asides.pop(id, None)
            if id in self._open:
                self._open[id] = True
            if not event.aside:
                if token_count(usage):
                    self._awaited = {other: by for other, by in self._awaited.items() if other in self._in_gap}
                    self._awaited.pop(id, None)
                self._billed_models.add(bill.model)
                self.unbilled.pop(bill.model, None)
                if id in (unbilled := self.unbilled.get(self._setup.model, [])):  # billed under another model's name
                    unbilled.remove(id)


def _transcriber(setup: Setup) -> str:
    name = setup.transcription
    if not isinstance(name, str):
        profile = (
            adapters.resolve(setup.model, setup.profile)[1] if adapters.provider_of(setup.model).protocol else None
        )
        name = getattr(profile, "transcription_model", "transcription")
    return f"{setup.model.partition(':')[0]}:{name}"


def token_count(usage: Usage) -> int:
    return usage.total_tokens + usage.thought_tokens
