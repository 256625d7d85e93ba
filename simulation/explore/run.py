"""One explored call, whether of turnlog itself or of an app: its steps, its failure, and how that is shrunk."""

import logging
import re
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, TypeVar

from turnlog.simulation.invariants import Violation
from turnlog.simulation.world.steps import WorldSteps

T = TypeVar("T")

LONGEST_DELAY_SECONDS = 1  # in transit; a network that stalls for longer is, to a voice call, a drop


class Chooser(Protocol):
    """Picks among possibilities. A seeded generator is one, and Hypothesis another."""

    def __call__(self, options: Sequence[T], weights: Sequence[float] | None = None) -> T: ...


@dataclass(frozen=True)
class Step:
    """One line of a script."""

    name: str  # a method of the call, or of its `provider` or `steer`
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    fault: bool = False

    def __str__(self) -> str:
        return f"call.{self.name}({spelled(self.args, self.kwargs)})"

    def allows(self, step: "Step") -> bool:
        """A step that is offered with no arguments may be given some."""
        return (self.name, self.kwargs) == (step.name, step.kwargs) and self.args in ((), step.args)


Options = list[tuple[Step, float]]  # each step with its weight


def spelled(args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    shown = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    return re.sub(r"\b(?=(Limits|Reconnect|AudioFormat)\()", "turnlog.", ", ".join(shown))


class BaseRun(ABC):
    """A call that is being explored, and its script so far. It goes: `begin`, `take` any number of steps, `finish`."""

    call: WorldSteps

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.error: BaseException | None = None
        self._delayed = 0.0

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def options(self) -> Options:
        """The steps that are possible now. There are none once the call is over."""

    @abstractmethod
    def script(self) -> str:
        """Python that repeats the run."""

    @abstractmethod
    def again(self) -> Self:
        """A new run with the same settings."""

    @abstractmethod
    def simpler(self) -> Iterator[tuple[Self, list[Step]]]:
        """New runs and their steps, which are simpler than this one in some other way than a step less."""

    def choose(self, choose: Chooser) -> Step | None:
        return choose(*zip(*options, strict=True)) if (options := self.options()) else None

    def is_possible(self, step: Step) -> bool:
        return any(option.allows(step) for option, _ in self.options())

    def take(self, step: Step) -> None:
        world = self.call.world
        if not (world.holding_sends or world.holding_frames):
            self._delayed = 0
        elif step.name == "advance":
            self._delayed += step.args[0]
            if self._delayed > LONGEST_DELAY_SECONDS:
                self.take(Step("release"))
        self.steps.append(step)
        owner, _, name = step.name.rpartition(".")
        getattr(getattr(self.call, owner) if owner else self.call, name)(*step.args, **step.kwargs)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """What is raised inside becomes the run's `error`."""
        logger = logging.getLogger("turnlog")
        was, logger.disabled = logger.disabled, True  # tools raise on purpose here, and each would log a traceback
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # what `pytest.fail` raises is no `Exception`
            self.error = self.error or error
        finally:
            logger.disabled = was

    def play(self, steps: Iterable[Step]) -> Self:
        """The whole call. Each step is drawn from `steps` when its turn comes."""
        with self.attempt(), closing(self.call.world):
            self.begin()
            for step in steps:
                self.take(step)
            self.finish()
        return self

    def replay(self, steps: Iterable[Step]) -> Self:
        """Steps that are not possible when their turn comes are passed over."""
        return self.play(filter(self.is_possible, steps))

    @property
    def failure(self) -> str | None:
        """Names the broken invariant, assertion or crash, whatever its values."""
        error = self.error
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if error is None or isinstance(error, Violation):
            return error.code if error else None
        place = traceback.extract_tb(error.__traceback__)[-1:]
        return " at ".join([type(error).__name__, *(f"{at.filename}:{at.lineno}" for at in place)])


AnyRun = TypeVar("AnyRun", bound=BaseRun)


def shrink(run: AnyRun) -> AnyRun:
    """Leave out steps and settings for as long as the same failure remains."""

    def improves(attempt: AnyRun) -> bool:
        sizes = [(len(each.steps), len(each.script())) for each in (attempt, run)]
        return attempt.failure == run.failure and sizes[0] < sizes[1]

    while True:
        before = run
        for size in (16, 8, 4, 3, 2, 1):
            for start in reversed(range(0, len(run.steps), size if size > 3 else 1)):
                if improves(attempt := run.again().replay(run.steps[:start] + run.steps[start + size :])):
                    run = attempt
        while simpler := next(filter(improves, (new.replay(steps) for new, steps in run.simpler())), None):
            run = simpler
        if run is before:
            return run
