"""Runs each whole tool call in a task of its own: at most once, unless a crash cut an idempotent tool short.

A call waits for its guardrails, then for approval, then for its start to be durable, and only then runs. Each wait can
be overtaken by a block, a rejection or the provider taking the call back, so `_obstacle` is asked after each.
"""

import functools
import inspect
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

import anyio
import msgspec

from turnlog._config.secrets import without_credentials
from turnlog._runtime.logger import CallLogger
from turnlog._runtime.runtime import DRAINING, LIVE, Runtime
from turnlog._tools.declaring import BoundTool
from turnlog._tools.outcomes import ERROR_CHARS, Outcome, delivered, failure
from turnlog.core import limits
from turnlog.core.errors import ToolError
from turnlog.core.log import events as ev
from turnlog.core.state.rounds import Call

HOSTED_SECONDS = 120  # for a hosted call's approval, and again for its result
CLEANUP_SECONDS = 3  # for a tool that was cancelled

_UNKNOWN = failure("unknown", "The process stopped while this ran. It may or may not have taken effect.")


@dataclass
class Run:
    """A tool's function, from when it is called until it returns."""

    call: Call
    session: Any
    task: anyio.TaskInfo | None = None  # none while it is in a thread, which reaches the loop through other tasks
    outcome: Outcome | None = None
    claims: list[str] = field(default_factory=list)

    def claim(self, fate: Literal["begun", "not begun"]) -> bool:
        """Its thread may begin it just as the timeout reports it as not run. Only the first of the two is right."""
        self.claims.append(fate)
        return self.claims[0] == fate


CURRENT: ContextVar[Run | None] = ContextVar("turnlog.run", default=None)


