"""What can happen next in a call. A *chooser* picks among the possibilities, so one machine serves any search."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import turnlog
from turnlog.simulation.call import Call
from turnlog.simulation.faults import NetworkSteps
from turnlog.simulation.providers import PROVIDERS, provider_named
from turnlog.simulation.servers.base import Server
from turnlog.simulation.world import World

T = TypeVar("T")

LONGEST_DELAY_SECONDS = 1  # in transit; a network that stalls for longer is, to a voice call, a drop
_GEMINI_MODELS = (
    "gemini:gemini-2.5-flash-native-audio-latest",
    "vertex:gemini-live-2.5-flash",
    "gemini:gemini-3.1-flash-live-preview",
    "gemini:gemini-3.8-live",
    "gemini:gemini-3.8-live-extended-thinking",
    "gemini:gemini-4-live",
)
_FAILOVER = ("openai", "azure", "xai", "gemini", "gpt-live")
_CALL_ENDING = ("exhaust_quota", "end_for_content", "hang_up")


class Chooser(Protocol):
    def __call__(self, options: Sequence[T], weights: Sequence[float] | None = None) -> T: ...


@dataclass(frozen=True)
class Step:
    """One line of a script."""

    name: str  # a method of `Call`, or `provider.` and a move
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    fault: bool = False

    def __str__(self) -> str:
        return f"call.{self.name}({_arguments(self.args, self.kwargs)})"

    def play(self, call: Any) -> None:
        owner, _, name = self.name.rpartition(".")
        getattr(call.provider if owner else call, name)(*self.args, **self.kwargs)


@dataclass(frozen=True)
class Scene:
    """The arguments of a `Call`."""

    models: list[str]
    settings: dict[str, Any]

    def __str__(self) -> str:
        return f"Call({_arguments([self.models[0] if len(self.models) == 1 else self.models], self.settings)})"

    def begin(self) -> Call:
        return Call(self.models, **self.settings)


def _arguments(args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    shown = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    return ", ".join(shown).replace("Limits(", "turnlog.Limits(")


def choose_scene(provider: str, choose: Chooser) -> Scene:
    def sometimes(chance: float) -> bool:
        return choose([False, True], [1 - chance, chance])

    def model_of(name: str) -> str:
        choices = {"gemini": _GEMINI_MODELS, "azure": [PROVIDERS["azure"].model, PROVIDERS["voice-live"].model]}
        return choose(choices.get(name, [provider_named(name).model]))

    names = [provider, *([choose([name for name in _FAILOVER if name != provider])] if sometimes(0.12) else [])]
    models = [model_of(name) for name in names]
    settings: dict[str, Any] = {"variants": {}}
    for model in models:
        name = model.partition(":")[0]
        unknowns = provider_named(name).server.VARIANTS
        variant = {option: choose(values) for option, values in unknowns.items()}
        variant |= {"lifetime": 30} if sometimes(0.1) else {}
        variant |= {"idle_frames": False} if name == "gpt-live" else {}
        settings["variants"][name] = variant
    if settings["variants"].get("gpt-live", {}).get("azure"):
        models = [f"azure-{model}" if model.startswith("gpt-live") else model for model in models]
    if "gpt-live" not in names and sometimes(0.3):
        settings["turn_detection"] = None
    if {*names} <= {"openai", "azure"} and sometimes(0.2):
        settings["output"] = "text"
    if "gemini" not in names and sometimes(0.7):
        settings["audio_format"] = "ulaw"
    if tool := choose([{}, {"background": True}, {"approval": True}, {"idempotent": True}], [4, 3, 1, 1]):
        settings["tool"] = tool
    if sometimes(0.12):
        kinds: list[dict[str, Any]] = [
            {},
            {"mode": "monitor"},
            {"fail": "open"},
            {"sample_every": 2},
            {"hold_audio": True},
            {"on": ["input"]},
        ]
        settings["guardrail"] = {"timeout": 600} | choose(kinds)
    if sometimes(0.05):
        settings["limits"] = choose([turnlog.Limits(responses=2), turnlog.Limits(tokens=400)])
    if sometimes(0.08):
        settings["mic_batch_ms"] = 300
    if sometimes(0.03):
        settings["reconnect"] = False
    return Scene(models, settings)


def possible_steps(call: Call) -> Iterator[tuple[Step, float]]:
    """Each with its weight."""
    world = call.world
    if call.app.ended:
        return
    yield from APP_STEPS
    if call.settings.get("turn_detection", True) is None:
        yield from _PUSH_TO_TALK_STEPS
    if call.open_waits:
        yield Step("cancel_wait"), 0.3
    if call.app.chunks:
        yield Step("played"), 0.2
    for count, steps in (
        (len(call.open_runs), (("tool_returns", 7), ("tool_raises", 1))),
        (len(call.open_approvals), (("approve", 7), ("reject", 2))),
        (len(call.open_checks), (("check_passes", 14), ("check_flags", 2), ("check_raises", 1))),
    ):
        for which in range(count):
            yield from ((Step(name, (which,), fault=weight < 3), weight / count) for name, weight in steps)
    if world.pipe and len(call.models) > 1 and not world.unavailable:
        yield Step("fail_over", fault=True), 1.5
    yield from wire_steps(world)


def wire_steps(world: World) -> Iterator[tuple[Step, float]]:
    """What the network and the provider can do."""
    yield from _NETWORK_STEPS[world.holding_sends, world.holding_frames]
    if pipe := world.pipe:
        yield from _DROP_STEPS
        if pipe.up and world.holding_sends:
            yield Step("deliver_send"), 4
        if pipe.server.outgoing and world.holding_frames:
            yield Step("deliver_frame"), 6
        for name in pipe.server.possible_moves():
            yield _provider_step(type(pipe.server), name)


@functools.cache
def _provider_step(server: type[Server], name: str) -> tuple[Step, float]:
    move = server.MOVES[name]
    rarity = 0.03 if name in _CALL_ENDING else 0.25 if move.fault else 1
    return Step(f"provider.{name}", fault=move.fault), move.weight * rarity * 1.5


class Steps:
    """The steps taken so far. It ends a delay on the network that would last too long."""

    call: NetworkSteps

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._delayed = 0.0

    def take(self, step: Step) -> None:
        world = self.call.world
        if not (world.holding_sends or world.holding_frames):
            self._delayed = 0
        elif step.name == "advance":
            self._delayed += step.args[0]
            if self._delayed > LONGEST_DELAY_SECONDS:
                self.take(Step("release"))
        self.steps.append(step)
        step.play(self.call)


class Run(Steps):
    """A call that is being explored, and its script so far."""

    def __init__(self, scene: Scene) -> None:
        super().__init__()
        self.scene = scene
        self.call: Call = scene.begin()

    def take_any(self, choose: Chooser) -> bool:
        """False if the call is over."""
        if options := list(possible_steps(self.call)):
            self.take(choose([step for step, _ in options], [weight for _, weight in options]))
        return bool(options)

    def script(self) -> str:
        return "\n    ".join([f"with {self.scene} as call:", *([str(step) for step in self.steps] or ["pass"])])


APP_STEPS = [
    (Step("send"), 3.5),
    (Step("send", kwargs={"respond": False}), 0.6),
    (Step("send", kwargs={"image": True}), 0.3),
    (Step("send_audio"), 3),
    (Step("send_audio", (40,), {"loud": False}), 0.3),
    (Step("commit_audio"), 0.3),
    (Step("clear_audio"), 0.4),
    (Step("request_reply"), 0.7),
    (Step("interrupt"), 0.8),
    (Step("interrupt", (130,)), 0.3),
    (Step("update"), 0.2),
    (Step("wait"), 2),
    (Step("close"), 0.08),
    (Step("advance", (0.1,)), 1.5),
    (Step("advance", (0.7,)), 0.8),
    (Step("advance", (2.5,)), 0.5),
    (Step("fail_next_dial", fault=True), 0.1),
    (Step("crash", fault=True), 0.15),
]
_PUSH_TO_TALK_STEPS = [(Step("commit_audio"), 2.5), (Step("commit_audio", kwargs={"respond": False}), 0.4)]
_DROP_STEPS = [
    (Step("drop", fault=True), 0.3),
    (Step("drop", (1001,), {"after_frames": True}, fault=True), 0.2),
    (Step("fail_next_send", fault=True), 0.2),
]
_NETWORK_STEPS = {
    (sends, frames): [(Step("hold_sends", fault=True), 0.8)] * (not sends)
    + [(Step("hold_frames", fault=True), 1.0)] * (not frames)
    + [(Step("release"), 4.0)] * (sends or frames)
    for sends in (False, True)
    for frames in (False, True)
}
