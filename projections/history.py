"""The conversation in the provider's order. An entry appears once it and all before it are final."""

from dataclasses import dataclass, field

from msgspec import structs

from turnlog.core.audio.pace import heard_share, whole_words
from turnlog.core.log import events as ev
from turnlog.core.log.records import Fold, on
from turnlog.core.log.values import RETOLD, Message, PastCall, Said, ToolOutput
from turnlog.core.state.rounds import withheld
from turnlog.projections import entries as en

_TEXT_PARTS: dict[str, type[en.TextPart | en.ReasoningPart | en.BackendTextPart]] = {
    "text": en.TextPart,
    "reasoning": en.ReasoningPart,
    "backend": en.BackendTextPart,
}


@dataclass(slots=True, eq=False)
class _Turn:
    id: str
    at: float
    pieces: list[str] = field(default_factory=list)
    status: str = "incomplete"
    confirmed: bool = True
    final: bool = False
    placed: bool = False

    def entry(self) -> en.UserEntry:
        status = self.status if self.confirmed else "unconfirmed"
        return en.UserEntry(self.id, self.at, "".join(self.pieces).strip(), status, spoken=True)


@dataclass(slots=True, eq=False)
class _Response:
    id: str
    at: float
    given: bool
    parts: dict[tuple[str, int], list[str] | en.Part] = field(default_factory=dict)
    final: en.AssistantEntry | None = None

    def entry(self) -> en.AssistantEntry:
        if self.final:
            return self.final
        parts = (
            _TEXT_PARTS.get(channel, en.ReasoningPart)("".join(part)) if isinstance(part, list) else part
            for (channel, _), part in self.parts.items()
        )
        return en.AssistantEntry(self.id, self.at, "open", tuple(parts), given=self.given)


