"""What `update()` changes: the setup, the models to dial, and the tools that run."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

from msgspec import UNSET, UnsetType, structs

from turnlog._api import arguments
from turnlog._api.parts import Parts
from turnlog._config.settings import Detection, Model, checked, parse_detection
from turnlog._config.target import Target, listed_models
from turnlog._tools.declaring import Tool, bind_tools
from turnlog.core.errors import ConfigError, UnsupportedError
from turnlog.core.log.values import Setup


def update(
    parts: Parts,
    instructions: str | None,
    tools: Iterable[Tool | Callable[..., Any]] | None,
    voice: str | None,
    turn_detection: Detection | UnsetType,
    model: str | Model | Sequence[str | Model] | None,
) -> None:
    runtime, dialer = parts.runtime, parts.dialer
    setup, bound = runtime.engine.setup, None if tools is None else bind_tools(tools)
    if checked("instructions", instructions, str | None) is not None:
        setup = structs.replace(setup, instructions=arguments.text(instructions or ""))
    if bound is not None:
        setup = structs.replace(setup, tools=tuple(tool.spec for tool in bound.values()))
    if turn_detection is not UNSET:
        setup = structs.replace(setup, turn_detection=parse_detection(turn_detection))
    targets, handed_off = _targets(parts, setup, voice, model)
    setup = targets[0].applied_to(setup, targets[1:])
    if setup.call_id and not dialer.serves(setup):
        raise UnsupportedError("This change needs a new connection, and a call that is attached to cannot move.")
    runtime.require_open()
    runtime.engine.update(setup)
    dialer.aim_at(targets)
    dialer.handed_off = handed_off
    if bound is not None and not setup.delegate:
        parts.runner.tools.update(bound)
    runtime.pump()


def _targets(
    parts: Parts, setup: Setup, voice: str | None, model: str | Model | Sequence[str | Model] | None
) -> tuple[list[Target], set[str]]:
    """The models so far stay on as fallbacks if they can, so a handoff to one that is down does not end the call.

    Their names are returned too.
    """
    network, models = parts.runtime.network, [target.model for target in parts.dialer.targets]
    former = parts.dialer.handed_off - {models[0].name}
    if model is not None:
        new = [_inheriting(each, models) for each in network.models_for(listed_models(model, Model("")))]
        former = {old.name for old in models} - {each.name for each in new}
        models = [*new, *(old for old in models if old.name in former)]
    if checked("voice", voice, str | None):
        models[0] = replace(models[0], voice=voice)
    targets = []
    for each in models:
        with suppress(ConfigError) if each.name in former else nullcontext():
            parts.dialer.check(setup, [target := Target(each, setup, network.environ)])
            targets.append(target)
    return targets, former


def _inheriting(model: Model, known: Sequence[Model]) -> Model:
    """From a model of the same provider. A new address gets no key that was meant for another."""
    provider = model.name.partition(":")[0]
    for other in known:
        if other.name.partition(":")[0] == provider and model.url in (None, other.url):
            return replace(other, **{name: value for name, value in vars(model).items() if value is not None})
    return model
