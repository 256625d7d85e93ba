"""What a session and its socket know of each other."""

from typing import Protocol

from turnlog.core.log.values import Problem

DIAL_SECONDS = 10
CLOSE_SECONDS = 2


class Socket(Protocol):
    def write(self, frame: bytes) -> None:
        """Never waits and never raises. What a dead socket is given is lost, and `on_closed` follows."""

    def ping(self) -> None:
        """Likewise."""


class Listener(Protocol):
    def on_frames(self, frames: list[bytes]) -> None: ...

    def on_pong(self) -> None: ...

    def on_congestion(self, congested: bool) -> None: ...

    def on_closed(self, code: int, reason: str) -> None:
        """Called after the last frame, perhaps more than once."""


class DialFailed(Exception):
    def __init__(self, error: Problem, status: int | None = None, retry_after: float = 0) -> None:
        self.error, self.status, self.retry_after = error, status, retry_after
