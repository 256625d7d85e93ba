"""How a session keeps its call going."""

from dataclasses import dataclass, replace
from typing import Annotated

import msgspec

from turnlog._config.settings import Positive, checked

_NotNegative = Annotated[float, msgspec.Meta(ge=0)]
_ATTEMPTS = 6
_PATIENCE_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class Reconnect:
    """The first redial is immediate. Then the wait doubles from `delay` to `max_delay` seconds, give or take 25%.

    Args:
        patience: How long to go on redialling a call that had begun, past `attempts`, and with each fallback in turn.
            By default 60 s, unless `attempts` is changed.
        freeze: How long a link may be silent before it can be found dead. `None` leaves it 45 s.
        stall: How long a question may wait behind a response that makes no progress. `None` is for ever.
        resend: The most speech that is kept, to be sent again after a drop.
    """

    attempts: int = _ATTEMPTS
    delay: float = 0.25
    max_delay: float = 8
    patience: float | None = None
    freeze: float | None = 3
    stall: float | None = 7
    resend: float = 30

    def __post_init__(self) -> None:
        for name in ("attempts", "delay", "max_delay", "resend"):
            checked(f"Reconnect.{name}", getattr(self, name), _NotNegative)
        checked("Reconnect.patience", self.patience, _NotNegative | None)
        checked("Reconnect.freeze", self.freeze, Positive | None)
        checked("Reconnect.stall", self.stall, Positive | None)


def policy_for(reconnect: bool | Reconnect) -> Reconnect:
    """With its patience settled. A call that cannot redial is better off on the connection that it has."""
    policy = reconnect if isinstance(reconnect, Reconnect) else Reconnect() if reconnect else Reconnect(attempts=0)
    if policy.patience is None:
        policy = replace(policy, patience=_PATIENCE_SECONDS * (policy.attempts == _ATTEMPTS))
    return policy if policy.attempts or policy.patience else replace(policy, freeze=None, stall=None, resend=0)
