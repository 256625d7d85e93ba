"""Where to dial next after a connection is over, and when."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from turnlog._config.reconnect import Reconnect
from turnlog._config.target import Target
from turnlog._transport.network import Network
from turnlog.adapters.overloads import may_pass
from turnlog.core.adapter import Ending
from turnlog.core.errors import ConnectionLostError, ProviderError, TurnlogError

LONGEST_RETRY_AFTER = 30
OUTAGE_DELAY_SECONDS = 1.5  # at the most, while a caller is holding the line
HURRIED_SECONDS = 2  # for a dial and its handshake, when another try may well be faster
ROUND_SECONDS = 3  # for those of all the models, if each has been quick before
LAST_CHANCE_SECONDS = 15  # at the end of the patience, in which a provider may be as slow as ever

_KEY_REFUSED = re.compile(r"^http_40[13]|invalid_api_key|api key|authentication", re.IGNORECASE)


class Redials:
    def __init__(self, targets: Sequence[Target], policy: Reconnect, network: Network) -> None:
        self.targets = list(targets)
        self._spares: list[Target] = []  # left for an overload, and tried again only if another cannot be had
        self._policy, self._network = policy, network
        self._took: dict[str, float] = {}  # by model, its latest dial and handshake
        self._renewals = 0
        self.is_healthy()

    def aim_at(self, targets: Sequence[Target]) -> None:
        """A spare has not been checked against the new settings."""
        self.targets, self._spares = list(targets), []

    def is_healthy(self) -> None:
        self._rounds = 0  # failures, counting one for all the models that were tried in turn
        self._moves = 0  # rollovers in quick succession: they back off too, but use up no attempts
        self._turns = 0
        self._hung = Counter[str]()  # dials that were given up, by model
        self._gives_up_at = math.inf

    def opened(self, model: str, seconds: float) -> None:
        self._took[model], self._renewals = seconds, 0

    def seconds_for_dial(self, now: float) -> float:
        """A dial to a provider that is down can hang, and would miss its return or keep a fallback waiting."""
        has_fallback = self._turns < len(self.targets) - 1
        is_awaited = self._took and now < self._gives_up_at - LAST_CHANCE_SECONDS
        if not (self._policy.patience and (is_awaited or has_fallback)):
            return math.inf
        took = self._took.get(model := self.targets[0].model.name)
        if took is None:
            return HURRIED_SECONDS * (1 + self._hung[model])
        return max(min(HURRIED_SECONDS, ROUND_SECONDS / len(self.targets)), 3 * took)

    def plan(self, ending: Ending, now: float, tried_for: float | None) -> float | TurnlogError:
        """Puts the next model first, and returns how long to wait. `tried_for` is `None` if the connection opened."""
        policy, rounds = self._policy, self._rounds
        is_awaited = self._took and policy.patience  # also past it: slow failures leave attempts over
        longest = min(policy.max_delay, OUTAGE_DELAY_SECONDS if is_awaited else math.inf)
        if ending.reason == "rollover":
            self._moves += 1
            return self._backoff(self._moves - 1, longest)
        is_overloaded = tried_for is None and ending.next == "give_up" and bool(ending.error and may_pass(ending.error))
        if not is_overloaded and (tried_for is not None or ending.next == "give_up"):
            self.targets, self._spares = [*self.targets, *self._spares], []
        self._hung[self.targets[0].model.name] += ending.error is not None and ending.error.code == "stalled"
        self._gives_up_at = min(self._gives_up_at, now + (policy.patience or 0))
        is_patient = bool(self._took) and now < self._gives_up_at
        if (is_patient or rounds < policy.attempts) and (ending.next == "redial" or self._renews_key(ending)):
            if (
                policy.patience
                and len(self.targets) > 1
                and ending.next == "redial"
                and (tried_for is not None or rounds > 1)
            ):
                self.targets.append(self.targets.pop(0))
                self._turns += 1
                if self._turns % len(self.targets):
                    return 0
            self._rounds += 1
            wait = self._backoff(rounds, longest)
            wait = wait - (tried_for or 0) * is_patient if rounds else self._network.spread() * is_patient
            return max(0, wait, min(ending.retry_after, LONGEST_RETRY_AFTER))
        if len(self.targets) == 1 or (policy.patience and ending.next == "redial"):
            return self._error(ending)
        left = self.targets.pop(0)
        self._spares += [left] * is_overloaded
        self._rounds = self._renewals = self._turns = 0
        return 0

    def _backoff(self, failures: int, longest: float) -> float:
        delay = min(self._policy.delay * 2.0 ** min(failures - 1, 30), longest) if failures else 0
        return delay * (0.75 + self._network.random() / 2)  # so that a fleet does not dial in step

    def _renews_key(self, ending: Ending) -> bool:
        """A function's key gets one more try, whether it was refused at the upgrade or after it."""
        if not self.targets[0].renewed_by or not _KEY_REFUSED.search(str(ending.error)):
            return False
        self._renewals += 1
        return self._renewals == 1

    def _error(self, ending: Ending) -> TurnlogError:
        model = self.targets[0].model.name
        if ending.next == "give_up":
            code = ending.error.code if ending.error else None
            what = "cannot be trusted" if code == "bad_certificate" else "refused the call"
            return ProviderError(f"{model} {what}: {ending.error}", code)
        what, redials = "Lost the connection" if self._took else "Could not connect", self._rounds
        return ConnectionLostError(
            f"{what} to {model}{f', after {redials} redials' if redials else ''}: {ending.error}"
        )
