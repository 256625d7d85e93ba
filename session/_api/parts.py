"""The parts of a running session, and the one task that they live in."""

from collections.abc import Sequence

import anyio

from turnlog._api.asides import Asides, Connect
from turnlog._guardrails.guardrail import Guardrail
from turnlog._guardrails.screening import Screening
from turnlog._runtime.dialer import Dialer
from turnlog._runtime.runtime import Runtime
from turnlog._tools.declaring import BoundTool
from turnlog._tools.runner import Runner

FLUSH_SECONDS = 5


class Parts:
    def __init__(
        self,
        runtime: Runtime,
        dialer: Dialer,
        tools: dict[str, BoundTool],
        guardrails: Sequence[Guardrail],
        hide_tool_errors: bool,
        connect: Connect,
        session: object,
    ) -> None:
        """`session` is what tools are given by `current_call()`."""
        self.runtime, self.dialer = runtime, dialer
        self._screening = Screening(runtime, list(guardrails))
        self.runner = Runner(
            runtime, session, tools, self._screening.cleared, None if hide_tool_errors else dialer.redact
        )
        self.finished = runtime.backend.new_flag()
        self.asides = Asides(runtime, dialer, connect)
        runtime.reactors += [dialer.react, self.runner.react] + [self._screening.react] * bool(guardrails)
        runtime.reactors += [self.asides.react] * bool(runtime.engine.setup.compact_at)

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
