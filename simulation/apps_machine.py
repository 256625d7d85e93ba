"""What can happen next to an app's own handler: the moves, faults and weights that turnlog is explored with."""

import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from turnlog.simulation import machine
from turnlog.simulation.arguments import calls_for
from turnlog.simulation.machine import Chooser, Step
from turnlog.simulation.scripted import ScriptedCall
from turnlog.simulation.servers.truth import Json

Setup = Callable[[ScriptedCall], object]

_TIME_AND_DIALS = [(step, weight) for step, weight in machine.APP_STEPS if step.name in ("advance", "fail_next_dial")]
_ACTIONS_WEIGHT = 3


@dataclass(frozen=True)
class Subject:
    """The app under test, and what its users and its model may come up with."""

    setup: Setup
    says: Sequence[str]
    arguments: Mapping[str, Sequence[Json]]
    faults: bool


@dataclass
class Failure:
    run: "AppRun"
    error: BaseException

    @property
    def kind(self) -> tuple[object, ...]:
        """The same assertion or crash, whatever its values."""
        error = self.error
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        return type(error), *((at.filename, at.lineno) for at in traceback.extract_tb(error.__traceback__)[-1:])


class AppRun(machine.Steps):
    """One call that is being explored, and its script so far. `begin` comes first."""

    def __init__(self, subject: Subject, provider: str, variant: Mapping[str, Any]) -> None:
        super().__init__()
        self.subject, self.provider, self.variant = subject, provider, variant
        self.call: ScriptedCall = ScriptedCall(provider, **variant)

    def begin(self) -> None:
        self.subject.setup(self.call)
        if not self.call.connected:
            self.take(Step("await_connection"))

    def options(self) -> list[tuple[Step, float]]:
        """The steps that are possible now, with their weights."""
        possible = () if self.call.ended else self._possible()
        return [(step, weight) for step, weight in possible if self.subject.faults or not step.fault]

    def choose(self, choose: Chooser) -> Step | None:
        if not (options := self.options()):
            return None
        return self._filled_in(choose([step for step, _ in options], [weight for _, weight in options]), choose)

    def attempt(self, action: Callable[[], None]) -> Failure | None:
        try:
            action()
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # what `pytest.fail` raises is no `Exception`
            return Failure(self, error)
        return None

    def finish(self) -> None:
        self.take(Step("finish"))

    def script(self) -> str:
        arguments = ", ".join([repr(self.provider), *(f"{name}={value!r}" for name, value in self.variant.items())])
        setup = getattr(self.subject.setup, "__name__", "")
        lines = [f"with ScriptedCall({arguments}) as call:", f"{setup if setup.isidentifier() else 'setup'}(call)"]
        return "\n    ".join([*lines, *map(str, self.steps)])

    def _possible(self) -> Iterator[tuple[Step, float]]:
        call = self.call
        yield from _TIME_AND_DIALS
        yield Step("user_makes_sound"), 3
        yield Step("user_hangs_up"), 0.08
        if not call.detects_turns and call.connected:
            yield Step("user_says"), 3.5
        for name in call.actions:
            yield Step("act", (name,)), _ACTIONS_WEIGHT / len(call.actions)
        yield from machine.wire_steps(call.world)

    def _filled_in(self, step: Step, choose: Chooser) -> Step:
        """Left to themselves, moves make up words and arguments that would mean nothing to the app."""
        if step.name in ("user_says", "provider.user_starts"):
            return replace(step, args=(choose(self.subject.says),))
        if step.name == "provider.call_several":
            return Step("provider.call", ([self._tool_call(choose) for _ in range(choose([2, 3]))],))
        if step.name.startswith("provider.") and self.call.server.tools:
            parameters = inspect.signature(getattr(self.call.server, step.name.removeprefix("provider."))).parameters
            if "call" in parameters:
                return replace(step, args=(self._tool_call(choose),))
            if "calls" in parameters:
                interleaves = step.name in ("provider.call_without_ids", "provider.call_ambiguously")
                return replace(step, args=([self._tool_call(choose) for _ in range(2 if interleaves else 1)],))
        return step

    def _tool_call(self, choose: Chooser) -> tuple[str, Json]:
        tools = self.call.server.tools
        name = choose(list(tools))
        if given := self.subject.arguments.get(name):
            return name, choose(given)
        # `calls_for` fills in the tools that a message names, so this one is given a name that the message has.
        [(_, arguments)] = calls_for(f"Tool. {choose(self.subject.says)}", {"tool": tools[name]})
        return name, arguments
