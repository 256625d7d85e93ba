"""The mutation tool tells each outcome from the others, and leaves the checkout alone."""

import subprocess
import sys

import pytest
from support import ROOT

# Only for as long as it is needed, since the checkout's `session/` would hide that of the tests.
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT)
    from tools.mutants.bench import ENOUGH_CALLS, Bench, reaching
    from tools.mutants.edits import Mutant, every_mutant, mutants_of, shuffled


@pytest.fixture(autouse=True, scope="module")
def forks_find_the_tool():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT)
        yield


SOURCE = '''\
LIMIT: Literal[3] = 3


def admit(self, size: int = 0) -> Literal["yes"]:
    """Words."""
    if size > LIMIT and not self.é:
        self.refuse("Too big.")
'''
PROBE = """
from turnlog.projections import usage

def test_probe():
    usage.Bills()
    assert not hasattr(usage, "marked")
"""


def test_each_edit_changes_one_thing_and_no_type_or_message():
    mutants = list(mutants_of("core/x.py", SOURCE))
    assert {mutant.after.strip() for mutant in mutants} == {
        "LIMIT: Literal[3] = 6",
        'def admit(self, size: int = 1) -> Literal["yes"]:',
        "if True:",
        "if False:",
        "if (size > LIMIT or not self.é):",
        "if (size > LIMIT):",
        "if (not self.é):",
        "if (size <= LIMIT) and not self.é:",
        "if (size >= LIMIT) and not self.é:",
        "if size > LIMIT and (self.é):",
        "pass",
    }
    assert {mutant.line: mutant.statement for mutant in mutants} == {1: None, 4: None, 6: range(6, 7), 7: range(7, 8)}


def test_a_sample_is_seeded_and_survives_edits_elsewhere():
    mutants = list(every_mutant(ROOT))
    first, again, other = ([mutant.id for mutant in shuffled(mutants, seed)[:300]] for seed in (1, 1, 2))
    assert first == again
    assert len({*first} & {*other}) < 30
    here, moved = ([mutant.id for mutant in mutants_of("core/x.py", top + SOURCE)] for top in ("", "import os\n"))
    assert here == moved


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    bench = Bench(ROOT, tmp_path_factory.mktemp("mutants"))
    (bench.checkout / "tests" / "test_probe.py").write_text(PROBE)
    return bench


@pytest.mark.parametrize(
    ("added", "calls", "outcome"),
    [
        ("raise SystemError", ENOUGH_CALLS, "invalid"),
        ("Bills._handlers = {}", ENOUGH_CALLS, "exploration"),
        ("marked = True", 1, "tests"),
        ("harmless = True", ENOUGH_CALLS - 1, "survived"),
        ("harmless = True", ENOUGH_CALLS, "unchanged"),
    ],
)
def test_a_verdict(bench, added, calls, outcome):
    file = "projections/usage.py"
    source = (ROOT / file).read_text()
    mutant = Mutant("id", file, len(source.split("\n")), "", added, None)
    explored = reaching(mutant, bench.survey("openai", ENOUGH_CALLS))
    tests = reaching(mutant, bench.survey("tests/test_probe.py", 0))

    assert bench.try_out(mutant, explored[:calls], lambda: tests).outcome == outcome
    assert [(folder / file).read_text() for folder in (ROOT, bench.site / "turnlog")] == [source, source]


def test_a_mutant_that_passes_every_check_with_other_outputs_survives(bench):
    file = "core/log/records.py"
    spaced = "header_line = lambda *facts, real=header_line: real(*facts) + b' '"
    mutant = Mutant("id", file, len((ROOT / file).read_text().split("\n")), "", spaced, None)
    verdict = bench.try_out(mutant, reaching(mutant, bench.survey("openai", ENOUGH_CALLS)), list)
    assert (verdict.outcome, verdict.how) == ("survived", "20 of 20 calls differ, 0 tests pass")


def test_a_function_that_runs_only_on_import_meets_the_calls(bench):
    mutant = next(each for each in every_mutant(ROOT) if "handler.kinds = kinds" in each.before)
    assert mutant.statement
    assert len(reaching(mutant, bench.survey("openai", ENOUGH_CALLS))) == ENOUGH_CALLS


def test_a_mutants_processes_reach_only_this_machine(bench):
    """The events are raised by hand, so that nothing is dialled even if the guard is broken."""
    code = (
        "import sys; sys.audit('socket.connect', None, ('127.0.0.1', 80)); print('local', flush=True);"
        "sys.audit('socket.getaddrinfo', 'provider.invalid', 443, 0, 0, 0)"
    )
    ran = subprocess.run([sys.executable, "-c", code], env={"PYTHONPATH": bench.site}, capture_output=True, text=True)
    assert ran.stdout == "local\n"
    assert "may reach only this machine, not provider.invalid" in ran.stderr
