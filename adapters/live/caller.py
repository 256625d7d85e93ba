"""Infers the caller's turns from the fragments of their transcript, which is the only sign of them.

A turn begins with a fragment that has words. It ends after `quiet_ms` without one, or when the caller speaks again
after the model has taken the turn. Its last fragment can come after the reply's first (recording
reconnect-replays-history), so positions on the timeline decide that, and not the order of arrival.

After a stall the provider sends the unanswered question's transcript again (reported). So a turn stays out of the log
for as long as it only repeats one that got no reply.
"""

from dataclasses import dataclass

from turnlog.adapters import common
from turnlog.adapters.live.port import PAUSE_MS, Port
from turnlog.core.log import events as ev

_MOST_PARTS = 4  # into which pauses may have cut one question


@dataclass(slots=True, eq=False)
class Turn:
    id: str
    end_ms: float
    text: str = ""
    logged: bool = False
    reply_began_ms: float | None = None


class Caller:
    def __init__(self, port: Port) -> None:
        self._port = port
        self.turn: Turn | None = None
        # What a repeat could be, if the model has done nothing since: the last turn, the last two, and so on
        self._unanswered: list[str] = []

    def fragment(self, text: str, start_ms: float, end_ms: float) -> str | None:
        """Returns the id of a turn that thereby enters the log."""
        port, turn = self._port, self.turn
        has_words = not all(map(common.follows_on, text))  # a closing mark can trail by any time
        if turn and has_words:
            after_reply = turn.reply_began_ms is not None and start_ms > max(turn.reply_began_ms, turn.end_ms)
            if after_reply or start_ms - turn.end_ms >= port.profile.quiet_ms:
                self.end_turn()
        if self.turn is None and not has_words:
            return None
        if self.turn and start_ms - self.turn.end_ms >= PAUSE_MS and _needs_space(self.turn.text[-1], text[:1]):
            text = f" {text}"  # a segment's first fragment can lack it
        self.turn = turn = self.turn or Turn(port.new_id("turn"), start_ms)
        turn.text, turn.end_ms = turn.text + text, max(turn.end_ms, end_ms)
        port.after_silence("caller quiet", port.profile.quiet_ms / 1000, self.end_turn)
        if turn.logged:
            port.emit(ev.TranscriptExtended(turn.id, text))
        elif not any(words.startswith(turn.text.strip()) for words in self._unanswered):
            self._log(turn, expects_reply=turn.reply_began_ms is None)
            return turn.id
        return None

    def _log(self, turn: Turn, *, expects_reply: bool) -> None:
        turn.logged = True
        self._port.emit(ev.SpeechStarted(turn.id, expects_reply), ev.SpeechJoined(turn.id))
        self._port.emit(ev.TranscriptExtended(turn.id, turn.text))

    def model_took_turn(self, at_ms: float) -> None:
        if self.turn is None:
            self._unanswered = []
        elif self.turn.reply_began_ms is None:
            self.turn.reply_began_ms = at_ms

    def end_turn(self) -> None:
        if turn := self.turn:
            self.turn, said = None, turn.text.strip()
            if not turn.logged and said not in self._unanswered:
                self._log(turn, expects_reply=False)  # it only began like the last one
            if turn.logged:
                self._port.emit(ev.TranscriptEnded(turn.id, "final"))
                self._unanswered = [said, *(f"{earlier} {said}" for earlier in self._unanswered)][:_MOST_PARTS]
            if turn.reply_began_ms is not None:
                self._unanswered = []


def _needs_space(before: str, first: str) -> bool:
    """Scripts without capitals may not part their words at all."""
    return not before.isspace() and (first.isdigit() or first.isupper() or first.islower())
