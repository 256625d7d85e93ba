"""Exploring an app's own handler: Hypothesis looks for a failure, and its script is shrunk step by step."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from turnlog.core.errors import ConfigError
from turnlog.simulation.apps_machine import AppRun, Failure, Setup, Subject
from turnlog.simulation.machine import Step
from turnlog.simulation.search import quiet_tools
from turnlog.simulation.servers.truth import Json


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
    from turnlog.simulation.apps_search import search  # needs Hypothesis

    with quiet_tools():
        failure = search(Subject(setup, says, arguments or {}, faults), provider, runs, steps, seed)
        if failure is None:
            return
        if (again := _replay(failure.run, failure.run.variant, failure.run.steps)) and again.kind == failure.kind:
            failure = _shrink(again)
            advice = "To repeat this failure:"
        else:
            advice = "This script failed once, but not when repeated. Does the app keep state from call to call?"
    failure.error.add_note(f"{advice}\n\nfrom turnlog.simulation import ScriptedCall\n\n{failure.run.script()}")
    raise failure.error


def _replay(like: AppRun, variant: Mapping[str, Any], steps: Sequence[Step]) -> Failure | None:
    """Steps that are not possible when their turn comes are passed over."""
    run = AppRun(like.subject, like.provider, variant)

    def play() -> None:
        run.begin()
        for step in steps:
            if any(step.name == possible.name for possible, _ in run.options()):
                run.take(step)
        run.finish()

    with closing(run.call):
        return run.attempt(play)


def _shrink(failure: Failure) -> Failure:
    while True:
        for variant, steps in _smaller(failure.run.variant, failure.run.steps):
            found = _replay(failure.run, variant, steps)
            if found and found.kind == failure.kind and _size(found.run) < _size(failure.run):
                failure = found
                break
        else:
            return failure


def _size(run: AppRun) -> tuple[int, int]:
    return len(run.steps), len(run.script())


def _smaller(variant: Mapping[str, Any], steps: list[Step]) -> Iterator[tuple[Mapping[str, Any], list[Step]]]:
    for name in variant:
        yield {other: value for other, value in variant.items() if other != name}, steps
    for size in (8, 4, 3, 2, 1):
        for start in range(0, len(steps), size if size > 3 else 1):
            yield variant, steps[:start] + steps[start + size :]
    for index, step in enumerate(steps):
        if step.name == "provider.call" and len(calls := step.args[0]) > 1:
            for left_out in range(len(calls)):
                fewer = replace(step, args=(calls[:left_out] + calls[left_out + 1 :],))
                yield variant, [*steps[:index], fewer, *steps[index + 1 :]]
