"""A thread for a function that may never return."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import anyio

# anyio's worker threads keep the process alive, and it has no public way to let another thread call `from_thread.run`.
from anyio._core._eventloop import claim_worker_thread, get_async_backend, set_current_async_library, threadlocals

T = TypeVar("T")


async def in_daemon_thread(function: Callable[[], T]) -> T:
    """On asyncio. A cancellation leaves the thread to finish, and `anyio.from_thread.check_cancelled` tells it."""
    backend, loop, context = get_async_backend(), asyncio.get_running_loop(), contextvars.copy_context()
    context.run(set_current_async_library, None)
    future: Future[T | None] = Future()
    raised: list[BaseException] = []  # not through the future, which cannot carry a `StopIteration`

    def work() -> None:
        with claim_worker_thread(backend, loop):
            threadlocals.current_cancel_scope = scope
            try:
                future.set_result(context.run(function))
            except BaseException as error:
                raised.append(error)
                future.set_result(None)

    future.set_running_or_notify_cancel()
    with anyio.CancelScope() as scope:
        threading.Thread(target=work, name="turnlog tool", daemon=True).start()
        try:
            result = await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            scope.cancel()
            raise
    if raised:
        raise raised.pop()
    return result  # type: ignore[return-value]
