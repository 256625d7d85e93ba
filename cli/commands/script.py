"""`turnlog script`: a call as a pytest test. Whatever comes from the log is written with `repr`, so it stays data."""

import keyword
import sys
from collections.abc import Iterator
from contextlib import closing

import click

from turnlog._api.replay import read_log
from turnlog.cli.commands import file_or_stdin
from turnlog.core.errors import LogError
from turnlog.projections.retelling import Step, retell
from turnlog.stores import open_store

_HEAD = '''\
"""A call that was logged, played again by its caller, its model and its network."""

import turnlog

from {module} import {handler}

LONGEST_SILENCE = 5  # seconds
'''
_HELPERS = {
    "pass_on": '''
def pass_on(call, send, *content, owed=1):
    """The log does not say how this reached the app. Unless the app has sent it by now, the session is given it."""
    if sum(debt.kind == "input" and not debt.words for debt in call.session.owed) < owed:
        call.do(send, *content)
''',
    "preface": '''
def preface(call, text, seconds=None):
    """Words that lead to a tool call. The simulated GPT-Live must call first."""
    if "gpt-live:" not in call.session.model:
        call.model_starts_saying(text, seconds=seconds)
''',
    "answer_aside": '''
def answer_aside(call, text):
    """Only if the app has one open."""
    events = [record.event.type for record in turnlog.replay(call.session.log).records()]
    if events.count("aside.asked") > events.count("aside.ended"):
        call.model_says(text)
''',
    "await_tools": '''
def await_tools(call, within=300):
    """Time passes until the app's tools have their results."""
    for _ in range(within * 10):
        events = [record.event.type for record in turnlog.replay(call.session.log).records()]
        if call.ended or events.count("tool.finished") >= events.count("call.assembled"):
            return
        call.advance(0.1)
''',
}
_TEST = """
def test_the_call(scripted_call):
    call = scripted_call
{steps}

    call.result()
    played = turnlog.replay(call.session.log)
    results = [entry for entry in played.history if entry.kind == "tool_result"]
    assert [result for result in results if result.status in ("error", "timed_out")] == []
    assert [silence for silence in played.silences if silence.seconds > LONGEST_SILENCE] == []"""


def _is_name(text: str) -> bool:
    """Python would respell some names that are not ASCII."""
    return text.isascii() and text.isidentifier() and not keyword.iskeyword(text) and text != "__debug__"


def _handler(context: click.Context, _: click.Parameter, given: str) -> tuple[str, str]:
    module, _colon, name = given.partition(":")
    if not all(part.isidentifier() and not keyword.iskeyword(part) for part in [*module.split("."), name]):
        raise click.BadParameter("it must be a module and a function, such as shop.phone:answer")
    return module, name


@click.command("script")
@click.argument("log", type=file_or_stdin)
@click.option(
    "--handler",
    default="app:handler",
    show_default=True,
    metavar="MODULE:FUNCTION",
    callback=_handler,
    help="Your async function that runs a call. It is given the microphone.",
)
def command(log: str, handler: tuple[str, str]) -> None:
    """Print a pytest test that plays the caller, the model and the faults of LOG against your handler."""
    with closing(open_store(log)) as store:
        if not (records := list(read_log(store))):
            raise LogError(f"{store} has no records, so there is no call to play.")
    steps = retell(records)
    module, name = handler
    helpers = [source for helper, source in _HELPERS.items() if any(step.name == helper for step in steps)]
    head = _HEAD.format(module=module, handler=name if name == "handler" else f"{name} as handler")
    source = "\n".join([head, *helpers, _TEST.format(steps="\n".join(_lines(steps)))])
    # Python reads the file as UTF-8. In a literal, an escape means the same in any encoding.
    is_utf8 = (sys.stdout.encoding or "utf-8").lower() in ("utf-8", "utf8")
    click.echo(source if is_utf8 else source.encode("ascii", "backslashreplace").decode())


def _lines(steps: list[Step]) -> Iterator[str]:
    for step in steps:
        if step.name == "user_says":
            yield ""
        yield f"    {_code(step)}"


def _code(step: Step) -> str:
    values = [*map(repr, step.arguments), *[f"seconds={step.seconds}"] * bool(step.seconds)]
    match step.name, step.arguments:
        case "start", _:
            return "call.start(handler(call.microphone()))"
        case "note", (what, *_):
            return f"# {what}: {', '.join(values[1:])}" if values[1:] else f"# {what}."
        case "pass_on", (method, owed, *_):
            values = [f"call.session.{method}", *values[2:], *[f"owed={owed}"] * (owed > 1)]
        case "model_calls_together", ((tool, given),):
            named = [f"{key}={value!r}" for key, value in given.items()]
            arguments = named if all(map(_is_name, given)) else [f"**{given!r}"]
            return f"call.model_calls({', '.join([repr(tool), *arguments])})"
    if step.name in _HELPERS:
        return f"{step.name}({', '.join(['call', *values])})"
    return f"call.{step.name}({', '.join(values)})"