class Runner:
    def __init__(
        self,
        runtime: Runtime,
        session: object,
        tools: dict[str, BoundTool],
        cleared: Callable[[str, str], bool],
        redact: Callable[[str], str] | None,
        logger: CallLogger,
    ) -> None:
        """`cleared` says, for a response's id and a call's, whether the guardrails are done with the call.

        `redact` takes the session's own credentials out of an error's text. Without it the model gets no such text.
        """
        self.tools = tools  # all that the session was given; the log says which are on
        self._running: dict[str, anyio.CancelScope] = {}
        self._to_repeat: set[str] = set()  # an earlier process began them, so it is never true that they did not run
        self._runtime = runtime
        self._session = session
        self._cleared = cleared
        self._redact = redact
        self._logger = logger
        self._rounds = runtime.ledger.rounds

    def react(self, event: ev.Event) -> None:
        if isinstance(event, ev.CallAssembled):
            self._start(self._rounds.calls[event.call_id])
        elif isinstance(event, ev.CallVoided) and event.status == "interrupted" and event.call_id in self._running:
            self._running[event.call_id].cancel()

    def recover(self) -> None:
        """Deal with the calls that an earlier process left without a result."""
        for call in list(self._rounds.unfinished.values()):
            tool, finish = self.tools.get(call.name), functools.partial(self._runtime.engine.finish_call, call.id)
            if call.hosted:
                continue  # it went with its connection
            if not call.runnable:
                finish(*failure("not_run", "The call was cut off."))
            elif call.started and (call.voided or call.redacted or not (tool and tool.tool.idempotent)):
                finish(*_UNKNOWN)
            elif call.redacted:
                finish(*failure("not_run", "The process stopped, and the arguments were not kept. Ask for them again."))
            else:
                if call.started:
                    self._to_repeat.add(call.id)
                self._start(call)

    def _start(self, call: Call) -> None:
        self._runtime.spawn(functools.partial(self._run, call, self.tools.get(call.name) if call.offered else None))

    def _finish(self, call: Call, outcome: Outcome | None) -> None:
        if outcome and not call.output and self._runtime.awake():
            self._runtime.engine.finish_call(call.id, *(_UNKNOWN if call.id in self._to_repeat else outcome))
            self._runtime.pump()

    async def _run(self, call: Call, tool: BoundTool | None) -> None:
        self._finish(call, await (self._hosted_outcome(call) if call.hosted else self._outcome(call, tool)))

    async def _outcome(self, call: Call, tool: BoundTool | None) -> Outcome | None:
        """`None` if it has been logged, or if the session is stopping and leaves the call to its end or a successor."""
        runtime = self._runtime
        await runtime.until(lambda: self._cleared(call.made_in, call.id) or self._obstacle(call))
        if obstacle := self._obstacle(call):
            return obstacle
        if tool is None:
            return failure("error", f"There is no tool named {call.name}.")
        try:
            bound = tool.bind(call.arguments)
        except msgspec.ValidationError as error:
            return failure("error", f"The arguments are not valid: {without_credentials(str(error)[:ERROR_CHARS])}.")
        except Exception as error:  # the app's own types validate too, and may raise anything
            return failure("error", f"The arguments are not valid: {self._told(error)}.")
        if tool.tool.approval or call.approval:
            await self._await_approval(call, tool.tool.approval_timeout)
        awaited = runtime.engine.director.awaited_by_tools  # such a reply may need this call, and so may the draining
        await runtime.until(lambda: runtime.phase is not DRAINING or awaited or self._obstacle(call))
        if (obstacle := self._obstacle(call)) or runtime.phase not in (LIVE, DRAINING):
            return obstacle
        runtime.record(ev.ToolStarted(call.id))
        if await runtime.journal.make_durable() and not runtime.over:
            await self._supervise(call, bound, tool.tool.timeout)
        return None

    async def _hosted_outcome(self, call: Call) -> Outcome | None:
        """The provider runs it and reports its result. Only its approval and the bounds on its time are ours."""
        runtime = self._runtime
        with anyio.move_on_after(HOSTED_SECONDS):
            await runtime.until(lambda: call.output or call.approval)
        if call.approval:
            await self._await_approval(call, HOSTED_SECONDS)
            await self._pass_decision_on(call)
            with anyio.move_on_after(HOSTED_SECONDS):
                await runtime.until(lambda: call.output)
        return failure("timed_out", f"No result within {HOSTED_SECONDS} s. It may have taken effect.")

    async def _pass_decision_on(self, call: Call) -> None:
        """The provider asks without waiting for the guardrails, so an approval does."""
        runtime = self._runtime
        await runtime.until(lambda: call.output or self._cleared(call.made_in, call.id) or self._obstacle(call))
        if isinstance(decision := call.approval, ev.ApprovalDecided) and not call.output and runtime.awake():
            if call.made_in in self._rounds.blocked:
                decision = ev.ApprovalDecided(call.id, False, "a safety check stopped it")
            runtime.engine.answer_approval(decision)
            runtime.pump()

    def _obstacle(self, call: Call) -> Outcome | None:
        if self._rounds.blocked & {call.response_id, call.made_in}:
            return failure("blocked", "A safety check stopped this call. It did not run.")
        if call.voided:
            return failure("cancelled", "The call was cancelled before it ran.")
        if isinstance(call.approval, ev.ApprovalDecided) and not call.approval.approved:
            return failure("rejected", f"The call was not approved, and did not run: {call.approval.reason}")
        if call.rounds_too_many:
            why = f"that is over {limits.TOOL_ROUNDS} rounds of tools in a row"
            return failure("not_run", f"The call was not run: {why}. Call no more, and answer the user in words.")
        return None

    async def _await_approval(self, call: Call, seconds: float) -> None:
        if call.approval is None:
            self._runtime.record(ev.ApprovalRequested(call.id, call.name, call.arguments))

        def settled() -> bool:
            return isinstance(call.approval, ev.ApprovalDecided) or bool(call.output)

        with anyio.move_on_after(seconds):
            await self._runtime.until(lambda: settled() or (self._obstacle(call) and not call.hosted))
        if not settled() and (call.hosted or not self._obstacle(call)):
            self._runtime.record(ev.ApprovalDecided(call.id, False, f"nobody decided within {seconds:g} s"))

    async def _supervise(self, call: Call, bound: Callable[[], Any], timeout: float) -> None:
        """The function runs apart, so that no bound depends on its letting itself be cancelled."""
        run, over = Run(call, self._session), self._runtime.backend.new_flag()
        cancel = self._runtime.backend.detach(functools.partial(self._invoke, run, bound), over.set)
        try:
            with anyio.move_on_after(timeout) as self._running[call.id]:
                await over.wait()
            self._finish(call, _unfinished(run, timeout))
        finally:
            del self._running[call.id]
            if not run.outcome:
                cancel()
                with anyio.move_on_after(CLEANUP_SECONDS, shield=True):
                    await over.wait()
                cancel()

    async def _invoke(self, run: Run, bound: Callable[[], Any]) -> None:
        def begin() -> Any:
            if not run.claim("begun"):
                return None
            self._to_repeat.discard(run.call.id)
            return bound()

        CURRENT.set(run)
        try:
            if obstacle := self._obstacle(run.call):  # a frame can be read between the start of this task and here
                run.outcome = obstacle
                return
            result = begin() if inspect.iscoroutinefunction(bound) else await self._runtime.network.in_thread(begin)
            run.task = anyio.get_current_task()
            run.outcome = delivered(await result if isinstance(result, Awaitable) else result)
        except Exception as error:
            self._logger.raised(f"The tool {run.call.name}", error, tool_call=run.call.id)
            run.outcome = failure("not_run" if run.claim("not begun") else "error", self._told(error))
        except anyio.get_cancelled_exc_class():
            run.outcome = failure("error", "The tool was cancelled from within.")  # or else it has its result already
            raise
        finally:
            self._finish(run.call, run.outcome)  # in this very step, since a tool that hung up has no other

    def _told(self, error: Exception) -> str:
        """The model may say it aloud."""
        if isinstance(error, ToolError):
            return str(error)
        if self._redact is None:
            return "The tool failed."
        return without_credentials(self._redact(f"{type(error).__name__}: {error}"[: 2 * ERROR_CHARS]))


def _unfinished(run: Run, timeout: float) -> Outcome:
    if run.claim("not begun") and not run.call.voided:
        return failure("not_run", f"The tool could not be started within {timeout:g} s.")
    if run.call.voided and run.call.voided.status == "interrupted":
        return failure("cancelled", "The provider cancelled the call while it ran.")
    return failure("timed_out", f"No result within {timeout:g} s. It may or may not have taken effect.")
