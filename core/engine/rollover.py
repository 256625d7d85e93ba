"""When to leave a connection for a new one: between turns if possible, and before the provider ends it.

At a pause a standby is dialled and given the conversation. The old connection serves the call until that is ready.
"""

import math
from collections.abc import Callable
from typing import Any, Literal

from turnlog.core.adapter import Adapter, Expiring
from turnlog.core.log.values import Clear, Commit, Message
from turnlog.core.state.ledger import Ledger

ROLLOVER_SECONDS = 120  # how long before a connection's end to start looking for a pause between turns
FORCED_ROLLOVER_SECONDS = 2  # and when to stop looking
HANDOFF_SECONDS = 15  # how long a tool's result may wait for a pause in which to hand off
LEAD_SECONDS = 3  # before a move with no pause, to open the socket
NOISE_SECONDS = 2  # sound that lasts this long and starts no turn is no speech
RECEIPT_SECONDS = 1  # a handoff waits for word of a message, which may never come. The next connection gets it again
RETRY_SECONDS = 5
UNHEARD_SECONDS = 2  # of a reply may be left to play: only its own connection can be told of a cut, but a dial is slow

Step = Literal["socket", "handshake", "switch", "leave"] | None


class Rollover:
    __slots__ = (
        "_holds_result",
        "_no_standby_until",
        "_pause_at",
        "_standby_ready_at",
        "earliest",
        "hands_off",
        "is_stuck",
        "latest",
        "overlaps",
    )

    def __init__(self, overlaps: bool) -> None:
        self.earliest = self.latest = self._standby_ready_at = math.inf
        self.hands_off = self._holds_result = False
        self.is_stuck = False  # the provider may never finish what it has
        self.overlaps = overlaps
        self._no_standby_until = self._pause_at = -math.inf

    def plan(self, expiring: Expiring, now: float) -> None:
        left = max(0.0, expiring.at - now)
        self.earliest = min(self.earliest, expiring.at - min(ROLLOVER_SECONDS, left if expiring.warning else left / 4))
        self.latest = min(self.latest, expiring.at - min(FORCED_ROLLOVER_SECONDS, left / 10))

    def at_next_pause(self, now: float) -> None:
        self.earliest = min(self.earliest, now)

    def for_handoff(self, now: float) -> None:
        self.hands_off = True
        self.at_next_pause(now)

    def hurry(self, now: float) -> None:
        """A tool's result waits for the handoff, if that needs a new connection."""
        if self.hands_off:
            self.latest, self._holds_result = min(self.latest, now + HANDOFF_SECONDS), True

    def standby_is_ready(self, now: float) -> None:
        self._standby_ready_at = min(self._standby_ready_at, now)

    def standby_failed(self, now: float) -> None:
        """A move that cannot wait is made the other way round, in case the provider allows only one connection."""
        self._standby_ready_at, self._no_standby_until = math.inf, now + RETRY_SECONDS
        self.overlaps &= self.earliest > now or (self.latest < math.inf and not self.hands_off)

    def deadline(self, now: float) -> float:
        if now < self.earliest:
            return self.earliest
        listening = now + 0.1 if self._standby_ready_at < math.inf else math.inf
        changes = (self.latest - LEAD_SECONDS, self._no_standby_until, self._pause_at, listening)
        return min([self.latest, *(at for at in (*changes, self._receipts_until) if at > now)])

    @property
    def _receipts_until(self) -> float:
        return self.earliest + RECEIPT_SECONDS if self.hands_off else math.inf

    def next_step(
        self, now: float, ledger: Ledger, adapter: Adapter[Any], is_quiet: Callable[[], bool], heard_at: float
    ) -> Step:
        """A move waits a little for a quiet microphone, since the provider may not have noticed new speech yet."""
        self._pause_at = -math.inf if self.hands_off else heard_at - UNHEARD_SECONDS  # or the old agent may answer
        at_pause = now >= self._pause_at and _between_turns(ledger, adapter, now < self._receipts_until)
        is_held_up = self.is_stuck or (self._holds_result and not _may_follow_its_call(ledger, adapter))
        at_pause = at_pause or (is_held_up and _between_rounds(ledger))
        if now >= self.latest or (at_pause and not self.overlaps):
            return "leave"
        if at_pause and self._standby_ready_at <= now and (now >= self._standby_ready_at + NOISE_SECONDS or is_quiet()):
            return "switch"
        if not at_pause:
            self._standby_ready_at = math.inf
        if not self.overlaps or now < self._no_standby_until:
            return None
        return "handshake" if at_pause else "socket" if now >= self.latest - LEAD_SECONDS else None


def _between_rounds(ledger: Ledger) -> bool:
    """The provider may do nothing more until it has the result. Whatever has words can be asked of the next."""
    lifecycle = ledger.lifecycle
    return _generating(ledger) <= ledger.paused_responses() and lifecycle.wordless.isdisjoint(lifecycle.turns)


def _may_follow_its_call(ledger: Ledger, adapter: Adapter[Any]) -> bool:
    """A response can go on with words or further calls, which a move would cut off."""
    callers = {ledger.rounds.calls[id].response_id for id in ledger.awaited_calls()}
    return not (callers.isdisjoint(ledger.lifecycle.responses) or adapter.waits_for_result())


def _generating(ledger: Ledger) -> set[str]:
    """Given audio needs no connection."""
    return {id for id, response in ledger.lifecycle.responses.items() if not response.given}


def awaits_detection(ledger: Ledger, adapter: Adapter[Any]) -> bool:
    """The app has turned it on, so no commit need come for this push-to-talk connection."""
    is_due = adapter.setup.turn_detection is None and ledger.connections.setup.turn_detection is not None
    return is_due and not any(isinstance(content, Commit | Clear) for content in ledger.outbox.waiting.values())


def _between_turns(ledger: Ledger, adapter: Adapter[Any], awaits_receipts: bool) -> bool:
    lifecycle, outbox = ledger.lifecycle, ledger.outbox
    is_sending = any(awaits_receipts or not isinstance(sent, Message) for sent in outbox.in_flight.values())
    if awaits_detection(ledger, adapter):
        has_speech = any(turn.commit_id for turn in lifecycle.turns.values())  # the rest is sent again
    else:
        has_speech = bool(lifecycle.turns) or adapter.holds_input()
    if _generating(ledger) or has_speech or is_sending:
        return False
    if any(call.hosted for call in ledger.rounds.unfinished.values()):
        return False  # it would end with its connection
    if awaits_detection(ledger, adapter) and lifecycle.turn_for_commit():
        return True  # what was asked may be waiting for the end of that turn
    return outbox.asked.isdisjoint(ledger.conversation.causes())
