"""A real worker is killed with SIGKILL at each point of a call, and another process finishes the call."""

import json
import signal

import anyio
import pytest
from session.stores.worker import ORDERS, run_worker

import turnlog
from turnlog.simulation.autopilot import Script
from turnlog.simulation.serve import serve
from turnlog.stores import open_store

pytestmark = pytest.mark.anyio

IN_TOOLS = ["before charge", "after charge", "before reserve", "after reserve"]


def lines_of(path):
    return path.read_bytes().splitlines() if path.exists() else []


async def kill_and_resume(served, log, folder, point):
    folder.mkdir()
    assert await run_worker(served.model, served.url, log, folder, point) == -signal.SIGKILL
    confirmed = lines_of(folder / "confirmed")
    before = turnlog.replay(log)
    kinds = [record.event.type for record in before.records()]
    ran_before = [json.loads(line) for line in lines_of(folder / "effects")]
    started = {r.event.call_id for r in before.records() if r.event.type == "tool.started"}
    assert {id for _, id in ran_before} <= started, "a tool ran before its start was stored"

    assert await run_worker(None, served.url, log, folder) == 0
    after = turnlog.replay(log)
    assert list(open_store(log).read(1))[: len(confirmed)] == confirmed
    assert after.history[: len(before.history)] == before.history
    assert repr((after.history, after.usage)) == (folder / "state").read_text()
    assert [entry.text for entry in after.history if entry.kind == "user"] == ORDERS
    assert (after.pending, after.owed) == ((), ())

    effects = [json.loads(line) for line in lines_of(folder / "effects")]
    charges, reservations = ([id for name, id in effects if name == tool] for tool in ("charge", "reserve"))
    charge, reservation = [entry for entry in after.history if entry.kind == "tool_result"]
    if kinds.count("tool.started") == 1 and "tool.finished" not in kinds:
        assert (charge.status, effects[: len(ran_before)]) == ("unknown", ran_before)
        assert len(charges) == len(ran_before) <= 1
    else:
        assert (charge.status, charges) == ("ok", [charge.call_id])
    assert reservation.status == "ok"
    # A kill at a record can also fall there, since the tool runs while the records behind its start are stored.
    result_was_lost = ["reserve", reservation.call_id] in ran_before and kinds.count("tool.finished") < 2
    assert reservations == [reservation.call_id] * (1 + result_was_lost)
    assert result_was_lost or point != "after reserve"
    answers = [entry.text for entry in after.history if entry.kind == "assistant" and entry.status == "completed"]
    assert sum("reserve done" in answer for answer in answers) == 1
    assert sum(("may or may not" if charge.status == "unknown" else "charge done") in a for a in answers) == 1


@pytest.mark.parametrize("kind", ["file", "redis"])
async def test_a_killed_worker_s_call_is_finished_by_another(new_log, tmp_path, kind):
    async with serve("openai", script=Script(words_per_piece=100)) as served:
        whole = new_log(kind)
        assert await run_worker(served.model, served.url, whole, tmp_path) == 0
        kinds = [record.event.type for record in turnlog.replay(whole).records()]
        assert kinds.count("tool.finished") == 2
        at_once = anyio.Semaphore(16)

        async def check(point):
            async with at_once:
                try:
                    await kill_and_resume(served, new_log(kind), tmp_path / str(point), point)
                except Exception as error:
                    error.add_note(f"killed at {point}: {kinds[point] if isinstance(point, int) else 'in a tool'}")
                    raise

        async with anyio.create_task_group() as group:
            for point in [*range(len(kinds)), *IN_TOOLS]:
                group.start_soon(check, point)
