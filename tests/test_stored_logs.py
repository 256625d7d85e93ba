"""Logs that a release stored must open in every later one. Never change or remove a file under `logs/`.

Each was made by the simulator, on virtual time. The `.json` beside it is the state that the live session had.
"""

import json
from pathlib import Path

import msgspec
import pytest
from support import PROVIDERS

import turnlog
from turnlog.core.events import Event
from turnlog.core.log import FORMAT_VERSION
from turnlog.simulation.world import World
from turnlog.stores import MemoryStore

FOLDER = Path(__file__).parent / "logs"
LOGS = sorted(FOLDER.glob("*/*.jsonl"))
each_log = pytest.mark.parametrize("log", LOGS, ids=lambda log: f"{log.parent.name}-{log.stem}")


def includes(actual, stored):
    """Later releases may add keys."""
    if isinstance(stored, dict):
        return all(key in actual and includes(actual[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(actual) == len(stored) and all(map(includes, actual, stored))
    return actual == stored


@each_log
def test_it_replays_to_the_state_that_the_session_had(log):
    replay = turnlog.replay(log)
    usage = {name: getattr(replay.usage, name) for name in turnlog.Usage.__struct_fields__}
    state = json.loads(msgspec.json.encode({"history": replay.history, "usage": usage, "owed": replay.owed}))
    assert includes(state, json.loads(log.with_suffix(".json").read_text()))


@each_log
def test_every_field_of_every_record_is_read(log):
    stored = [json.loads(line) for line in log.read_text().splitlines()[1:]]
    assert includes([json.loads(msgspec.json.encode(record)) for record in turnlog.replay(log).records()], stored)


@each_log
def test_it_can_be_resumed(log):
    async def resumed():
        async with turnlog.resume(MemoryStore(log.read_bytes().splitlines()), tools=[]) as session:
            return session.history

    world = World()
    task = world.loop.create_task(resumed(), context=world.context)
    world.advance(5)
    world.close()
    history = turnlog.replay(log).history
    assert task.result()[: len(history)] == history


def test_the_current_format_has_a_log_of_each_provider_and_of_each_event():
    current = [log for log in LOGS if log.parent.name == f"v{FORMAT_VERSION}"]
    assert {log.stem for log in current} >= set(PROVIDERS)
    seen = {type(record.event) for log in current for record in turnlog.replay(log).records()}
    assert set(Event.__subclasses__()) - seen == {turnlog.events.UnknownEvent}
