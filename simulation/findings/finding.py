"""A finding, its pinned scenarios, and how they are run."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from turnlog.simulation.findings.triggers import triggers
from turnlog.simulation.providers import provider_named
from turnlog.simulation.world.call import Call

Script = Callable[..., None]

OPENAI_AND_AZURE = ("openai", "azure")
XAI = ("xai",)
GEMINI = ("gemini",)
GPT_LIVE = ("gpt-live",)
REALTIME = (*OPENAI_AND_AZURE, *XAI)
ALL = (*REALTIME, *GEMINI, *GPT_LIVE)

GEMINI_2_5 = "gemini:gemini-2.5-flash-native-audio-latest"  # typed text waits for the reply under way
GEMINI_3_1 = "gemini:gemini-3.1-flash-live-preview"  # it cuts the reply, and cancels its calls
GEMINI_3_8 = "gemini:gemini-3.8-live"  # it cuts the reply
GEMINI_THINKING = "gemini:gemini-3.8-live-extended-thinking"


class Unmet(AssertionError):
    """A scenario did not get its required result."""


def expect(what: str, actual: object, required: object) -> None:
    """Not `assert`, which `python -O` removes."""
    if actual != required:
        raise Unmet(f"{what}: expected {required!r}, got {actual!r}")


@dataclass(frozen=True)
class Scenario:
    """One script on one model."""

    script: Script
    model: str
    variant: Mapping[str, Any]  # for the simulated server
    arguments: Mapping[str, Any]  # for the script
    settings: Mapping[str, Any]  # for `Call`
    trigger: str | None

    @property
    def provider(self) -> str:
        return self.model.partition(":")[0]

    def __str__(self) -> str:
        choices = (f"{name}={value}" for name, value in {**self.variant, **self.arguments}.items())
        return f"{self.script.__name__}[{', '.join([self.model, *choices])}]"

    def play(self) -> Call:
        """Raises if the result is not as required, an invariant breaks, or the trigger never came up."""
        settings = dict(self.settings)
        variants = {self.provider: self.variant} | settings.pop("variants", {})
        with Call([self.model, *settings.pop("fallbacks", ())], variants=variants, **settings) as call:
            self.script(call, **self.arguments)
        if self.trigger:
            expect(f"{self.trigger} came up", self.trigger in triggers(call), True)
        return call


@dataclass(frozen=True)
class Finding:
    id: str
    providers: tuple[str, ...]
    evidence: Literal["rec", "live", "sim"]  # for the provider's behaviour: recorded, seen live, or only simulated
    happens: str
    mechanism: str
    unless: tuple[str, ...] = ()  # the exemptions under which it can still happen; with none, it holds outright
    has_trigger: bool = True  # whether `triggers` knows the id
    scenarios: list[Scenario] = field(default_factory=list, init=False)

    def scenario(
        self,
        models: Sequence[str] = (),
        *,
        variant: Mapping[str, Any] | None = None,
        both_ways: Sequence[str] = (),
        each: Mapping[str, Sequence[Any]] | None = None,
        **settings: Any,
    ) -> Callable[[Script], Script]:
        """Pin a script, once for each combination of what is given here. The decorator can be stacked.

        Args:
            models: Providers or model strings. By default, the finding's providers.
            variant: Arguments for the simulated server.
            both_ways: More of them, each to be tried as true and as false.
            each: Values for the script's own arguments, by name.
            settings: Passed to `Call`. `fallbacks` adds models to fail over to.
        """
        ways = _combinations(dict.fromkeys(both_ways, (True, False)))
        trigger = self.id if self.has_trigger else None

        def pin(script: Script) -> Script:
            for name, way, arguments in itertools.product(models or self.providers, ways, _combinations(each or {})):
                model = name if ":" in name else provider_named(name).model
                self.scenarios.append(Scenario(script, model, {**(variant or {}), **way}, arguments, settings, trigger))
            return script

        return pin

    def failures(self) -> list[str]:
        """Play every scenario. A listed provider that has none is a failure too."""
        covered = {scenario.provider for scenario in self.scenarios}
        failures = [f"no scenario runs on {provider}" for provider in self.providers if provider not in covered]
        for scenario in self.scenarios:
            try:
                scenario.play()
            except Exception as error:
                failures.append(f"{scenario}: {type(error).__name__}: {error}")
        return failures


def _combinations(options: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(options, values, strict=True)) for values in itertools.product(*options.values())]
