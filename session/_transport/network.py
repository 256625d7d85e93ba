"""The world outside a session. The simulator puts its own in `NETWORK`; the rest of the shell runs unchanged."""

import os
import random
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from typing import Any, TypeVar

import anyio
import anyio.to_thread

from turnlog._transport.backend import on_asyncio
from turnlog._transport.sockets import Listener, Socket
from turnlog.core.adapter import Endpoint

T = TypeVar("T")

_REDIAL_SPACING_SECONDS = 0.01
_HERD_SECONDS = 1


class Network:
    environ: Mapping[str, str] = os.environ
    _redials_until = 0.0

    def dial(self, endpoint: Endpoint, listener: Listener) -> AbstractAsyncContextManager[Socket]:
        """Raises `DialFailed`. Leaving the context closes the socket within `CLOSE_SECONDS`."""
        if on_asyncio():
            from turnlog._transport.socket_asyncio import dial
        else:
            from turnlog._transport.socket_trio import dial
        return dial(endpoint, listener)

    async def in_thread(self, function: Callable[[], T], limiter: anyio.CapacityLimiter | None = None) -> T:
        """With no limiter it gets a thread of its own, which waits for no other and lets the process exit."""
        if limiter is None and on_asyncio():
            from turnlog._transport.threads import in_daemon_thread

            return await in_daemon_thread(function)
        limiter = limiter or anyio.CapacityLimiter(1)
        return await anyio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=limiter)

    def models_for(self, asked: list[Any]) -> list[Any]:
        """The simulator can put another provider's `Model` in place of the one that an app names."""
        return asked

    def for_aside(self) -> "Network":
        """The simulator keeps an aside's session apart from the call's."""
        return self

    def on_session(self, session: Any) -> None:
        """Called before a `Session` first dials."""

    def wall_time(self) -> float:
        return time.time()

    def random(self) -> float:
        return random.random()

    def spread(self) -> float:
        """How long to put off a first redial. One call alone does not wait, but a herd that drops at once does."""
        now = time.monotonic()
        self._redials_until = max(self._redials_until, now) + _REDIAL_SPACING_SECONDS
        return self.random() * min(2 * (self._redials_until - _REDIAL_SPACING_SECONDS - now), _HERD_SECONDS)


NETWORK: ContextVar[Network] = ContextVar("turnlog.network", default=Network())  # noqa: B039 (it is meant to be shared)
