import itertools
import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner
from msgspec import structs
from support import PROVIDERS

from turnlog.adapters.realtime import dialects
from turnlog.cli.commands.explore import command
from turnlog.simulation.explore import search
from turnlog.simulation.explore.machine import Run, choose_scene
from turnlog.simulation.explore.stateful import first_failure
from turnlog.simulation.world.call import Call


@pytest.mark.parametrize("provider", PROVIDERS)
def test_the_hypothesis_machine_finds_nothing(provider):
    failed = first_failure(lambda choose: Run(choose_scene(provider, choose)), runs=25, steps=40, seed=1)
    assert failed is None, failed.script()


def test_the_hypothesis_machine_finds_a_defect(monkeypatch):
    monkeypatch.setattr("turnlog.projections.usage.Bills._handlers", {})
    failed = first_failure(lambda choose: Run(choose_scene("openai", choose)), runs=25, steps=40, seed=1)
    assert failed.failure == "usage.total"


@pytest.mark.parametrize("provider", PROVIDERS)
def test_one_seed_gives_one_run_byte_for_byte(provider):
    def played(seed):
        run = search.play_seed(provider, seed)
        assert run.error is None
        return run.script(), list(run.call.session.log.read())

    first = [played(str(seed)) for seed in range(8)]
    assert first == [played(str(seed)) for seed in range(8)]
    assert len({script for script, _ in first}) == 8


def test_a_run_does_not_depend_on_the_order_of_sets():
    program = """
from turnlog.simulation.explore.search import play_seed
for provider in ("openai", "xai", "gemini", "gpt-live"):
    for number in range(12):
        print(*play_seed(provider, f"1.{number}").call.session.log.read(), sep="\\n")
"""
    environments = (os.environ | {"PYTHONHASHSEED": seed} for seed in "123")
    logs = {subprocess.check_output([sys.executable, "-P", "-c", program], env=each) for each in environments}
    assert len(logs) == 1


def test_the_result_does_not_depend_on_the_number_of_processes():
    one, two = (CliRunner().invoke(command, ["--runs", "60", "--jobs", jobs, "--json"]) for jobs in "12")
    assert (one.exit_code, one.stdout) == (0, two.stdout)
    report = json.loads(one.stdout)
    assert (report["runs"], report["violations"]) == (60, [])
    assert report["steps"] >= 30 * 60
    assert report["faults"]["drop"] and report["triggers"]["SIM-1"]


def test_a_violation_is_saved_as_a_script_with_its_log(tmp_path, monkeypatch):
    monkeypatch.setattr("turnlog.projections.usage.Bills._handlers", {})
    result = CliRunner().invoke(command, ["--runs", "5", "--save", str(tmp_path), "--json"])
    violation = json.loads(result.stdout)["violations"][0]
    assert (result.exit_code, violation["code"]) == (1, "usage.total")
    assert len(violation["script"].splitlines()) <= 4
    with pytest.raises(AssertionError, match=r"usage\.total"):
        exec((tmp_path / f"openai-{violation['run']}.py").read_text(), {})
    assert (tmp_path / f"openai-{violation['run']}.jsonl").read_text().startswith('{"format":"turnlog"')


def reach_a_running_tool(call):
    while not call.server.generating:
        call.server.proceed() or call.advance(0.1)
    call.provider.call()


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(PROVIDERS, 2)))
def test_a_call_survives_rollover_failover_and_a_crash(first, second, monkeypatch):
    monkeypatch.setattr(dialects, "_XAI", structs.replace(dialects._XAI, lifetime_seconds=60))  # xAI announces none
    with Call([first, second], variants={first: {"lifetime": 60}}) as call:
        call.send()
        call.heal()
        call.advance(59)
        assert [r.event.reason for r in call.app.records if r.event.type == "connection.dropped"] == ["rollover"]
        question = call.send()
        reach_a_running_tool(call)
        call.fail_over()
        call.advance(1)
        assert call.session.model == call.models[1]
        call.tool_returns()
        call.heal()
        assert (question.reply.status, len(question.reply.tool_calls)) == ("answered", 1)
        last = call.send()
        reach_a_running_tool(call)
        call.crash()
        call.heal()
        assert last.reply.status == "answered"
        assert [entry.status for entry in call.session.history if entry.kind == "tool_result"] == ["ok", "unknown"]
        assert len(call.app.runs) == 2
        assert len(call.session.usage.by_model) >= 2
