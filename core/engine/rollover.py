"""When to leave a connection for a new one: between turns if possible, and before the provider ends it."""

import math
from typing import Any

from turnlog.core.adapter import Adapter, Expiring
from turnlog.core.state.ledger import Ledger

ROLLOVER_SECONDS = 120  # how long before a connection's end to start looking for a pause between turns
FORCED_ROLLOVER_SECONDS = 2  # and when to stop looking
HANDOFF_SECONDS = 15  # how long a tool's result may wait for a pause in which to hand off


class Rollover:
    __slots__ = ("_holds_result", "earliest", "hands_off", "latest")

    def __init__(self) -> None:
        self.earliest = self.latest = math.inf
        self.hands_off = self._holds_result = False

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

    def deadline(self, now: float) -> float:
        return self.earliest if now < self.earliest else self.latest

    def is_due(self, now: float, ledger: Ledger, adapter: Adapter[Any]) -> bool:
        if now < self.earliest:
            return False
        return now >= self.latest or _between_turns(ledger, adapter) or (self._holds_result and _between_rounds(ledger))


def _between_rounds(ledger: Ledger) -> bool:
    """The provider may do nothing more until it has the result. Whatever has words can be asked of the next."""
    lifecycle = ledger.lifecycle
    return lifecycle.responses.keys() <= ledger.paused_responses() and lifecycle.wordless.isdisjoint(lifecycle.turns)


def _between_turns(ledger: Ledger, adapter: Adapter[Any]) -> bool:
    lifecycle, outbox = ledger.lifecycle, ledger.outbox
    if lifecycle.responses or lifecycle.turns or outbox.in_flight or adapter.holds_input():
        return False
    return outbox.asked.isdisjoint(ledger.conversation.causes())