class History(Fold):
    def __init__(self) -> None:
        self.responses: dict[str, en.AssistantEntry] = {}  # those that have ended, empty ones too
        self.has_blocked = False
        self.summary: en.SummaryEntry | None = None  # the latest
        self._entries: list[en.Entry] = []
        self._snapshot: tuple[en.Entry, ...] = ()
        self._pending: list[en.Entry | _Turn | _Response] = []
        self._inputs: dict[str, tuple[float, Said]] = {}
        self._sent: dict[str, None] = {}  # inputs with no place yet: the provider has not shown that it has them
        self._turns: dict[str, _Turn] = {}  # open, or ended without a final transcript
        self._open: dict[str, _Response] = {}
        self._calls: dict[str, str] = {}  # the names of calls that await their result

    @property
    def entries(self) -> tuple[en.Entry, ...]:
        if len(self._snapshot) != len(self._entries):
            self._snapshot = tuple(self._entries)
        return self._snapshot

    @property
    def placed(self) -> tuple[en.Entry, ...]:
        """Those that are not final, or wait behind one that is not."""
        return tuple(slot.entry() if isinstance(slot, _Turn | _Response) else slot for slot in self._pending)

    @property
    def pending(self) -> tuple[en.Entry, ...]:
        return (*self.placed, *(_input_entry(id, *self._inputs[id], False) for id in self._sent if id in self._inputs))

    def response(self, id: str) -> en.AssistantEntry | None:
        return self._open[id].entry() if id in self._open else self.responses.get(id)

    def transcript(self, turn_id: str) -> str:
        """Of a turn that is open."""
        return "".join(self._turns[turn_id].pieces) if turn_id in self._turns else ""

    def _place(self, slot: en.Entry | _Turn | _Response) -> None:
        self._pending.append(slot)
        self._release()

    def _release(self) -> None:
        released = 0
        for slot in self._pending:
            if isinstance(slot, _Turn | _Response):
                if not slot.final:
                    break
                slot = slot.entry()
            released += 1
            if not self._is_blank(slot):
                self._entries.append(slot)
        del self._pending[:released]

    def _is_blank(self, entry: en.Entry) -> bool:
        if isinstance(entry, en.CutEntry):
            cut = self.responses.get(entry.response_id)
            return not (cut and (cut.text or cut.audio_ms))
        return isinstance(entry, en.AssistantEntry) and not entry.parts and not entry.audio_ms

    # Inputs

    @on(ev.InputQueued)
    def _queued(self, event: ev.InputQueued) -> None:
        if isinstance(said := event.content, Said) and not (isinstance(said, Message) and said.role in RETOLD):
            self._inputs[event.id] = (self.at, said)

    @on(ev.ToolFinished)
    def _tool_finished(self, event: ev.ToolFinished) -> None:
        self._inputs[event.call_id] = (self.at, ToolOutput(event.call_id, event.name, event.status, event.output))

    @on(ev.InputSent)
    def _input_sent(self, event: ev.InputSent) -> None:
        if event.id in self._inputs:
            self._sent[event.id] = None

    @on(ev.InputJoined, ev.InputRejected, ev.InputDiscarded)
    def _input_settled(self, event: ev.InputJoined | ev.InputRejected | ev.InputDiscarded) -> None:
        self._sent.pop(event.id, None)
        at, content = self._inputs.pop(event.id, (0.0, None))
        confirmed = isinstance(event, ev.InputJoined) and event.confirmed
        if isinstance(content, ToolOutput):
            # A call has its result in history even if the provider never got it.
            if (name := self._calls.pop(content.call_id, None)) is not None:
                self._place(_input_entry(event.id, at, structs.replace(content, name=name), confirmed))
        elif content and isinstance(event, ev.InputJoined):
            if isinstance(content, PastCall):
                self._calls[content.call_id] = content.name
            self._place(_input_entry(event.id, at, content, confirmed))

    # Speech

    @on(ev.SpeechStarted)
    def _speech_started(self, event: ev.SpeechStarted) -> None:
        self._turns.setdefault(event.turn_id, _Turn(event.turn_id, self.at))

    @on(ev.SpeechJoined)
    def _speech_joined(self, event: ev.SpeechJoined) -> None:
        turn = self._turns.setdefault(event.turn_id, _Turn(event.turn_id, self.at))
        if not turn.placed:
            turn.placed, turn.confirmed = True, event.confirmed
            self._place(turn)

    @on(ev.SpeechAbandoned)
    def _speech_abandoned(self, event: ev.SpeechAbandoned) -> None:
        if (turn := self._turns.pop(event.turn_id, None)) and turn in self._pending:
            self._pending.remove(turn)
            self._release()

    @on(ev.TranscriptExtended)
    def _transcript_extended(self, event: ev.TranscriptExtended) -> None:
        if turn := self._turns.get(event.turn_id):
            turn.pieces.append(event.text)

    @on(ev.TranscriptRevised)
    def _transcript_revised(self, event: ev.TranscriptRevised) -> None:
        # If the user goes on with a turn that had seemed over, its whole text comes as a late transcript.
        reopened = _Turn(event.turn_id, self.at, final=True, placed=True)
        self._turns.setdefault(event.turn_id, reopened).pieces = [event.text]

    @on(ev.TranscriptEnded)
    def _transcript_ended(self, event: ev.TranscriptEnded) -> None:
        if (turn := self._turns.get(event.turn_id)) is None:
            return
        if event.text is not None:
            turn.pieces = [event.text]
        if event.status not in ("given_up", "off"):
            del self._turns[turn.id]
        if event.status == "final":
            turn.status = "complete"
        if turn.final and turn not in self._pending:
            self._place(en.TranscriptEntry(turn.id, self.at, turn.entry().text))
        turn.final = True
        self._release()

    # Responses

    @on(ev.ResponseStarted)
    def _response_started(self, event: ev.ResponseStarted) -> None:
        self._open[event.response_id] = response = _Response(event.response_id, self.at, event.given)
        self._pending.append(response)

    @on(ev.TextGenerated)
    def _text(self, event: ev.TextGenerated) -> None:
        if response := self._open.get(event.response_id):
            pieces = response.parts.setdefault((event.channel, event.part), [])
            if isinstance(pieces, list):
                pieces.append(event.text)

    @on(ev.TextRevised)
    def _text_revised(self, event: ev.TextRevised) -> None:
        if response := self._open.get(event.response_id):
            response.parts["text", event.part] = [event.text]
            for index, cut in enumerate(self._pending):  # one that is behind an open response is not final
                if isinstance(cut, en.CutEntry) and cut.response_id == response.id:
                    heard = whole_words(response.entry().text, len(cut.heard_text))
                    self._pending[index] = structs.replace(cut, heard_text=heard)

    @on(ev.CallAssembled, ev.CallRejected)
    def _call(self, event: ev.CallAssembled | ev.CallRejected) -> None:
        if response := self._open.get(event.response_id):
            key = ("call", len(response.parts))
            if event.call_id and event.name and event.arguments is not None:
                response.parts[key] = en.ToolCall(event.call_id, event.name, event.arguments)
                self._calls[event.call_id] = event.name
            elif isinstance(event, ev.CallRejected):
                response.parts[key] = en.RejectedCallPart(event.call_id, event.name, event.error)

    @on(ev.ResponseEnded)
    def _response_ended(self, event: ev.ResponseEnded) -> None:
        if response := self._open.pop(event.response_id, None):
            self.responses[response.id] = response.final = structs.replace(
                response.entry(),
                status=event.status,
                error=event.error,
                inferred=event.inferred,
                audio_ms=event.audio_ms,
            )
            self._release()

    @on(ev.PlaybackCut)
    def _cut(self, event: ev.PlaybackCut) -> None:
        if response := self.response(event.response_id):
            self._place(en.CutEntry(response.id, self.at, event.heard_ms, heard_share(response.text, event)))

    @on(ev.Compacted)
    def _compacted(self, event: ev.Compacted) -> None:
        self.summary = en.SummaryEntry(event.id, self.at, event.summary, event.covers)
        self._place(self.summary)

    @on(ev.Blocked)
    def _blocked(self, event: ev.Blocked) -> None:
        at, content = self._inputs.pop(event.subject_id, (0.0, None))
        if isinstance(content, ToolOutput):
            self._inputs[event.subject_id] = (at, withheld(content))
        elif content is None:  # the provider has it already
            self.has_blocked = True
            # Right behind its subject, or history would show that as unblocked until a later response has ended.
            ids = [getattr(slot, "id", None) for slot in self._pending]
            place = ids.index(event.subject_id) + 1 if event.subject_id in ids else 0
            self._pending.insert(place, en.BlockedEntry(event.subject_id, self.at, event.error))
            self._release()


def _input_entry(id: str, at: float, said: Said, confirmed: bool) -> en.Entry:
    if isinstance(said, ToolOutput):
        return en.ToolResultEntry(said.call_id, at, said.name, said.status, said.output, confirmed)
    if isinstance(said, PastCall):
        return en.AssistantEntry(id, at, "completed", (en.ToolCall(said.call_id, said.name, said.arguments),))
    if said.role == "assistant":
        return en.AssistantEntry(id, at, "completed", (en.TextPart(said.text),))
    if said.role == "user":
        return en.UserEntry(id, at, said.text, "complete" if confirmed else "unconfirmed", images=said.images)
    return (en.KeysEntry if said.role == "keys" else en.ContextEntry)(id, at, said.text)
