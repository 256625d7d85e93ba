"""Exploring an app's own handler, with the moves, faults and weights that turnlog is explored with."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from turnlog.core.errors import ConfigError
from turnlog.simulation.arguments import calls_for
from turnlog.simulation.explore import machine
from turnlog.simulation.explore.run import BaseRun, Chooser, Options, Step, shrink, spelled
from turnlog.simulation.providers import provider_named
from turnlog.simulation.scripted.call import ScriptedCall
from turnlog.simulation.servers.truth import Json

Setup = Callable[[ScriptedCall], object]

_TIME_AND_DIALS = [(step, weight) for step, weight in machine.APP_STEPS if step.name in ("advance", "fail_next_dial")]
_ACTIONS_WEIGHT = 3


def explore_app(
    setup: Setup,
    provider: str,
    *,
    says: Sequence[str] = ("Hello",),
    arguments: Mapping[str, Sequence[Json]] | None = None,
    runs: int = 100,
    steps: int = 40,
    faults: bool = True,
    seed: int | None = None,
) -> None:
    """Put an app through many calls. Raises its first failure, with a short script that repeats it as a note.

    Args:
        setup: Given each new `ScriptedCall`, it makes fresh state, starts the handler and registers checks.
        provider: A provider such as "gemini", or a model string.
        says: What the user may say. The model takes tool arguments from the names and numbers in these.
        arguments: By tool, the arguments to choose from instead.
        runs: How many calls to try.
        steps: The most steps in one call.
        faults: Whether the network and the provider misbehave too.
        seed: Makes the search the same each time.
    """
    __tracebackhide__ = True
    if isinstance(says, str) or not says or not all(phrase.strip() for phrase in says):
        raise ConfigError(f"says= takes a list of things that the user may say, not {says!r}.")
    if runs < 1 or steps < 1:
        raise ConfigError("runs= and steps= must be at least 1.")
    from turnlog.simulation.explore.stateful import first_failure

    subject = _Subject(setup, provider, says, arguments or {}, faults)
    unknowns = provider_named(provider.partition(":")[0]).server.VARIANTS.items()
    run = first_failure(
        lambda choose: _AppRun(subject, {name: choose(ways) for name, ways in unknowns}), runs, steps, seed
    )
    if run is None:
        return
    if (repeated := run.again().replay(run.steps)).failure == run.failure:
        run, advice = shrink(repeated), "To repeat this failure:"
    else:
        advice = "This script failed once, but not when repeated. Does the app keep state from call to call?"
    assert run.error
    run.error.add_note(f"{advice}\n\nfrom turnlog.simulation import ScriptedCall\n\n{run.script()}")
    raise run.error


@dataclass(frozen=True)
class _Subject:
    """The app under test, and what its users and its model may come up with."""

    setup: Setup
    provider: str
    says: Sequence[str]
    arguments: Mapping[str, Sequence[Json]]
    faults: bool


class _AppRun(BaseRun):
    def __init__(self, subject: _Subject, variant: dict[str, Any]) -> None:
        super().__init__()
        self.subject, self.variant = subject, variant
        self.call: ScriptedCall = ScriptedCall(subject.provider, **variant)

    def begin(self) -> None:
        self.subject.setup(self.call)
        if not self.call.connected:
            self.take(Step("await_connection"))

    def finish(self) -> None:
        self.take(Step("finish"))

    def options(self) -> Options:
        call = self.call
        if call.ended:
            return []
        options = [*_TIME_AND_DIALS, (Step("user_makes_sound"), 3), (Step("user_hangs_up"), 0.08)]
        if not call.detects_turns and call.connected:
            options.append((Step("user_says"), 3.5))
        options += [(Step("act", (name,)), _ACTIONS_WEIGHT / len(call.actions)) for name in call.actions]
        options += machine.wire_steps(call.world)
        return [(step, weight) for step, weight in options if self.subject.faults or not step.fault]

    def script(self) -> str:
        setup = getattr(self.subject.setup, "__name__", "")
        opening = f"with ScriptedCall({spelled([self.subject.provider], self.variant)}) as call:"
        return "\n    ".join([opening, f"{setup if setup.isidentifier() else 'setup'}(call)", *map(str, self.steps)])

    def again(self) -> Self:
        return type(self)(self.subject, self.variant)

    def simpler(self) -> Iterator[tuple[Self, list[Step]]]:
        for name in self.variant:
            yield type(self)(self.subject, machine.without(self.variant, name)), self.steps
        for index, step in enumerate(self.steps):
            if step.name == "provider.call" and len(calls := step.args[0]) > 1:
                for left_out in range(len(calls)):
                    fewer = replace(step, args=(calls[:left_out] + calls[left_out + 1 :],))
                    yield self.again(), [*self.steps[:index], fewer, *self.steps[index + 1 :]]

    def choose(self, choose: Chooser) -> Step | None:
        """Left to themselves, moves make up words and arguments that would mean nothing to the app."""
        if not (step := super().choose(choose)):
            return None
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
