"""Exploration as a Hypothesis state machine. Needs the extra `simulation`."""

from collections.abc import Callable, Sequence
from contextlib import closing

from turnlog.core.errors import ConfigError
from turnlog.simulation.explore.run import AnyRun, Chooser, T

try:
    import hypothesis
    from hypothesis import strategies as st
    from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
except ImportError:
    raise ConfigError("This needs an extra: pip install 'turnlog[simulation]'.") from None

_RESOLUTION = 255  # Hypothesis draws evenly from a range this small, and favours the ends of a larger one


class _Found(BaseException):
    """Ends the search at once: Hypothesis would go on to repeat an ordinary exception and shrink its draws.

    What a draw means depends on the steps before it, so a script shrinks far better than the draws behind it.
    """


def _chooser(data: st.DataObject) -> Chooser:
    def choose(options: Sequence[T], weights: Sequence[float] | None = None) -> T:
        shares = weights or [1] * len(options)
        coarse, fine = data.draw(st.tuples(*[st.integers(0, _RESOLUTION)] * 2))
        point = (coarse + fine / (_RESOLUTION + 1)) / (_RESOLUTION + 1) * sum(shares)
        for option, share in zip(options, shares, strict=True):
            if (point := point - share) < 0:
                return option
        return options[-1]

    return choose


def first_failure(new_run: Callable[[Chooser], AnyRun], runs: int, steps: int, seed: int | None) -> AnyRun | None:
    failed: list[AnyRun] = []

    class Machine(RuleBasedStateMachine):
        run: AnyRun | None = None

        @initialize(data=st.data())
        def connect(self, data: st.DataObject) -> None:
            self.run = new_run(_chooser(data))
            self._attempt(self.run, self.run.begin)

        @rule(data=st.data())
        def step(self, data: st.DataObject) -> None:
            if (run := self.run) and (step := run.choose(_chooser(data))):
                self._attempt(run, lambda: run.take(step))

        def teardown(self) -> None:
            if run := self.run:
                with closing(run.call.world):
                    self._attempt(run, run.finish)

        def _attempt(self, run: AnyRun, action: Callable[[], None]) -> None:
            if not run.error:
                with run.attempt():
                    action()
            if run.error:
                failed.append(run)
                raise _Found

    settings = hypothesis.settings(
        max_examples=runs,
        stateful_step_count=steps,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    try:
        run_state_machine_as_test(Machine if seed is None else hypothesis.seed(seed)(Machine), settings=settings)
    except _Found:
        return failed[0]
    return None
