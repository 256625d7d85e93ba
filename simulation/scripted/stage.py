"""An app's own handler in a simulated world, with the steps that concern time, the network and one protocol."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import replace
from types import TracebackType
from typing import Any, Self, TypeVar

import turnlog
from turnlog.simulation.providers import PROVIDERS, provider_named
from turnlog.simulation.world.steps import WorldSteps
from turnlog.simulation.world.world import World

Function = TypeVar("Function", bound=Callable[[], object])

PATIENCE_SECONDS = 30  # how long a step waits to become possible; below the reply timeout, which would hide the cause
TICK_SECONDS = 0.1
CALL_ENDING = (turnlog.ConnectionLostError, turnlog.ProviderError, turnlog.SessionClosedError)


class ScriptError(AssertionError):
    """A step of a script cannot happen."""


def _at_its_own_address(model: turnlog.Model) -> turnlog.Model:
    """A simulated provider is known by its address."""
    known = PROVIDERS.get(model.name.partition(":")[0])
    return replace(model, url=known.url if known else None)


class _AppWorld(World):
    def __init__(self, model: str | None, variant: Mapping[str, Any]) -> None:
        self._provider, _, self._named_model = (model or "").partition(":")
        self._stand_in = model if model is None or self._named_model else provider_named(model).model
        variants: dict[str, dict[str, Any]] = {"gpt-live": {"idle_frames": False}}
        variants[self._provider] = {**variants.get(self._provider, {}), **variant}
        super().__init__(variants)
        self.sessions: list[turnlog.Session] = []

    def models_for(self, asked: list[turnlog.Model]) -> list[turnlog.Model]:
        models = [_at_its_own_address(model) for model in asked]
        if self._stand_in is None:
            return models
        own = next((model for model in models if model.name.startswith(f"{self._provider}:")), None)
        if own is None:  # a voice, options and a key are one provider's, so they are left behind
            return [_at_its_own_address(turnlog.Model(self._stand_in)), *models[1:]]
        models.remove(own)
        return [replace(own, name=self._stand_in) if self._named_model else own, *models]

    def on_session(self, session: turnlog.Session) -> None:
        self.sessions.append(session)


class Stage(WorldSteps):
    """Each step runs the handler until it can get no further, and then the `always` checks."""

    world: _AppWorld

    def __init__(self, provider: str | None = None, **variant: Any) -> None:
        super().__init__(_AppWorld(provider, variant))
        self.actions: dict[str, Callable[[], object]] = {}
        self._checks: list[Callable[[], object]] = []
        self._handler: asyncio.Task[Any] | None = None
        self._tasks: list[asyncio.Task[Any]] = []  # those whose outcome the test has not been shown

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        try:
            if error is None:
                self.raise_unseen_error()
        finally:
            self.close()

    def close(self) -> None:
        """Cancel whatever still runs."""
        self.world.close()

    # The app

    def start(self, handler: Coroutine[Any, Any, object]) -> None:
        """Begin to run the app's handler: `call.start(handler(arguments))`."""
        __tracebackhide__ = True
        if not inspect.iscoroutine(handler):
            raise ScriptError(f"start() takes a coroutine, as in call.start(handler()), not {handler!r}.")
        if self._handler:
            handler.close()
            raise ScriptError("A call has one handler, and it has been started. Run other code with do().")
        if asyncio._get_running_loop():
            handler.close()
            raise ScriptError("A scripted call has its own event loop. Write the test with `def`, not `async def`.")
        self._handler = self._spawn(handler)
        self.settle()

    def do(self, function: Callable[..., object], *args: object) -> None:
        """Call a function, plain or async, on the handler's event loop. An async one may outlast the step."""
        __tracebackhide__ = True

        async def calling() -> None:
            await _awaited(function(*args))

        task = self._spawn(calling())
        self.settle()
        if task.done():
            self._tasks.remove(task)
            task.result()

    def action(self, function: Function) -> Function:
        """Register something that can happen to the app at any time, for `act` and for exploration."""
        self.actions[function.__name__] = function
        return function

    def act(self, name: str) -> None:
        if name not in self.actions:
            raise ScriptError(f"There is no action {name!r}. There are: {', '.join(self.actions) or 'none'}.")

        async def acting() -> None:
            with suppress(*CALL_ENDING):  # an action cannot know that the call is over
                await _awaited(self.actions[name]())

        self.do(acting)

    def always(self, check: Function) -> Function:
        """Register a function of assertions, to be run after every step."""
        self._checks.append(plain(check))
        return check

    @property
    def ended(self) -> bool:
        return self._handler is not None and self._handler.done()

    def result(self, within: float = 120) -> Any:
        """Let time pass until the handler ends. Return what it returned, or raise what it raised."""
        __tracebackhide__ = True
        if not self._handler or not self._pass_time_until(lambda: self.ended, within):
            raise self.impossible("result()", f"the handler did not end within {within:g} s")
        if self._handler in self._tasks:
            self._tasks.remove(self._handler)
        return self._handler.result()

    def raise_unseen_error(self) -> None:
        __tracebackhide__ = True
        for task in self._tasks:
            if error := _error_of(task):
                self._tasks.remove(task)
                raise error

    @property
    def session(self) -> turnlog.Session:
        """The one that the handler opened last."""
        if not self.world.sessions:
            raise self.impossible("session", "the handler has not connected")
        return self.world.sessions[-1]

    # Time and the network

    def settle(self) -> None:
        self.world.settle()
        for check in self._checks:
            check()

    def advance(self, seconds: float) -> None:
        self._pass_time_until(lambda: False, seconds)

    def drop(self, code: int = 1006, *, after_frames: bool = False) -> None:
        """The socket closes, and what is in transit is lost. With `after_frames`, what the provider sent arrives."""
        __tracebackhide__ = True
        if not self.world.pipe:
            raise self.impossible("drop()", "there is no connection")
        super().drop(code, after_frames=after_frames)

    # What steps are made of

    def can(self, move: str) -> bool:
        return self.connected and self.server.can(move)

    def _move(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        if not self.can(name):
            possible = ", ".join(self.server.possible_moves()) if self.connected else "none"
            raise self.impossible(f"provider.{name}()", f"the moves that are possible now are {possible}")
        super()._move(name, *args, **kwargs)

    def impossible(self, step: str, reason: str) -> ScriptError:
        error = ScriptError(f"{step} cannot happen: {reason}. {self._whereabouts()}")
        error.__cause__ = _error_of(self._handler) if self._handler else None
        return error

    def _whereabouts(self) -> str:
        if not self._handler:
            return "No handler is running: begin with call.start(handler())."
        if self._handler.done():
            error = _error_of(self._handler)
            return f"The handler has raised {error!r}." if error else "The handler has ended."
        coroutine: Any = self._handler.get_coro()
        frame = coroutine.cr_frame
        return f"The handler is waiting at {frame.f_code.co_filename}:{frame.f_lineno}."

    def _spawn(self, coroutine: Coroutine[Any, Any, object]) -> asyncio.Task[Any]:
        self._tasks.append(task := self.world.loop.create_task(coroutine, context=self.world.context.copy()))
        return task

    def _pass_time_until(self, condition: Callable[[], object], seconds: float = PATIENCE_SECONDS) -> bool:
        loop = self.world.loop
        end = loop.time() + seconds
        while not condition():
            if (left := end - loop.time()) < 1e-9:
                return False
            loop.run_for(min(left, TICK_SECONDS))
            self.settle()
        return True


def plain(check: Function) -> Function:
    if inspect.iscoroutinefunction(check):
        raise ScriptError(f"The check {check.__name__} is async, so it would never run. Make it a plain function.")
    return check


async def _awaited(result: object) -> None:
    if inspect.isawaitable(result):
        await result


def _error_of(task: asyncio.Task[Any]) -> BaseException | None:
    return task.exception() if task.done() and not task.cancelled() else None
