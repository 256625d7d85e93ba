"""The calls that turnlog itself is explored with: their settings, and what can happen next in one."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import turnlog
from turnlog.simulation.explore.run import BaseRun, Chooser, Options, Step, spelled
from turnlog.simulation.providers import PROVIDERS, provider_named
from turnlog.simulation.servers.base import Server
from turnlog.simulation.world.call import Call
from turnlog.simulation.world.world import World

_GEMINI_MODELS = (
    "gemini:gemini-2.5-flash-native-audio-latest",
    "vertex:gemini-live-2.5-flash",
    "gemini:gemini-3.1-flash-live-preview",
    "gemini:gemini-3.8-live",
    "gemini:gemini-3.8-live-extended-thinking",
    "gemini:gemini-4-live",
)
_FAILOVER = ("openai", "azure", "xai", "gemini", "gpt-live")
_TYPED_STEPS = ("send", "advance", "tool_returns", "approve")
_CALL_ENDING = ("exhaust_quota", "end_for_content", "hang_up")


@dataclass(frozen=True)
class Scene:
    """The arguments of a `Call`."""

    models: list[str]
    settings: dict[str, Any]


def without(settings: dict[str, Any], name: str) -> dict[str, Any]:
    return {other: value for other, value in settings.items() if other != name}


def choose_scene(provider: str, choose: Chooser, boost: float = 1) -> Scene:
    """`boost` multiplies the odds of the rare settings."""

    def sometimes(chance: float) -> bool:
        return choose([False, True], [1 - chance, chance * (boost if chance < 0.2 else 1)])

    def model_of(name: str) -> str:
        choices = {"gemini": _GEMINI_MODELS, "azure": [PROVIDERS["azure"].model, PROVIDERS["voice-live"].model]}
        return choose(choices.get(name, [provider_named(name).model]))

    fails_over = sometimes(0.12) and not provider_named(provider).url  # `url=` would apply to both
    others = [name for name in _FAILOVER if PROVIDERS[name].server is not provider_named(provider).server]
    names = [provider, *([choose(others)] if fails_over else [])]
    names = ["compatible"] if names == ["openai"] and sometimes(0.2) else names
    models = [model_of(name) for name in names]
    settings: dict[str, Any] = {"variants": {}}
    for model in models:
        name = model.partition(":")[0]
        unknowns = provider_named(name).server.VARIANTS
        variant = {option: choose(values) for option, values in unknowns.items()}
        variant |= {"lifetime": 30} if sometimes(0.1) else {}
        variant |= {"idle_frames": sometimes(0.3)} if name == "gpt-live" else {}  # as recorded, but slow
        settings["variants"][name] = variant
    if settings["variants"].get("gpt-live", {}).get("azure"):
        models = [f"azure-{model}" if model.startswith("gpt-live") else model for model in models]
    takes = [PROVIDERS[name].takes for name in settings["variants"]]
    if len(models) == 1 and "call_id" in takes[0] and sometimes(0.12):
        settings["call_id"] = "rtc_1"  # its audio goes by another route, and so has no settings here
        settings["variants"].get("gpt-live", {}).pop("item_cap", None)  # with no other session, it would be stuck
    else:
        if all("commit_audio()" in each for each in takes) and sometimes(0.3):
            settings["turn_detection"] = None
        elif names in (["openai"], ["gemini"]) and sometimes(0.1):
            settings["turn_detection"] = {"type": "server_vad", "interrupt_response": False}
        elif names in (["openai"], ["azure"]) and sometimes(0.1):
            settings["turn_detection"] = {"type": "server_vad", "create_response": False}
        elif names == ["openai"] and sometimes(0.3):
            settings["turn_detection"] = choose(
                [{"type": "semantic_vad"}, {"type": "server_vad", "idle_timeout_ms": 5000}]
            )
        if names == ["gpt-live"] and sometimes(0.15):
            settings["profile"] = {"fork": True}
        if {*names} <= {"openai", "azure"} and sometimes(0.2):
            settings["output"] = "text"
        if "gemini" not in names and sometimes(0.7):
            settings["audio_format"] = "ulaw"
    approved: list[dict[str, Any]] = [{"approval": True}, {"approval": True, "approval_timeout": 10}]
    if tool := choose([{}, {"background": True}, *approved, {"idempotent": True}], [4, 3, 0.7, 0.3, 1]):
        settings["tool"] = tool
    if names in (["openai"], ["azure"], ["xai"]) and sometimes(0.15):
        approval = "always" if tool.get("approval") else "never"
        settings["options"] = {"tools": [{"type": "mcp", "server_label": "docs", "require_approval": approval}]}
    if sometimes(0.12):
        kinds: list[dict[str, Any]] = [
            {},
            {"mode": "monitor"},
            {"fail": "open"},
            {"sample_every": 2},
            {"hold_audio": True},
            {"on": ["input"]},
        ]
        settings["guardrail"] = {"timeout": choose([600, 10])} | choose(kinds)
    if sometimes(0.05):
        limits = [turnlog.Limits(responses=2), turnlog.Limits(tokens=400), turnlog.Limits(seconds=5)]
        settings["limits"] = choose(limits)
    if sometimes(0.08):
        settings["mic_batch_ms"] = 300
    if sometimes(0.06):
        settings["reconnect"] = choose([False, turnlog.Reconnect(resend=0)])
    if "gpt-live" not in names and sometimes(0.05):
        settings["transcription"] = False
    if sometimes(0.4):
        settings |= {"steers": True} | ({} if "call_id" in settings else {"instructions": "Be brief."})
    if "steers" in settings and "call_id" not in settings and sometimes(0.1):
        settings["compact_at"] = 100
    if sometimes(0.15):
        settings["record"] = "frames"
    elif "call_id" not in settings and sometimes(0.05):
        settings["record"] = "audio"
    if sometimes(0.1):
        settings["reply_timeout"] = 11
    if "call_id" not in settings and sometimes(0.1):
        settings["history"] = [{"role": "user", "content": "h1x"}, {"role": "assistant", "content": "h2x"}]
    if "audio_format" in settings and sometimes(0.1):
        settings["audio_format"] = "alaw"
    elif not settings.keys() & {"audio_format", "call_id"} and sometimes(0.15):
        settings["audio_format"] = choose([turnlog.AudioFormat("pcm16", 16000), turnlog.AudioFormat("ulaw", 8000)])
    if names == ["gpt-live"] and not settings.keys() & {"tool", "record"} and sometimes(0.4):
        settings["delegate"] = True
    return Scene(models, settings)


class Run(BaseRun):
    def __init__(self, scene: Scene) -> None:
        super().__init__()
        self.scene = scene
        self.call: Call = Call(scene.models, **scene.settings)

    def begin(self) -> None:
        """A `Call` connects as it is made."""

    def finish(self) -> None:
        self.call.finish()

    def options(self) -> Options:
        call, world = self.call, self.call.world
        if call.app.ended:
            return []
        options = APP_STEPS + wire_steps(world)
        if "delegate" not in call.settings:
            options.append(_NEW_TOOL_STEP)
        if "call_id" not in call.settings:
            options += _MICROPHONE_STEPS
        if call.settings.get("turn_detection", True) is None:
            options += _PUSH_TO_TALK_STEPS
        if call.app.steers:
            options += _steering_steps(call)
        if call.steer.unreturned:
            options.append((Step("steer.cancel"), 0.6))
        if "reply_timeout" in self.scene.settings and call.session.owed:
            options.append((Step("advance", (12,), fault=True), 1.5))
        if call.open_waits:
            options.append((Step("cancel_wait"), 0.3))
        if world.pipe and world.pipe.server.ready and world.pipe.server.can("say"):
            options.append((Step("provider.say", kwargs={"ms": 3000}), 0.5))
        if world.pipe and not world.pipe.frozen:
            options += [(Step("congest", fault=True), 0.3), (Step("garble", fault=True), 0.15)]
        if call.app.chunks:
            options.append((Step("played"), 0.2))
        if call.app.chunks or "call_id" in call.settings:
            options.append((Step("wait_for_playback"), 0.6))
        if call.settings.get("output") == "text":
            options += [(Step("interrupt", kwargs={"played_chars": chars}), 0.3) for chars in (0, 5, 11)]
        if any("gemini" in model for model in call.models):
            options.append((Step("send_video_frame"), 0.15))
        for count, steps in (
            (len(call.open_runs), (("tool_returns", 7), ("tool_raises", 1), ("tool_returns_pages", 0.4))),
            (len(call.open_approvals), (("approve", 7), ("reject", 2))),
            (len(call.open_checks), (("check_passes", 14), ("check_flags", 2), ("check_raises", 1))),
        ):
            for which in range(count):
                options += [(Step(name, (which,), fault=weight < 3), weight / count) for name, weight in steps]
        if world.pipe and len(call.models) > 1 and not (world.unavailable or call.app.handed_to):
            options.append((Step("fail_over", fault=True), 1.5))
        return options

    def is_possible(self, step: Step) -> bool:
        return step in ENCORES or super().is_possible(step)

    def script(self) -> str:
        models = self.scene.models
        opening = f"with Call({spelled([models[0] if len(models) == 1 else models], self.scene.settings)}) as call:"
        return "\n    ".join([opening, *([str(step) for step in self.steps] or ["pass"])])

    def again(self) -> Self:
        return type(self)(self.scene)

    def simpler(self) -> Iterator[tuple[Self, list[Step]]]:
        models, settings = self.scene.models, self.scene.settings
        for name in settings:
            if name != "variants" or not any(model.startswith("azure-") for model in models):
                yield type(self)(Scene(models, without(settings, name))), self.steps
        yield type(self)(Scene(models[:1], settings)), self.steps


class TypedRun(Run):
    """A call with the scene's first model and its tool, with no faults, in which the caller only types."""

    def __init__(self, scene: Scene) -> None:
        variants = {name: {**variant, "lifetime": 3600} for name, variant in scene.settings.get("variants", {}).items()}
        super().__init__(Scene(scene.models[:1], {"variants": variants, "tool": scene.settings.get("tool")}))

    def options(self) -> Options:
        def belongs(step: Step) -> bool:
            owner, _, name = step.name.rpartition(".")
            return not step.fault and (not name.startswith("user_") if owner else name in _TYPED_STEPS)

        return [(step, weight) for step, weight in super().options() if belongs(step)]


