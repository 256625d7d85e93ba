"""The world outside a session. The simulator puts its own in `NETWORK`; the rest of the shell runs unchanged."""

import os
import random
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol, TypeVar

import anyio
import anyio.to_thread

from turnlog._backend import on_asyncio
from turnlog.core.adapter import Endpoint
from turnlog.core.values import Problem

if TYPE_CHECKING:
    from turnlog._config import Model
    from turnlog._session import Session

T = TypeVar("T")

DIAL_SECONDS = 10
CLOSE_SECONDS = 2


class Socket(Protocol):
    def write(self, frame: bytes) -> None:
        """Never waits and never raises. What a dead socket is given is lost, and `on_closed` follows."""


class Listener(Protocol):
    def on_frames(self, frames: list[bytes]) -> None: ...

    def on_congestion(self, congested: bool) -> None: ...

    def on_closed(self, code: int, reason: str) -> None:
        """Called after the last frame, perhaps more than once."""


class DialFailed(Exception):
    def __init__(self, error: Problem, status: int | None = None, retry_after: float = 0) -> None:
        self.error, self.status, self.retry_after = error, status, retry_after


class Network:
    environ: Mapping[str, str] = os.environ

    def dial(self, endpoint: Endpoint, listener: Listener) -> AbstractAsyncContextManager[Socket]:
        """Raises `DialFailed`. Leaving the context closes the socket within `CLOSE_SECONDS`."""
        if on_asyncio():
            from turnlog._socket_asyncio import dial
        else:
            from turnlog._socket_trio import dial
        return dial(endpoint, listener)

    async def in_thread(self, function: Callable[[], T], limiter: anyio.CapacityLimiter | None = None) -> T:
        return await anyio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=limiter)

    def models_for(self, asked: "list[Model]") -> "list[Model]":
        """The simulator can put another provider in place of the one that an app names."""
        return asked

    def on_session(self, session: "Session") -> None:
        """Called before a session first dials."""

    def wall_time(self) -> float:
        return time.time()

    def random(self) -> float:
        return random.random()


NETWORK: ContextVar[Network] = ContextVar("turnlog.network", default=Network())  # noqa: B039 (it has no state)
