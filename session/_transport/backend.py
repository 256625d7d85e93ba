"""What a session needs of its event loop, in each loop's own terms.

anyio's events and deadlines cost several times as much, and cannot be used from a socket's callback.
"""

import contextvars
import math
import sys
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from typing import Any, Protocol

import anyio
from anyio.abc import TaskGroup

Task = Callable[[], Coroutine[Any, Any, None]]

_detached: set[object] = set()  # asyncio holds its tasks only weakly


class Flag(Protocol):
    """A one-shot event."""

    def set(self) -> None: ...

    async def wait(self) -> object: ...


class Backend(Protocol):
    """One session's clock, alarm and tasks. Tasks and the alarm run in the context that the session was made in."""

    time: Callable[[], float]
    checkpoint: Callable[[], Awaitable[None]]

    def new_flag(self) -> Flag: ...

    def start(self, tasks: TaskGroup, on_alarm: Callable[[], None]) -> None: ...

    def set_alarm(self, when: float) -> None:
        """Replaces the one before."""

    def spawn(self, task: Task) -> None:
        """Run it in the task group, unless `stop` comes first."""

    def detach(self, task: Task, on_done: Callable[[], None]) -> Callable[[], object]:
        """Run it outside the task group, so that nothing has to wait for it. Returns what cancels it."""

    def stop(self) -> None: ...


def on_asyncio() -> bool:
    return anyio.get_cancelled_exc_class().__module__.startswith("asyncio")


def current_backend() -> Backend:
    return _Asyncio() if on_asyncio() else _Trio()


class _AsyncioFlag:
    """One is made per audio frame and five are held per call, and `asyncio.Event` allocates a deque for each."""

    __slots__ = ("_loop", "_waiting")

    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self._waiting: list[Any] | None = []  # None once it is set

    def set(self) -> None:
        waiting, self._waiting = self._waiting, None
        for future in waiting or ():
            if not future.done():
                future.set_result(None)

    async def wait(self) -> None:
        if (waiting := self._waiting) is not None:
            waiting.append(future := self._loop.create_future())
            try:
                await future
            finally:
                waiting.remove(future)


@types.coroutine
def _yield_to_asyncio() -> Generator[None, None, None]:
    """All that `asyncio.sleep(0)` does."""
    yield


class _Asyncio:
    """It holds no task of its own, which would be a tenth of a call's memory."""

    def __init__(self) -> None:
        self._asyncio = sys.modules["asyncio"]
        self._loop = self._asyncio.get_running_loop()
        self.time: Callable[[], float] = self._loop.time
        self.checkpoint: Callable[[], Awaitable[None]] = _yield_to_asyncio
        self._context = contextvars.copy_context()
        self._tasks: TaskGroup | None = None
        self._alarm: Any = None
        # uvloop rounds to the nearest millisecond, and an alarm that rings early is set again until its time has come.
        self._slack = 0.0005 if type(self._loop).__module__.startswith("uvloop") else 0
        self._unstarted: list[Task] = []

    def new_flag(self) -> Flag:
        return _AsyncioFlag(self._loop)

    def start(self, tasks: TaskGroup, on_alarm: Callable[[], None]) -> None:
        self._tasks, self._on_alarm = tasks, on_alarm

    def set_alarm(self, when: float) -> None:
        if self._alarm:
            self._alarm.cancel()
        if self._tasks:
            self._alarm = self._loop.call_at(when + self._slack, self._on_alarm, context=self._context)

    def spawn(self, task: Task) -> None:
        """In anyio only a task may start another, so a brief one does it. `create_task` could run that eagerly."""
        if self._tasks:
            if not self._unstarted:
                self._starter = self._asyncio.Task(self._start_tasks(), loop=self._loop, context=self._context)
            self._unstarted.append(task)

    async def _start_tasks(self) -> None:
        while self._tasks and self._unstarted:
            self._tasks.start_soon(self._unstarted.pop(0))

    def detach(self, task: Task, on_done: Callable[[], None]) -> Callable[[], object]:
        """asyncio's own cancellation strikes once, so cleanup can await. It also passes through anyio's shields."""
        running = self._asyncio.Task(task(), loop=self._loop)
        _detached.add(running)
        running.add_done_callback(_detached.discard)
        running.add_done_callback(lambda _: on_done())
        cancel: Callable[[], object] = running.cancel
        return cancel

    def stop(self) -> None:
        self._tasks = None
        self.set_alarm(math.inf)


class _Trio:
    def __init__(self) -> None:
        self._trio = sys.modules["trio"]
        self.time: Callable[[], float] = self._trio.current_time
        self.checkpoint: Callable[[], Awaitable[None]] = self._trio.lowlevel.checkpoint
        self._sleep = anyio.CancelScope()
        self._alarm_at = math.inf
        self._unstarted: list[Task] = []

    def new_flag(self) -> Flag:
        flag: Flag = self._trio.Event()
        return flag

    def start(self, tasks: TaskGroup, on_alarm: Callable[[], None]) -> None:
        tasks.start_soon(self._keep_time, tasks, on_alarm)

    def set_alarm(self, when: float) -> None:
        self._sleep.deadline = self._alarm_at = when

    def spawn(self, task: Task) -> None:
        self._unstarted.append(task)
        self._sleep.cancel()

    async def _keep_time(self, tasks: TaskGroup, on_alarm: Callable[[], None]) -> None:
        while True:
            while self._unstarted:
                tasks.start_soon(self._unstarted.pop(0))
            with anyio.CancelScope(deadline=self._alarm_at) as self._sleep:
                await anyio.sleep_forever()
            if self.time() >= self._alarm_at:
                self._alarm_at = math.inf
                on_alarm()

    def detach(self, task: Task, on_done: Callable[[], None]) -> Callable[[], object]:
        async def run() -> None:
            try:
                with scope:
                    await task()
            finally:
                on_done()

        scope = anyio.CancelScope()
        self._trio.lowlevel.spawn_system_task(run, context=contextvars.copy_context())
        return scope.cancel

    def stop(self) -> None:
        """Its task ends with the group."""
