"""Runs each whole tool call in a task of its own: at most once, unless a crash cut an idempotent tool short."""

import functools
import inspect
import logging
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

import anyio

from turnlog._tools import BoundTool
from turnlog.core import events as ev
from turnlog.core import jsontext, limits
from turnlog.core.errors import UsageError
from turnlog.core.rounds import Call

if TYPE_CHECKING:
    from turnlog._runtime import Runtime
    from turnlog._session import Session

Outcome = tuple[str, Any]
logger = logging.getLogger("turnlog")


class CurrentCall(NamedTuple):
    id: str  # the same if an idempotent tool runs again after a crash, so it can serve as an idempotency key
    name: str
    session: "Session"


CURRENT: ContextVar[CurrentCall | None] = ContextVar("turnlog.call", default=None)


def current_call() -> CurrentCall:
    """Inside a tool: the call that it is running for, and its session."""
    if call := CURRENT.get():
        return call
    raise UsageError("current_call() works only inside a tool.")


def _failure(status: str, message: str) -> Outcome:
    return status, {"error": message.encode(errors="replace").decode()[:2000]}


class Runner:
    def __init__(
        self, runtime: "Runtime", session: "Session", tools: dict[str, BoundTool], cleared: Callable[[str, str], bool]
    ) -> None:
        """`cleared` says, for a response's id and a call's, whether the guardrails are done with the call."""
        self.tools = tools
        self.running: dict[str, anyio.CancelScope] = {}
        self._runtime = runtime
        self._session = session
        self._cleared = cleared
        self._rounds = runtime.ledger.rounds
        self._made_in: dict[str, str] = {}  # by call; a response that repeats its id must not take over its verdict

    def react(self, event: ev.Event) -> None:
        if isinstance(event, ev.CallAssembled):
            self._start(self._rounds.calls[event.call_id], event.response_id)
        elif isinstance(event, ev.CallVoided) and event.status == "interrupted" and event.call_id in self.running:
            self.running[event.call_id].cancel()

    def recover(self) -> None:
        """Deal with the calls that an earlier process left without a result."""
        for call in list(self._rounds.unfinished.values()):
            tool, finish = self.tools.get(call.name), functools.partial(self._runtime.ledger.finish_call, call.id)
            if not call.runnable:
                finish(*_failure("not_run", "The call was cut off."))
            elif call.started and (call.voided or not (tool and tool.tool.idempotent)):
                finish(*_failure("unknown", "The process stopped while this ran. It may or may not have taken effect."))
            else:
                self._start(call, call.response_id)

    def _start(self, call: Call, response_id: str) -> None:
        self._made_in[call.id] = response_id
        self._runtime.spawn(functools.partial(self._run, call, self.tools.get(call.name)))

    async def _run(self, call: Call, tool: BoundTool | None) -> None:
        runtime = self._runtime
        outcome = await self._outcome(call, tool)
        del self._made_in[call.id]
        if outcome and runtime.awake():
            runtime.engine.finish_call(call.id, *outcome)
            if outcome[0] == "blocked" and call.id in runtime.projections.causes():
                runtime.ledger.record(ev.ReplyGivenUp((call.id,), "blocked"))
            runtime.pump()

    async def _outcome(self, call: Call, tool: BoundTool | None) -> Outcome | None:
        """`None` if the session is stopping, which leaves the call to its end or to a later process."""
        runtime = self._runtime
        await runtime.until(lambda: self._cleared(self._made_in[call.id], call.id) or self._obstacle(call))
        if obstacle := self._obstacle(call):
            return obstacle
        if tool is None:
            return _failure("error", f"There is no tool named {call.name}.")
        try:
            bound = tool.bind(call.arguments)
        except Exception as error:  # the app's own types validate too, and may raise anything
            return _failure("error", f"The arguments are not valid: {error}.")
        if tool.tool.approval or call.approval:
            await self._await_approval(call, tool.tool.approval_timeout)
        if (obstacle := self._obstacle(call)) or runtime.stopping or runtime.draining:
            return obstacle
        runtime.record(ev.ToolStarted(call.id))
        if not await runtime.journal.make_durable() or runtime.over:
            return None
        return self._obstacle(call) or await self._invoke(call, bound, tool)

    def _obstacle(self, call: Call) -> Outcome | None:
        if self._rounds.blocked & {call.response_id, self._made_in[call.id]}:
            return _failure("blocked", "A safety check stopped this call. It did not run.")
        if call.voided:
            return _failure("cancelled", "The provider cancelled the call before it ran.")
        if isinstance(call.approval, ev.ApprovalDecided) and not call.approval.approved:
            return _failure("rejected", f"The call was not approved, and did not run: {call.approval.reason}")
        return None

    async def _await_approval(self, call: Call, seconds: float) -> None:
        if call.approval is None:
            self._runtime.record(ev.ApprovalRequested(call.id, call.name, call.arguments))
        with anyio.move_on_after(seconds):
            await self._runtime.until(lambda: isinstance(call.approval, ev.ApprovalDecided) or self._obstacle(call))
        if not isinstance(call.approval, ev.ApprovalDecided) and not self._obstacle(call):
            self._runtime.record(ev.ApprovalDecided(call.id, False, f"nobody decided within {seconds:g} s"))

    async def _invoke(self, call: Call, bound: Callable[[], Any], tool: BoundTool) -> Outcome:
        CURRENT.set(CurrentCall(call.id, call.name, self._session))
        try:
            with anyio.move_on_after(tool.tool.timeout) as self.running[call.id]:
                is_async = inspect.iscoroutinefunction(bound)
                result = bound() if is_async else await self._runtime.network.in_thread(bound)
                return _delivered(await result if isinstance(result, Awaitable) else result)
        except Exception as error:
            logger.warning("The tool %s raised, and the model was told so.", call.name, exc_info=True)
            return _failure("error", f"{type(error).__name__}: {error}")
        except anyio.get_cancelled_exc_class():
            if self._runtime.over:
                raise
            return _failure("error", "The tool was cancelled from within.")  # it awaited a cancelled task
        finally:
            del self.running[call.id]
        if call.voided and call.voided.status == "interrupted":
            return _failure("cancelled", "The provider cancelled the call while it ran.")
        return _failure("timed_out", f"No result within {tool.tool.timeout:g} s. It may or may not have taken effect.")


def _delivered(result: Any) -> Outcome:
    """The result as a replay will read it. If it cannot be sent, the model must still learn that the tool ran."""
    try:
        encoded = jsontext.encode(result)
        if len(encoded) > limits.TEXT_CHARS:
            raise ValueError(f"it is over {limits.TEXT_CHARS} bytes")
        value = jsontext.decode(jsontext.ANY, encoded)
        if jsontext.too_deep(value):
            raise ValueError(f"it is nested more than {limits.NESTING} deep")
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        logger.warning("A tool's result cannot be sent: %s", error)
        return _failure("error", f"The tool ran, but its result cannot be sent: {error}.")
    return "ok", value
