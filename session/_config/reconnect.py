"""How a session keeps its call going."""

from dataclasses import dataclass
from typing import Annotated

import msgspec

from turnlog._config.settings import checked


@dataclass(frozen=True, kw_only=True)
class Reconnect:
    """The first redial is immediate. Then the wait doubles from `delay` to `max_delay` seconds, give or take 25%."""

    attempts: int = 6
    delay: float = 0.25
    max_delay: float = 8

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            checked(f"Reconnect.{name}", value, Annotated[float, msgspec.Meta(ge=0)])


def policy_for(reconnect: bool | Reconnect) -> Reconnect:
    return reconnect if isinstance(reconnect, Reconnect) else Reconnect() if reconnect else Reconnect(attempts=0)
