"""Seeded exploration, and the shrinking of what it finds."""

import logging
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from turnlog.simulation.findings.triggers import triggers
from turnlog.simulation.invariants import Violation
from turnlog.simulation.machine import Run, Scene, Step, choose_scene, possible_steps

T = TypeVar("T")

STEPS = (15, 65)
MOST_FAILURES = 3  # shrinking is slow, and more would mostly be the same fault


@dataclass
class Failure:
    code: str
    detail: str
    seed: str
    script: str
    log: bytes


@dataclass
class Tally:
    runs: int = 0
    steps: int = 0
    failures: list[Failure] = field(default_factory=list)
    faults: Counter[str] = field(default_factory=Counter)
    triggers: Counter[str] = field(default_factory=Counter)
    exemptions: Counter[str] = field(default_factory=Counter)

    def add(self, other: "Tally") -> None:
        self.runs += other.runs
        self.steps += other.steps
        self.failures += other.failures
        self.faults += other.faults
        self.triggers += other.triggers
        self.exemptions += other.exemptions


@contextmanager
def quiet_tools() -> Iterator[None]:
    """Tools raise on purpose here, and each would log a traceback."""
    logger = logging.getLogger("turnlog")
    was, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was


def play_seed(provider: str, seed: str) -> tuple[Run, Violation | None]:
    """One seed gives one run, byte for byte."""
    generator = random.Random(f"{provider} {seed}")

    def choose(options: Sequence[T], weights: Sequence[float] | None = None) -> T:
        return generator.choices(options, weights)[0]

    run = Run(choose_scene(provider, choose))
    try:
        with quiet_tools(), run.call:
            for _ in range(generator.randint(*STEPS)):
                if not run.take_any(choose):
                    break
    except Violation as violation:
        return run, violation
    return run, None


def play_steps(scene: Scene, steps: Sequence[Step]) -> tuple[Run, Violation | None]:
    """Steps that are not possible when their turn comes are passed over."""
    run = Run(scene)
    try:
        with quiet_tools(), run.call:
            for step in steps:
                if any(step == possible for possible, _ in possible_steps(run.call)):
                    run.take(step)
    except Violation as violation:
        return run, violation
    return run, None


def shrink(run: Run, violation: Violation) -> tuple[Run, Violation]:
    """Drop steps and settings for as long as the same invariant still breaks."""
    while True:
        for scene, steps in _smaller(run.scene, run.steps):
            smaller, found = play_steps(scene, steps)
            if found and found.code == violation.code and len(smaller.script()) < len(run.script()):
                run, violation = smaller, found
                break
        else:
            return run, violation


def _smaller(scene: Scene, steps: list[Step]) -> Iterator[tuple[Scene, list[Step]]]:
    for size in (16, 8, 4, 2, 1):
        for start in reversed(range(0, len(steps), size)):
            yield scene, steps[:start] + steps[start + size :]
    for name in scene.settings:
        if name != "variants" or not any(model.startswith("azure-") for model in scene.models):
            yield Scene(scene.models, {key: value for key, value in scene.settings.items() if key != name}), steps
    yield Scene(scene.models[:1], scene.settings), steps


def explore(provider: str, seed: int, numbers: range) -> Tally:
    tally = Tally()
    for number in numbers:
        run, violation = play_seed(provider, name := f"{seed}.{number}")
        tally.runs += 1
        tally.steps += len(run.steps)
        tally.faults.update(step.name.rpartition(".")[2] for step in run.steps if step.fault)
        tally.triggers.update(triggers(run.call))
        tally.exemptions += run.call.exemptions
        if violation:
            run, violation = shrink(run, violation)
            log = b"\n".join([*(run.call.judge.store or run.call.session.log).read(), b""])
            tally.failures.append(Failure(violation.code, violation.detail, name, run.script(), log))
            if len(tally.failures) >= MOST_FAILURES:
                break
    return tally
