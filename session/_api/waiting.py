"""The waits that follow the clock and the listener, and not only the log."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from turnlog._runtime.runtime import Runtime
from turnlog.core.engine.connection import OPEN
from turnlog.core.engine.director import REPORT_SECONDS
from turnlog.core.engine.lookout import DEAD_MICROPHONE_SECONDS
from turnlog.core.log import events as ev
from turnlog.core.log.values import Content, Message
from turnlog.core.state.ledger import CALLERS_ROLES

_SIGNS_OF_SPEECH = (ev.SpeechStarted, ev.SpeechStopped, ev.ResponseStarted, ev.ResponseEnded)


async def for_playback(runtime: Runtime) -> None:
    engine = runtime.engine

    def finishes_at() -> float | None:
        return math.inf if engine.director.given.sources else engine.speaker.finishes_at()

    while not runtime.stopping and runtime.awake() and (end := finishes_at()) is not None:
        with anyio.move_on_after(end - runtime.clock.now + 0.001):
            await runtime.until(lambda: runtime.stopping or finishes_at() != end)


async def for_idle(runtime: Runtime, seconds: float) -> None:
    """Returns also when the session stops. In an outage the caller may be speaking unheard, so that is not idle."""
    engine, signs = runtime.engine, []

    def is_busy() -> bool:
        is_open = engine.connection is not None and engine.connection.phase is OPEN
        is_speaking = engine.hears_a_turn or engine.keypad.is_in_use
        return bool(is_speaking or runtime.projections.obligations.open_ids or not is_open)

    def note(event: ev.Event) -> None:
        is_input = isinstance(event, ev.InputQueued) and (event.respond or _is_the_callers(event.content))
        signs.extend([event] * (is_input or isinstance(event, _SIGNS_OF_SPEECH)))

    runtime.reactors = [*runtime.reactors, note]
    try:
        while not runtime.stopping:
            while runtime.awake() and not runtime.stopping and is_busy():
                with anyio.move_on_after(DEAD_MICROPHONE_SECONDS):
                    await runtime.until(lambda: runtime.stopping or not is_busy())
            signs.clear()
            await _for_reported_playback(runtime)
            with anyio.move_on_after(seconds):
                await runtime.until(lambda: runtime.stopping or signs or is_busy())
            if not (signs or is_busy()):
                return
    finally:
        runtime.reactors = [react for react in runtime.reactors if react is not note]


async def _for_reported_playback(runtime: Runtime) -> None:
    """A `played()` may never come."""
    engine = runtime.engine
    playback, last_sign_at = engine.speaker.playback, None
    while runtime.awake() and last_sign_at != playback.last_sign_at():
        last_sign_at = playback.last_sign_at()
        overdue_in = math.inf if engine.setup.call_id else last_sign_at + REPORT_SECONDS - runtime.clock.now
        with anyio.move_on_after(overdue_in):
            await for_playback(runtime)
            return


def _is_the_callers(content: Content) -> bool:
    return isinstance(content, Message) and content.role in CALLERS_ROLES


@contextmanager
def in_tool(runtime: Runtime, id: str) -> Iterator[None]:
    """Tell the engine that a tool's result will not come before this reply."""
    awaited = runtime.engine.director.awaited_by_tools
    awaited.append(id)
    runtime.pump_soon()
    runtime.notify()
    try:
        yield
    finally:
        awaited.remove(id)
