"""Seeded exploration of turnlog itself."""

import functools
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice, takewhile

from turnlog.simulation.explore.machine import ENCORES, Run, TypedRun, choose_scene
from turnlog.simulation.explore.run import Chooser, Step, T, shrink
from turnlog.simulation.findings.triggers import triggers
from turnlog.simulation.invariants import Violation
from turnlog.simulation.invariants.replies import accuracy
from turnlog.simulation.world.call import Call

STEPS = range(15, 66)
LOPSIDED_SHARE = 0.5
ENCORE_SHARE = 0.3
LONGEST_SECONDS = 150  # of a lopsided call, whose loops can be all waiting
MOST_RECORDS = 400
MOST_CALLS = 120  # or a loop of them, unread, would pass the limit for one response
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
    odds = [1 - ENCORE_SHARE, ENCORE_SHARE / 3, 2 * ENCORE_SHARE / 3]
    encore = [] if typed else seeded(f"{provider} {seed} end")([[], *([step] for step in ENCORES)], odds)
    if typed or seeded(f"{provider} {seed} kind")([True, False], [1 - LOPSIDED_SHARE, LOPSIDED_SHARE]):
        run = (TypedRun if typed else Run)(choose_scene(provider, choose))
        return run.play(chain((step for _ in range(choose(STEPS)) if (step := run.choose(choose))), encore))
    run = Run(choose_scene(provider, choose, boost=2))
    steps = islice(_lopsided_steps(run, choose), 2 * STEPS[-1])
    return run.play(chain(takewhile(lambda _: _is_short(run.call), steps), encore))


def _is_short(call: Call) -> bool:
    calls = sum(len(response.calls) for response in call.truth.responses)
    return call.world.loop.time() < LONGEST_SECONDS and len(call.app.records) < MOST_RECORDS and calls < MOST_CALLS


def _lopsided_steps(run: Run, choose: Chooser) -> Iterator[Step]:
    """With every step on offer, each undoes what another built up, and nothing happens five times in a row.

    So this call favours a few kinds of step, has little of the rest, and at times goes round in a loop.
    """
    favoured = functools.cache(lambda _: choose([False, True], [7, 1]))

    def leaning(step: Step, weight: float) -> float:
        is_rare = weight < 0.1 or step.name in ("close", "steer.hang_up")
        if favoured(str(step)):
            return weight * 10 if is_rare else weight + 4
        if is_rare:
            return weight * 0.2
        return weight if weight > 1.4 and not step.fault else weight / 4

    for _ in range(choose(STEPS)):
        if not (options := run.options()):
            return
        yield choose([step for step, _ in options], [leaning(*option) for option in options])
        if choose([False, True], [29, 1]):
            loop = run.steps[-choose(range(1, 7)) :] * choose([2, 6, 30], [3, 3, 1])
            yield from filter(run.is_possible, loop)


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