def _steering_steps(call: Call) -> Options:
    options = [*_STEERING_STEPS]
    if call.settings.get("output") != "text":
        options += _GIVEN_AUDIO_STEPS
    if call.settings.get("turn_detection", True):
        options.append((Step("steer.change_detection"), 0.15))
    if len(call.models) > 1 and not call.world.unavailable:
        options.append((Step("steer.hand_off"), 1))
    if call.open_runs:
        options += _in_tool_steps(tuple(step.name for step, _ in options))
    if call.app.muted:
        options.append((Step("steer.mute", (False,)), 1.5))
    if call.world.open_asides:
        options += [(Step("steer.aside_returns"), 5), (Step("steer.aside_fails", fault=True), 0.7)]
    if call.app.process and any(owed.needs_audio for owed in call.session.owed):
        options.append((Step("steer.play_again"), 5))
    return options


@functools.cache
def _in_tool_steps(possible: tuple[str, ...]) -> Options:
    return [
        (Step("steer.in_tool", (name, then), settings), weight / len(thens))
        for name, settings, thens, weight in _IN_TOOL
        if name in possible or not name.startswith("steer.")
        for then in thens
    ]


def wire_steps(world: World) -> Options:
    """What the network and the provider can do."""
    options = [*_NETWORK_STEPS[world.holding_sends, world.holding_frames]]
    if pipe := world.pipe:
        options += _DROP_STEPS
        if pipe.up and world.holding_sends:
            options.append((Step("deliver_send"), 4))
        if pipe.server.outgoing and world.holding_frames:
            options.append((Step("deliver_frame"), 6))
        options += [_provider_step(type(pipe.server), name) for name in pipe.server.possible_moves()]
    return options


