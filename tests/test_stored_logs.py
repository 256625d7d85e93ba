"""Logs that a release stored must open in every later one. Never change or remove a file under `logs/`.

Each was made by the simulator, on virtual time. The `.json` beside it is the state that the live session had.
A folder such as `v1-additions` has the events and fields that joined a format after its first release.
"""

import json
from pathlib import Path

import msgspec
import pytest
from support import PROVIDERS, includes

import turnlog
from turnlog.core.log.events import Event
from turnlog.core.log.records import FORMAT_VERSION
from turnlog.simulation.world.world import World
from turnlog.stores import MemoryStore

FOLDER = Path(__file__).parent / "logs"
LOGS = sorted(FOLDER.glob("*/*.jsonl"))
each_log = pytest.mark.parametrize("log", LOGS, ids=lambda log: f"{log.parent.name}-{log.stem}")


def state_of(call):
    usage = {name: getattr(call.usage, name) for name in turnlog.Usage.__struct_fields__}
    return json.loads(msgspec.json.encode({"history": call.history, "usage": usage, "owed": call.owed}))


def keep(session, name):
    """Make a new fixture of a session that has ended, such as `call.session` after `with Call(...) as call:`.

    Call it from a script that is run with `PYTHONPATH=tests uv run python`.
    """
    with (log := FOLDER / f"v{FORMAT_VERSION}-additions" / f"{name}.jsonl").open("xb") as file:
        file.writelines(line + b"\n" for line in session.log.read())
    log.with_suffix(".json").write_text(json.dumps(state_of(session)) + "\n")


@each_log
def test_it_replays_to_the_state_that_the_session_had(log):
    assert includes(state_of(turnlog.replay(log)), json.loads(log.with_suffix(".json").read_text()))


@each_log
def test_every_field_of_every_record_is_read(log):
    stored = [json.loads(line) for line in log.read_text().splitlines()[1:]]
    assert includes([json.loads(msgspec.json.encode(record)) for record in turnlog.replay(log).records()], stored)


@each_log
def test_it_can_be_resumed(log):
    def billing() -> str:
        return "0"

    async def resumed():
        tools = [billing] if log.stem == "steered" else []  # which `update` turned on
        async with turnlog.resume(MemoryStore(log.read_bytes().splitlines()), tools=tools) as session:
            return session.history

    world = World()
    task = world.loop.create_task(resumed(), context=world.context)
    world.advance(5)
    world.close()
    history = turnlog.replay(log).history
    assert task.result()[: len(history)] == history


def test_the_current_format_has_a_log_of_each_provider_and_of_each_event():
    current = [log for log in LOGS if log.parent.name.partition("-")[0] == f"v{FORMAT_VERSION}"]
    assert {log.stem for log in current} >= set(PROVIDERS)
    seen = {type(record.event) for log in current for record in turnlog.replay(log).records()}
    assert set(Event.__subclasses__()) - seen == {turnlog.events.UnknownEvent}
