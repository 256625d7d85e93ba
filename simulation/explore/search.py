"""Seeded exploration of turnlog itself."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from turnlog.simulation.explore.machine import Run, TypedRun, choose_scene
from turnlog.simulation.explore.run import Chooser, T, shrink
from turnlog.simulation.findings.triggers import triggers
from turnlog.simulation.invariants import Violation
from turnlog.simulation.invariants.replies import accuracy

STEPS = range(15, 66)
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
    accuracy: Counter[str] = field(default_factory=Counter)

    def add(self, other: "Tally") -> None:
        self.runs += other.runs
        self.steps += other.steps
        self.failures += other.failures
        self.faults += other.faults
        self.triggers += other.triggers
        self.exemptions += other.exemptions
        self.accuracy += other.accuracy


def seeded(seed: str) -> Chooser:
    generator = random.Random(seed)

    def choose(options: Sequence[T], weights: Sequence[float] | None = None) -> T:
        return generator.choices(options, weights)[0]

    return choose


def play_seed(provider: str, seed: str, *, typed: bool = False) -> Run:
    """One seed gives one run, byte for byte."""
    choose = seeded(f"{provider} {seed}")
    run = (TypedRun if typed else Run)(choose_scene(provider, choose))
    return run.play(step for _ in range(choose(STEPS)) if (step := run.choose(choose)))


def explore(provider: str, seed: int, numbers: range, *, typed: bool = False) -> Tally:
    tally = Tally()
    for number in numbers:
        run = play_seed(provider, name := f"{seed}.{number}", typed=typed)
        tally.runs += 1
        tally.steps += len(run.steps)
        tally.faults.update(step.name.rpartition(".")[2] for step in run.steps if step.fault)
        tally.triggers.update(triggers(run.call))
        tally.exemptions += run.call.judge.exemptions
        tally.accuracy += accuracy(run.call.judge)
        if code := run.failure:
            run = shrink(run)
            detail = run.error.detail if isinstance(run.error, Violation) else repr(run.error)
            log = b"\n".join([*(run.call.judge.store or run.call.session.log).read(), b""])
            tally.failures.append(Failure(code, detail, name, run.script(), log))
            if len(tally.failures) >= MOST_FAILURES:
                break
    return tally