@functools.cache
def _provider_step(server: type[Server], name: str) -> tuple[Step, float]:
    move = server.MOVES[name]
    rarity = 0.03 if name in _CALL_ENDING else 0.25 if move.fault else 1
    return Step(f"provider.{name}", fault=move.fault), move.weight * rarity * 1.5


APP_STEPS = [
    (Step("send"), 3.5),
    (Step("send", kwargs={"respond": False}), 0.6),
    (Step("send", kwargs={"image": True}), 0.3),
    (Step("send_pages", fault=True), 0.08),
    (Step("request_reply"), 0.7),
    (Step("interrupt"), 0.8),
    (Step("interrupt", (130,)), 0.3),
    (Step("update"), 0.2),
    (Step("wait"), 2),
    (Step("close"), 0.08),
    (Step("advance", (0.1,)), 1.5),
    (Step("advance", (0.7,)), 0.8),
    (Step("advance", (2.5,)), 0.5),
    # Past every wait of an adapter's, and the longest past a tool's. Only a provider or a tool at fault is so slow.
    (Step("advance", (4,), fault=True), 0.2),
    (Step("advance", (12,), fault=True), 0.2),
    (Step("advance", (35,), fault=True), 0.08),
    (Step("fail_next_dial", fault=True), 0.1),
    (Step("crash", fault=True), 0.15),
    (Step("suspend", fault=True), 0.15),
]
ENCORES = (Step("ask_again"), Step("ask_again", kwargs={"spoken": True}))  # only ever the last step
_NEW_TOOL_STEP = (Step("update", kwargs={"tools": True}), 0.15)
_STEERING_STEPS = [
    (Step("steer.say"), 0.7),
    (Step("steer.say", kwargs={"interruptible": False}), 0.6),
    (Step("steer.instruct"), 0.6),
    (Step("steer.send_context"), 0.5),
    (Step("steer.send_keys"), 0.5),
    (Step("steer.mute"), 0.4),
    (Step("steer.hang_up"), 0.15),
    (Step("steer.change_voice"), 0.3),
    (Step("steer.wait_for_idle"), 0.6),
    (Step("steer.aside"), 0.2),
    (Step("steer.compact"), 0.3),
    (Step("steer.compact", (0,), {"given": True}), 0.3),
]
_ANY_WAY, _AT_ONCE = ("goes on", "returns", "waits"), ("goes on", "returns")
_IN_TOOL: list[tuple[str, dict[str, Any], tuple[str, ...], float]] = [
    ("steer.say", {}, _ANY_WAY, 3),
    ("steer.say", {"interruptible": False}, _ANY_WAY, 1),
    ("steer.play", {}, _ANY_WAY, 1.5),
    ("steer.instruct", {}, _ANY_WAY, 1),
    ("steer.send_context", {}, ("returns",), 0.5),
    ("steer.hang_up", {}, _AT_ONCE, 1),
    ("steer.change_voice", {}, _AT_ONCE, 1),
    ("steer.hand_off", {}, _AT_ONCE, 2),
    ("steer.aside", {}, ("returns",), 0.4),
    ("steer.compact", {}, ("returns",), 0.4),
    ("steer.mute", {}, ("returns",), 0.3),
    ("wait_for_playback", {}, ("returns",), 1.5),
    ("interrupt", {}, _AT_ONCE, 0.5),
    ("send", {}, _AT_ONCE, 0.5),
    ("update", {}, ("returns",), 1),
    ("close", {}, _AT_ONCE, 0.3),
]
_GIVEN_AUDIO_STEPS = [
    (Step("steer.play"), 0.6),
    (Step("steer.play", kwargs={"interruptible": False}), 0.5),
    (Step("steer.play", kwargs={"streamed": True}), 0.4),
    (Step("steer.play", kwargs={"streamed": True, "then": "raises"}, fault=True), 0.15),
    (Step("steer.play", kwargs={"streamed": True, "then": "hangs"}, fault=True), 0.1),
]
_MICROPHONE_STEPS = [
    (Step("send_audio"), 3),
    (Step("send_audio", (40,), {"loud": False}), 0.3),
    (Step("send_audio", (7000,)), 0.05),  # a recording, all at once
    (Step("commit_audio"), 0.3),
    (Step("clear_audio"), 0.4),
]
_PUSH_TO_TALK_STEPS = [(Step("commit_audio"), 2.5), (Step("commit_audio", kwargs={"respond": False}), 0.4)]
_DROP_STEPS = [
    (Step("drop", fault=True), 0.3),
    (Step("drop", (1001,), {"after_frames": True}, fault=True), 0.2),
    (Step("fail_next_send", fault=True), 0.2),
    (Step("freeze", fault=True), 0.12),
    (Step("outage", (9,), fault=True), 0.04),
    (Step("outage", (9,), {"hanging": True}, fault=True), 0.04),
]
_NETWORK_STEPS = {
    (sends, frames): [(Step("hold_sends", fault=True), 0.8)] * (not sends)
    + [(Step("hold_frames", fault=True), 1.0)] * (not frames)
    + [(Step("release"), 2.0), (Step("release", kwargs={"one_read": True}), 2.0)] * (sends or frames)
    for sends in (False, True)
    for frames in (False, True)
}
