"""What the installed turnlog offers, as plain data. It uses only public names, so that it runs on any release."""

import contextlib
import importlib
import inspect
import io
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import anyio
import click

import turnlog
from turnlog import cli
from turnlog.cost import cost
from turnlog.simulation import ScriptedCall
from turnlog.simulation.serve import serve

MODULES = [
    *("turnlog", "turnlog.entries", "turnlog.events", "turnlog.stores", "turnlog.cost", "turnlog.otel"),
    *("turnlog.cygnal", "turnlog.simulation", "turnlog.simulation.serve", "turnlog.simulation.autopilot"),
    "turnlog.simulation.plugin",
]
KEYED_BY_DATA = {"by_response", "by_model", "faults", "triggers", "exemptions"}


def surface(logs: list[Path]) -> dict[str, dict]:
    """Facts by name. A name is a path, such as `turnlog.Session.send(respond)` or `turnlog replay --json: .seq`."""
    return dict([*_python(), *_attributes_of_results(), *_command_line(), *_json_keys(logs)])


def printed(*arguments: object) -> dict:
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        cli.main([*map(str, arguments), "--json"])
    return json.loads(out.getvalue())


def _public(thing: object) -> list[str]:
    fields = getattr(thing, "__dataclass_fields__", ())
    return sorted({name for name in (*dir(thing), *fields) if not name.startswith("_")})


def _python() -> Iterator[tuple[str, dict]]:
    for path in MODULES:
        module = getattr(turnlog, path.removeprefix("turnlog."), None) or importlib.import_module(path)
        for name in getattr(module, "__all__", None) or _public(module):
            value = getattr(module, name)
            if not inspect.ismodule(value) and getattr(value, "__module__", "").startswith("turnlog"):
                yield from _described(f"{path}.{name}", value)


def _described(path: str, value: object) -> Iterator[tuple[str, dict]]:
    yield path, {"async": True} if inspect.iscoroutinefunction(value) else {}
    if inspect.isclass(value) and issubclass(value, Exception):
        yield from ((f"{path} is a {base.__name__}", {}) for base in value.__mro__[1:-2])
    elif inspect.isclass(value):
        for name in _public(value):
            yield from _described(f"{path}.{name}", getattr(value, name, None))
        # An app is given events, entries and sessions, and builds none.
        if path.rpartition(".")[0] != "turnlog.events" and value not in (turnlog.Session, turnlog.Replay):
            yield from _parameters(path, value)
    elif inspect.isfunction(value):
        yield from _parameters(path, value)


def _parameters(path: str, function) -> Iterator[tuple[str, dict]]:
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        facts = {}
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            facts["position"] = position
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            facts["keyword"] = True
        if parameter.default is parameter.empty:
            facts["required"] = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        elif isinstance(parameter.default, str | int | float):
            facts["default"] = parameter.default
        if parameter.name != "self":
            yield f"{path}({parameter.name})", {"required": False} | facts


def _attributes_of_results() -> Iterator[tuple[str, dict]]:
    """Those of objects from a real call, since a class does not show what its instances are given."""
    results = {}

    async def lookup() -> str:
        results["current_call()"] = turnlog.current_call()
        return "Found."

    async def check(shown):
        results["a Check"] = shown
        return turnlog.Verdict(False)

    async def handler():
        async with turnlog.connect("openai:gpt-realtime", tools=[lookup], guardrails=[check]) as session:
            await session.send("Please lookup.")
            results["an obligation"] = session.owed[0]
            results["a Reply"] = await session.wait_for_reply()
        replay = turnlog.replay(session.log)
        results.update({"a Session": session, "a Replay": replay, "usage": session.usage, "a Cost": cost(replay)})
        results["latency"] = replay.latency
        results["a span"] = replay.latency.replies[0]

    async def serving():
        async with serve("openai") as server:
            results["serve()"] = server

    with ScriptedCall() as call:
        call.autopilot()
        call.start(handler())
        call.result()
    anyio.run(serving)
    results["a ScriptedCall"] = call
    results["a ProviderError"] = _refused()
    for what, result in results.items():
        yield from ((f"{what}.{name}", {}) for name in _public(result))


def _refused() -> turnlog.ProviderError:
    async def handler():
        try:
            async with turnlog.connect("openai:no-such-model"):
                pass
        except turnlog.ProviderError as error:
            return error

    with ScriptedCall() as call:
        call.start(handler())
        return call.result()


def _command_line() -> Iterator[tuple[str, dict]]:
    context = click.Context(cli.group)
    for name in cli.group.list_commands(context):
        yield f"turnlog {name}", {}
        for position, parameter in enumerate(cli.group.get_command(context, name).params):
            is_option = isinstance(parameter, click.Option)
            facts = {"required": parameter.required}
            if is_option:
                facts["flag"] = parameter.is_flag
            if isinstance(parameter.default, str | int) and parameter.name != "jobs":  # that is the machine's
                facts["default"] = parameter.default
            for spelling in parameter.opts + parameter.secondary_opts if is_option else [f"ARGUMENT{position}"]:
                yield f"turnlog {name} [{spelling}]", facts
                yield from ((f"turnlog {name} {spelling}={one}", {}) for one in getattr(parameter.type, "choices", ()))


def _json_keys(logs: list[Path]) -> Iterator[tuple[str, dict]]:
    with tempfile.TemporaryDirectory() as empty:
        outputs = [("replay", printed("replay", log, "--events", "--explain")) for log in logs]
        # Several runs, since one may draw no fault and so show no key under `faults`.
        outputs += [("explore", printed("explore", "--runs", 5, "--save", empty)), ("drift", printed("drift", empty))]
    for command, output in [*outputs, ("findings", printed("findings"))]:
        yield from ((f"turnlog {command} --json: {path}", {}) for path in _paths(output))


def _paths(value: object, path: str = "") -> Iterator[str]:
    if isinstance(value, list):
        for member in value:
            yield from _paths(member, f"{path}[]")
    elif isinstance(value, dict) and path != ".events[]":  # each record is compared whole, with its log
        for key, member in value.items():
            inner = f"{path}.{'*' if path.rpartition('.')[2] in KEYED_BY_DATA else key}"
            yield inner
            yield from _paths(member, inner)


def broken_promises(promised: dict[str, dict], offered: dict[str, dict]) -> Iterator[str]:
    for name, facts in promised.items():
        if name not in offered:
            yield f"{name} is gone"
            continue
        for fact, value in facts.items():
            # What was required may become optional.
            if (fact, value) != ("required", True) and offered[name].get(fact) != value:
                yield f"{name} had {fact}={value!r}, and now has {offered[name].get(fact)!r}"
    for name, facts in offered.items():
        owner = name.rpartition("(" if name.endswith(")") else " [")[0]
        if facts.get("required") and owner in promised and name not in promised:
            yield f"{name} is new, and required"
