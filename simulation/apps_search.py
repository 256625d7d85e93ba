"""An app's calls as a Hypothesis state machine. Needs the extra `simulation`."""

from collections.abc import Callable
from contextlib import closing

from turnlog.simulation.stateful import chooser  # first, because it says what to install if Hypothesis is missing

# isort: split
import hypothesis
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from turnlog.simulation.apps_machine import AppRun, Failure, Subject
from turnlog.simulation.providers import provider_named


class _Found(BaseException):
    """Ends the search at once: Hypothesis would go on to repeat an ordinary exception and shrink its draws.

    What a draw means depends on the steps before it, so a script shrinks far better than the draws behind it.
    """

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def search(subject: Subject, provider: str, runs: int, steps: int, seed: int | None) -> Failure | None:
    unknowns = provider_named(provider.partition(":")[0]).server.VARIANTS

    class AppMachine(RuleBasedStateMachine):
        run: AppRun | None = None

        @initialize(data=st.data())
        def connect(self, data: st.DataObject) -> None:
            drawn = {name: chooser(data)(values) for name, values in unknowns.items()}
            self.run = AppRun(subject, provider, drawn)
            self._attempt(self.run.begin)

        @rule(data=st.data())
        def step(self, data: st.DataObject) -> None:
            if (run := self.run) and (step := run.choose(chooser(data))):
                self._attempt(lambda: run.take(step))

        def teardown(self) -> None:
            if self.run:
                with closing(self.run.call):
                    self._attempt(self.run.finish)

        def _attempt(self, action: Callable[[], None]) -> None:
            if self.run and (failure := self.run.attempt(action)):
                self.run.call.close()
                self.run = None
                raise _Found(failure)

    settings = hypothesis.settings(
        max_examples=runs,
        stateful_step_count=steps,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    seeded = AppMachine if seed is None else hypothesis.seed(seed)(AppMachine)
    try:
        run_state_machine_as_test(seeded, settings=settings)
    except _Found as found:
        return found.failure
    return None
