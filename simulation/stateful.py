"""The machine as a Hypothesis state machine, which chooses and shrinks in its own way. Needs the extra `simulation`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TypeVar

from turnlog.core.errors import ConfigError
from turnlog.simulation.invariants import Violation
from turnlog.simulation.machine import Chooser, Run, choose_scene
from turnlog.simulation.search import quiet_tools

try:
    from hypothesis import strategies as st
    from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
except ImportError:
    raise ConfigError("This needs an extra: pip install 'turnlog[simulation]'.") from None

T = TypeVar("T")

_RESOLUTION = 255  # Hypothesis draws evenly from a range this small, and favours the ends of a larger one


def chooser(data: st.DataObject) -> Chooser:
    def choose(options: Sequence[T], weights: Sequence[float] | None = None) -> T:
        shares = weights or [1] * len(options)
        coarse, fine = data.draw(st.tuples(*[st.integers(0, _RESOLUTION)] * 2))
        point = (coarse + fine / (_RESOLUTION + 1)) / (_RESOLUTION + 1) * sum(shares)
        for option, share in zip(options, shares, strict=True):
            if (point := point - share) < 0:
                return option
        return options[-1]

    return choose


def state_machine(provider: str) -> type[RuleBasedStateMachine]:
    class CallMachine(RuleBasedStateMachine):
        run: Run | None = None
        healthy = True

        @initialize(data=st.data())
        def connect(self, data: st.DataObject) -> None:
            self.run = Run(choose_scene(provider, chooser(data)))

        @rule(data=st.data())
        def step(self, data: st.DataObject) -> None:
            assert self.run
            self.healthy = False
            with self._reporting(self.run):
                self.run.take_any(chooser(data))
            self.healthy = True

        def teardown(self) -> None:
            if self.run:
                with contextlib.closing(self.run.call.world), self._reporting(self.run):
                    if self.healthy:
                        self.run.call.finish()

        @contextlib.contextmanager
        def _reporting(self, run: Run) -> Iterator[None]:
            try:
                with quiet_tools():
                    yield
            except Violation as violation:
                violation.add_note(run.script())
                raise

    return CallMachine
