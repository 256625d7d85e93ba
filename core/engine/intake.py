"""Takes what an adapter has to tell: events go to the log, audio to the speaker, and signals to whom they concern."""

from dataclasses import dataclass, field
from typing import Any

from msgspec import structs

from turnlog.core import jsontext
from turnlog.core.adapter import (
    AudioReceived,
    BargedIn,
    Expiring,
    Failed,
    Generated,
    KeyPressed,
    RemotePlayback,
    Signal,
)
from turnlog.core.audio.pace import heard_share
from turnlog.core.audio.speaker import Speaker
from turnlog.core.engine.connection import HANDSHAKING, Connection
from turnlog.core.engine.director import Director
from turnlog.core.engine.keypad import Keypad
from turnlog.core.engine.resending import Resending
from turnlog.core.engine.watchdog import Watchdog
from turnlog.core.log import events as ev
from turnlog.core.log.values import Commit, Content, Request
from turnlog.core.state.ledger import Ledger

SAME_BREATH_SECONDS = 0.05  # between a commit and the request that goes with it


@dataclass(slots=True)
class _LastCommit:
    id: str
    at: float
    request: str | None = None
    refusal: ev.InputRejected | None = None


@dataclass(slots=True)
class Intake:
    ledger: Ledger
    speaker: Speaker
    director: Director
    resending: Resending
    watchdog: Watchdog
    keypad: Keypad
    rolls_over: bool
    commit: _LastCommit | None = None
    generated: list[Generated] = field(default_factory=list)  # the shell takes them from here

    def take(self, connection: Connection) -> None:
        adapter = connection.adapter
        if connection.phase is HANDSHAKING and adapter.ready:
            connection.accept()
            self.resending.opened(adapter.setup)
            adapter.events[:0] = adapter.seed_losses
        while adapter.events:
            taken, adapter.events = adapter.events, []
            for item in taken:
                if isinstance(item, AudioReceived):
                    self.watchdog.progress_at = self.ledger.log.clock.now
                    self.speaker.add(item.response_id, item.data)
                elif isinstance(item, ev.Event):
                    self.record(item, connection)
                else:
                    self._obey(item, connection)
            if self.ledger.rounds.broken:
                self._ask_again([item.response_id for item in taken if isinstance(item, ev.ResponseEnded)])

    def record(self, event: ev.Event, connection: Connection) -> None:
        self.watchdog.note(event)
        if error := getattr(event, "error", None):  # providers echo keys in their errors
            event = structs.replace(event, error=connection.redacted(error))
        if isinstance(event, ev.ResponseEnded):
            self.speaker.end(event.response_id)
            return self.director.record_end(event)
        if isinstance(event, ev.PlaybackCut):  # the provider's own figure, which no estimate is to replace
            self.speaker.playback.remote.pop(event.response_id, None)
        elif isinstance(event, ev.UsageReported):
            if (model := connection.adapter.setup.model) != self.ledger.connections.setup.model:
                event = structs.replace(event, model=event.model or model)  # a handoff is waiting for its pause
        elif isinstance(event, ev.ToolFinished) and event.status != "ok":
            event = structs.replace(event, output={"error": connection.redact(_message_of(event.output))})
        self.ledger.record(event)
        if not isinstance(event, ev.TextGenerated):
            self.resending.note(event)
        if isinstance(event, ev.InputRejected) and self.commit and self.commit.id == event.id:
            self.commit.refusal = event
            self._refuse_request_of(self.commit)
        return None

    def _obey(self, signal: Signal, connection: Connection) -> None:
        match signal:
            case BargedIn() if not self.director.is_guarding:
                self.director.caller_cuts_in()
                self.cut_playback(connection, None, None)
            case Generated():
                self.generated.append(signal)
                self.speaker.end(signal.response_id)  # or a converter's last samples would wait for its end
            case KeyPressed():
                self.keypad.press(signal)
            case RemotePlayback():
                self.speaker.play_remotely(signal)
            case Expiring() if self.rolls_over:
                connection.rollover.plan(signal, self.ledger.log.clock.now)
            case Failed():
                connection.end(signal.ending)

    def cut_playback(self, connection: Connection | None, played_ms: int | None, played_chars: int | None) -> None:
        if self.ledger.connections.setup.output != "audio":
            self.speaker.cut_text(played_chars, played_ms)
            return
        for cut in self.speaker.cut(played_ms):
            if connection:
                connection.adapter.truncate(cut.response_id, cut.heard_ms)
                heard = heard_share(self.ledger.conversation.text_of(cut.response_id), cut)
                is_blocked = cut.response_id in self.ledger.rounds.blocked
                connection.adapter.reseed(cut.response_id, "" if is_blocked else heard.strip())

    def _ask_again(self, just_ended: list[str]) -> None:
        """After a broken call: once in a row, and only if the model is not about to speak anyway."""
        rounds = self.ledger.rounds
        (response_id, cause), *later = rounds.broken.items()
        conversation = self.ledger.conversation
        prompts = conversation.causes().keys() - {id for id, said in conversation.directions.items() if said.given}
        if response_id in just_ended and not (later or response_id in rounds.blocked or prompts):
            is_voided = cause in rounds.calls and rounds.calls[cause].voided
            self.ledger.record(ev.ReplyWanted(response_id if is_voided else cause))

    # A request made right after a commit is for that speech, and is refused with it

    def note_queued(self, id: str, content: Content) -> None:
        commit, now = self.commit, self.ledger.log.clock.now
        self.commit = _LastCommit(id, now) if isinstance(content, Commit) else None
        if commit and content == Request() and now - commit.at < SAME_BREATH_SECONDS:
            self.commit, commit.request = commit, id
            self._refuse_request_of(commit)

    def _refuse_request_of(self, commit: _LastCommit) -> None:
        """If voice detection took the speech, that has its reply."""
        if commit.request and commit.refusal and commit.request not in self.ledger.outbox.asked:
            self.ledger.record(structs.replace(commit.refusal, id=commit.request))


def _message_of(output: Any) -> str:
    return jsontext.as_text(output.get("error", output) if isinstance(output, dict) else output)
