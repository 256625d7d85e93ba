"""Whether the model has gone from a connection whose link works.

A reply that was given up holds no later question back, so none counts as a stall. But the provider may still be stuck
on it, and would then refuse or ignore the caller for the rest of the call.
"""

import math

from turnlog.core.log import events as ev
from turnlog.core.state.ledger import Ledger


class Absence:
    __slots__ = ("_ledger", "_silent_at", "_was_tried", "since")

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.since = math.inf  # when it first looked so, if the model has given no sign since
        self._silent_at = math.inf  # the first time that it left a prompt unanswered, since it last spoke
        self._was_tried = False  # a new connection, since it last spoke. If it is still silent, that is its choice

    def note(self, event: ev.Event) -> None:
        now, lifecycle = self._ledger.log.clock.now, self._ledger.lifecycle
        match event:
            case ev.ResponseStarted(backend=False) | ev.UsageReported(response_id=str()):
                self.since = math.inf
            case ev.ResponseEnded(id) if (said := lifecycle.responses.get(id)) and not said.backend:
                if said.chars or id in self._ledger.audio_ms:
                    self._silent_at, self._was_tried = math.inf, False
            case ev.ConnectionOpened():
                self.since = self._silent_at = math.inf
            case ev.ReplyGivenUp(status="timed_out"):
                self.since = min(self.since, now)
            case ev.ReplyGivenUp(causes, "silent", inferred=True, response_id=None):
                if self._was_tried or self._ledger.rounds.unfinished or lifecycle.wordless.issuperset(causes):
                    return
                if now > self._silent_at:
                    self.since, self._was_tried = -math.inf, True  # it has had time enough for a sign
                self._silent_at = min(self._silent_at, now)
