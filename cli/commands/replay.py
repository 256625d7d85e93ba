"""`turnlog replay`."""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from datetime import UTC, datetime

import click
import msgspec

from turnlog._api.replay import Replay
from turnlog.cli.commands import file_or_stdin, report
from turnlog.core.log import events as ev
from turnlog.core.log.records import LogReader, Record, is_whole
from turnlog.core.log.store import Store
from turnlog.core.log.values import Json, Usage
from turnlog.projections.explain import explain
from turnlog.projections.stages import Scene
from turnlog.projections.state import State
from turnlog.projections.steering import Steering, controls
from turnlog.stores import FileStore, open_store

POLL_SECONDS = 0.2


@click.command()
@click.argument("log", type=file_or_stdin)
@click.option("--at", type=click.IntRange(0), metavar="SEQ", help="Stop after the record with this number.")
@click.option("--events", is_flag=True, help="List the records.")
@click.option("--explain", "explaining", is_flag=True, help="Say what each reply and each silence waited on.")
@click.option("--follow", is_flag=True, help="Keep printing a live call until it ends.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(log: str, at: int | None, events: bool, explaining: bool, follow: bool, as_json: bool) -> None:
    """Print the transcript of LOG, a file or a redis:// URL, with its usage and what is pending and owed."""
    if follow and (at is not None or explaining or as_json):
        raise click.UsageError("--follow cannot be combined with --at, --explain or --json")
    with closing(open_store(log)) as store:
        if follow:
            lines = _follow(store, events)
        elif as_json:
            # As ASCII, which any terminal can show and no caller can put control characters in.
            lines = [json.dumps(_as_json(Replay(store, at), events, explaining))]
        elif events or explaining:
            lines = _details(Replay(store, at), events, explaining)
        else:
            lines = describe(Replay(store, at))
        for line in lines:
            click.echo(line)


def describe(call: Replay) -> Iterable[str]:
    models: dict[str, None] = {}
    ending, last = None, 0.0

    def noting(records: Iterable[Record]) -> Iterator[Record]:
        nonlocal ending, last
        for record in records:
            last = record.at
            if isinstance(record.event, ev.SessionConfigured):
                models[record.event.setup.model], ending = None, None
            elif isinstance(record.event, ev.SessionEnded):
                ending = record.event.reason
            yield record

    incidents = [*report.Incidents().of(noting(call.records())), *report.controls(controls(call.records()))]
    facts = [" then ".join(models), _date(call.started_at), f"{last:.1f} s", f"{call.seq + 1} records"]
    yield report.one_line(", ".join(filter(None, [*facts, f"ended ({ending})" if ending else "not ended"]))) + "\n"
    yield from list(report.transcript(call.history, incidents)) or ["History is empty."]
    yield from report.standing(call)


def _date(timestamp: float | None) -> str:
    with suppress(OverflowError, ValueError, OSError):
        return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%d %H:%M:%S} UTC" if timestamp else ""
    return ""


def _details(call: Replay, events: bool, explaining: bool) -> Iterable[str]:
    if events:
        yield from map(report.event, call.records())
    if explaining:
        blocks = ["\n".join(report.explanation(told)) for told in explain(call.records())]
        blocks = blocks or ["No reply was ever owed."]
        if steered := controls(call.records()):
            blocks.append("\n".join(["Controls:", *(str(report.control(each)) for each in steered)]))
        yield "\n" * events + "\n\n".join([*blocks, *report.longest_silences(call.silences)])


def _as_json(call: Replay, events: bool, explaining: bool) -> Json:
    state: Json = {
        "history": call.history,
        "pending": call.pending,
        "usage": _every_count(call.usage)
        | {
            "by_response": {id: _every_count(used) for id, used in call.usage.by_response.items()},
            "by_model": {model: _every_count(used) for model, used in call.usage.by_model.items()},
        },
        "owed": call.owed,
        "seq": call.seq,
    }
    if events:
        state["events"] = list(call.records())
    if explaining:
        state["obligations"] = explain(call.records())
        state["silences"] = call.silences
        state["controls"] = controls(call.records())
    return dict(msgspec.to_builtins(state))


def _every_count(used: Usage) -> Json:
    """The log leaves out zeros."""
    return {name: getattr(used, name) for name in Usage.__struct_fields__}


def _follow(store: Store, events: bool) -> Iterable[str]:
    scene, incidents, shown = Scene(), report.Incidents(), 0
    projections, steering = scene.projections, Steering(scene.projections.obligations, scene.timeline)
    for record in LogReader(_growing(store, until=lambda: projections.facts.ended is not None), str(store)):
        scene.add(record)
        if events:
            yield report.event(record)
        else:
            steering.add(record)
            entries, steered, steering.done = projections.history.entries, report.controls(steering.done), []
            yield from report.transcript(entries[shown:], [*incidents.of([record]), *steered])
            shown = len(entries)
    if not events:
        yield from report.standing(State(projections))


def _growing(store: Store, until: Callable[[], bool]) -> Iterator[bytes]:
    """A log's lines as they are written. The last one is held back until it is whole."""
    start = 0
    while True:
        last = None
        try:
            for line in store.read(start):
                if last is not None:
                    start += 1
                    yield last
                last = line
        except OSError:
            if not (start and store.remote):  # the call outlasts a restart of its server, and so does this
                raise
        if last is not None and is_whole(last):
            start += 1
            yield last
        if until() or (isinstance(store, FileStore) and store.is_pipe):
            return
        time.sleep(POLL_SECONDS)
