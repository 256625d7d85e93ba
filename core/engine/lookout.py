"""Decides when the call leaves an open connection, and when to have another ready: for a freeze, a stall or a move."""

import math
from dataclasses import dataclass

from turnlog.core.adapter import Ending
from turnlog.core.audio.button import Button
from turnlog.core.audio.speaker import Speaker
from turnlog.core.engine.connection import Connection
from turnlog.core.engine.director import Director
from turnlog.core.engine.intake import Intake
from turnlog.core.engine.liveness import SUSPECTED
from turnlog.core.engine.resending import Resending
from turnlog.core.engine.watchdog import Watchdog
from turnlog.core.log import events as ev
from turnlog.core.log.values import Problem
from turnlog.core.state.ledger import Ledger

DEAD_MICROPHONE_SECONDS = 10
_LONGEST_TURN_SECONDS = 120
_FROZEN = Problem("link_frozen", "the link is open, and nothing gets through")


@dataclass(slots=True)
class Lookout:
    ledger: Ledger
    speaker: Speaker
    director: Director
    resending: Resending
    watchdog: Watchdog
    intake: Intake
    button: Button
    stall_seconds: float | None

    def watch(self, connection: Connection, now: float) -> None:
        liveness, adapter, step = connection.liveness, connection.adapter, None
        if now >= liveness.deadline and liveness.is_dead(now, adapter.probe, self._output_is_due):
            connection.end(Ending("read_failed", _FROZEN))
        elif (seconds := self.stall_seconds) and self.watchdog.is_stalled(now, seconds, self.busy_until()):
            error = Problem("stalled", f"a question waited behind {seconds:g} s with no progress")
            self._end_stalled_responses(connection, error)
            self.watchdog.progress_at = now
            connection.leave(Ending("read_failed", error))  # the provider would refuse or queue another request
        elif self._is_to_move(connection, now):
            step = connection.rollover.next_step(
                now, self.ledger, adapter, self.resending.is_quiet, self.speaker.heard_at
            )
        if step == "switch":
            self.resending.forget_unless_it_may_be_speech()
        if step in ("switch", "leave"):
            connection.leave(Ending("rollover", None))
        elif liveness.stage is SUSPECTED and adapter.profile.two_connections:
            connection.wanted_standby = connection.wanted_standby or "socket"
        else:
            connection.wanted_standby = step

    def _is_to_move(self, connection: Connection, now: float) -> bool:
        """Half a stall's time, so that a question which comes at once is moved before it has been refused for good."""
        seconds = None if connection.adapter.setup.call_id else self.stall_seconds
        connection.rollover.is_stuck = bool(seconds and self.watchdog.model_is_gone(now, seconds / 2))
        if connection.rollover.is_stuck:
            connection.rollover.at_next_pause(now)
        return now >= connection.rollover.earliest

    def busy_until(self) -> float:
        """A provider may send nothing while the caller speaks, and may end a turn only once it has been heard."""
        spoke_at = self.resending.spoke_at
        if self.ledger.connections.setup.call_id:  # its audio goes by another route
            spoke_at = min(self.ledger.log.clock.now, self.watchdog.progress_at + _LONGEST_TURN_SECONDS)
        spoke_at = spoke_at if self.ledger.lifecycle.turn_for_commit() else -math.inf
        return max(spoke_at, self.button.spoke_at, self.speaker.playback.ends_at())

    def hears_a_turn(self) -> bool:
        """Only more audio ends one, so it stays open for good if the microphone's stream dies."""
        last_sign_at = self.button.last_sign_at
        if self.ledger.lifecycle.turn_for_commit():
            last_sign_at = max(last_sign_at, self.watchdog.progress_at, self.busy_until())
        return self.ledger.log.clock.now < last_sign_at + DEAD_MICROPHONE_SECONDS

    def _output_is_due(self) -> bool:
        ledger = self.ledger
        is_owed = bool(ledger.conversation.causes()) and not ledger.rounds.unfinished
        return is_owed or bool(ledger.connections.setup.turn_detection and self.resending.last_sound_at() > -math.inf)

    def _end_stalled_responses(self, connection: Connection, error: Problem) -> None:
        """What was said is not said again."""
        ledger, setup = self.ledger, self.ledger.connections.setup
        for id, response in list(ledger.lifecycle.responses.items()):
            if setup.call_id:
                connection.adapter.cancel(id)  # it would go on without this connection
            has_spoken = id in ledger.audio_ms or (response.chars and (setup.call_id or setup.output == "text"))
            if has_spoken and not (response.backend or self.director.is_guarding):
                status = "interrupted" if response.cut else "incomplete"
                ended = ev.ResponseEnded(id, status, response.answers, inferred=True, error=error)
                self.intake.record(ended, connection)
