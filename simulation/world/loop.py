"""An asyncio event loop on a virtual clock: when nothing is ready to run, time jumps to the next timer."""

import asyncio
import math
import selectors
from collections.abc import Callable
from typing import Any


class _NoWaiting(selectors.SelectSelector):
    def __init__(self, idle: Callable[[float], None]) -> None:
        super().__init__()
        self._idle = idle

    def select(self, timeout: float | None = None) -> list[Any]:
        if timeout != 0:
            self._idle(math.inf if timeout is None else timeout)
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """It polls no real socket, and runs what `asyncio.to_thread` is given at once."""

    def __init__(self) -> None:
        self._now = 0.0
        self._until: float | None = None
        super().__init__(_NoWaiting(self._pass_time))

    def time(self) -> float:
        return self._now

    def run_for(self, seconds: float) -> None:
        """Run all that is ready, and all that becomes ready in this much virtual time."""
        self._until = self._now + seconds
        try:
            self.run_forever()
        finally:
            self._until = None

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future

    def _pass_time(self, seconds: float) -> None:
        if self._until is not None and self._now + seconds > self._until:
            self._now = max(self._now, self._until)
            self.stop()
        elif seconds == math.inf:
            raise RuntimeError("Every task is waiting, and no timer is set: this would hang for ever.")
        else:
            self._now += seconds
