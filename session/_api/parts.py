"""The parts of a running session, and the one task that they live in."""

import functools
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

import anyio

from turnlog._api.asides import Asides, Connect
from turnlog._guardrails.guardrail import Guardrail
from turnlog._guardrails.screening import Screening
from turnlog._runtime.dialer import Dialer
from turnlog._runtime.logger import CallLogger
from turnlog._runtime.redaction import Redaction
from turnlog._runtime.runtime import Runtime
from turnlog._runtime.spending import Spending
from turnlog._tools.declaring import BoundTool
from turnlog._tools.runner import Runner
from turnlog.stores import MemoryStore

FLUSH_SECONDS = 5


class Parts:
    def __init__(
        self,
        runtime: Runtime,
        dialer: Dialer,
        tools: dict[str, BoundTool],
        guardrails: Sequence[Guardrail],
        hide_tool_errors: bool,
        redaction: Redaction | None,
        logger: CallLogger,
        spending: Spending,
        connect: Connect,
        session: object,
    ) -> None:
        """`session` is what tools are given by `current_call()`."""
        self.runtime, self.dialer, self.spending = runtime, dialer, spending
        self.logger = logger
        self._screening = Screening(runtime, list(guardrails), redaction)
        self.runner = Runner(
            runtime, session, tools, self._screening.cleared, None if hide_tool_errors else dialer.redact, logger
        )
        self.finished = runtime.backend.new_flag()
        connect_aside = functools.partial(_connect_aside, connect, logger, redaction)
        self.asides = Asides(runtime, dialer, functools.partial(connect_aside, metadata=runtime.engine.setup.metadata))
        runtime.reactors += [dialer.react, self.runner.react] + [self._screening.react] * bool(guardrails)
        if guardrails:
            runtime.on_generated = self._screening.judge_ahead_of_end
        runtime.reactors += [self.asides.react] * bool(runtime.engine.setup.compact_at)
        runtime.journal.readers += [logger.read, spending.read]

    async def run(self, *, after_crash: bool) -> None:
        """It is shielded, so that only the session's own end ends it."""
        runtime, reason = self.runtime, "closed"
        try:
            async with anyio.create_task_group() as tasks:
                tasks.cancel_scope.shield = True
                runtime.backend.start(tasks, runtime.on_alarm)
                try:
                    self._screening.recover()
                    self.runner.recover()  # after the guardrails, or the results that it logs would be judged twice
                    if after_crash:
                        runtime.engine.take_over()
                    runtime.pump()
                    self.logger.resumed(runtime.projections.obligations.owed)
                    reason = await self.dialer.run()
                except Exception as error:
                    runtime.fail(error)
                runtime.end(reason)
                await runtime.journal.make_durable(FLUSH_SECONDS)
                runtime.backend.stop()
                tasks.cancel_scope.cancel()
        finally:
            try:
                runtime.backend.stop()
                runtime.end(reason)  # a loop that shuts down cancels every task, shielded or not
                await runtime.journal.close()
            finally:
                self.finished.set()
                runtime.notify()
                self.logger.ended(runtime.error)


def _connect_aside(
    connect: Connect, logger: CallLogger, redaction: Redaction | None, *models: Any, **settings: Any
) -> AbstractAsyncContextManager[Any]:
    """An aside's own session is as private as its call, and goes by that call's name in `logging`."""
    store = MemoryStore()
    store.name = f"{logger.call}, aside"
    return connect(*models, **settings, log=store, redact=redaction.function if redaction else None)
