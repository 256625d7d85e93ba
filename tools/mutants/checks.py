"""What runs in a process of its own, on one copy of the package: a survey of the checks, or a trial of a mutant.

A *check* is a finding's scenario, an explored call or a test. A *suite* is `findings`, a provider or a test file.
Nothing here imports turnlog until `_enter` has said which copy that is.
"""

import functools
import gc
import hashlib
import multiprocessing
import os
import resource
import runpy
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import coverage
import pytest

from tools.mutants.edits import FOLDERS

HANG_SECONDS = 10  # of CPU for a call, which takes a few hundredths; for a test, beyond ten times its usual time
_MEMORY_BYTES = 4 * 2**30  # a mutant may fill a list for ever
_PROCESSES = multiprocessing.get_context("forkserver")
_SLOW_IMPORTS = ["anyio", "websockets.asyncio.client", "hypothesis", "trio", "openai", "google.genai", "fastapi"]
_PROCESSES.set_forkserver_preload([__name__, *_SLOW_IMPORTS])


@dataclass(frozen=True)
class Check:
    """One that passes on the package as it is."""

    suite: str
    name: str
    seconds: float
    outputs: str = ""  # a digest of a simulated call's reports, and of all that its app, provider and store saw


@dataclass
class Survey:
    checks: dict[str, Check] = field(default_factory=dict)
    failing: list[str] = field(default_factory=list)
    ran: dict[tuple[str, int], list[str]] = field(default_factory=dict)  # the checks that run each line of each file


@dataclass
class Trial:
    caught_by: str = ""  # the suite
    how: str = ""
    differed: int = 0  # calls that passed, with other outputs


_answer: Callable[[object], None]


def apart(site: Path, function: Callable[..., Any], *arguments: object) -> Any:
    """Call a function of this module in a fork of a warm process, with the package in `site`. None if it dies."""
    ours, theirs = _PROCESSES.Pipe(duplex=False)
    process = _PROCESSES.Process(target=_enter, args=(theirs, site, function, arguments))
    process.start()
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with any server that a test had started
        process.join()


def _enter(pipe: Connection, site: Path, function: Callable[..., Any], arguments: tuple) -> None:
    global _answer
    _answer = pipe.send
    os.setsid()
    gc.freeze()
    assert "turnlog" not in sys.modules
    sys.path.insert(0, str(site))
    os.environ["PYTHONPATH"] = str(site)
    runpy.run_path(str(site / "sitecustomize.py"))
    _answer(function(*arguments))


def _covering() -> coverage.Coverage:
    folders = [f"{sys.path[0]}/turnlog/{folder}/*" for folder in FOLDERS]
    covering = coverage.Coverage(data_file=None, include=folders, config_file=False)
    covering.set_option("run:disable_warnings", ["no-data-collected"])
    covering.start()
    return covering


def _with_lines(survey: Survey, covering: coverage.Coverage) -> Survey:
    covering.stop()
    data = covering.get_data()
    for path in data.measured_files():
        for line, names in data.contexts_by_lineno(path).items():
            checks = [survey.checks[name].name for name in names if name in survey.checks]
            survey.ran[path.rpartition("/turnlog/")[2], line] = checks
    return survey


# Simulated calls


@functools.cache
def _scenarios() -> dict[str, Any]:
    from turnlog.simulation.findings.registry import CATALOGUE, EXPLORED

    scenarios = [(finding.id, each) for finding in (*CATALOGUE, *EXPLORED) for each in finding.scenarios]
    return {f"{id} {each} #{number}": each for number, (id, each) in enumerate(scenarios)}


def _play(suite: str, name: str) -> str:
    """Returns the digest of the outputs, and raises if the check fails."""
    from turnlog.simulation.explore.search import play_seed

    if suite == "findings":
        call = _scenarios()[name].play()
    elif (run := play_seed(suite, name)).error:
        raise run.error
    else:
        call = run.call
    app, session = call.app, call.session
    shown = [app.replies, [wait.reply for wait in app.waits], session.history, session.usage]
    shown.append(_reports(session))
    shown.append([(chunk.response_id, chunk.end_ms, chunk.clear) for chunk in app.chunks])
    parts = [repr(shown).encode(), *(chunk.data for chunk in app.chunks), *call.world.written, *session.log.read()]
    return hashlib.sha1(b"\n".join(parts)).hexdigest()


def _reports(session: Any) -> list[object]:
    """Exploration runs these too, so a mutant of theirs would otherwise seem to have changed nothing."""
    import turnlog
    from turnlog.projections import explain, retelling, silences, steering, summary

    records, fold = list(turnlog.replay(session.log).records()), silences.Silences()
    for record in summary.condensed(records):
        fold.add(record)
    figures = [summary.summarise(fold), fold.done, fold.timeline.done]
    exports = [turnlog.to_messages(session.history), turnlog.to_transcript(session.history)]
    return [*figures, *exports, explain.explain(records), steering.controls(records), retelling.retell(records)]


def survey_calls(suite: str, runs: int) -> Survey:
    survey, covering = Survey(), _covering()
    _import_all()
    for name in _scenarios() if suite == "findings" else (f"mutants.{number}" for number in range(runs)):
        covering.switch_context(name)
        try:
            survey.checks[name] = Check(suite, name, 0, _play(suite, name))
        except Exception:
            survey.failing.append(name)
    return _with_lines(survey, covering)


def _import_all() -> None:
    import logging
    import pkgutil

    logging.disable()  # tools raise on purpose
    for folder in FOLDERS:
        for module in pkgutil.walk_packages([f"{sys.path[0]}/turnlog/{folder}"], f"turnlog.{folder}."):
            __import__(module.name)
    _scenarios()


def try_calls(checks: list[Check]) -> Trial:
    """Stops at the first that fails."""
    trial, check = Trial(), Check("import", "", 0)
    resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    signal.signal(signal.SIGPROF, lambda *_: _answer(Trial(check.suite, f"{check.name} hangs")))
    try:
        signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
        _import_all()
        for check in checks:
            signal.setitimer(signal.ITIMER_PROF, HANG_SECONDS)
            trial.differed += _play(check.suite, check.name) != check.outputs
    except BaseException as error:
        return Trial(check.suite, f"{check.name}: {getattr(error, 'code', None) or type(error).__name__}")
    return trial


# Tests


def _pytest(checkout: Path, files: list[str], plugin: object, *options: str) -> int:
    os.chdir(checkout)
    # With a checkout on the path, its folder `session` would hide that of the tests.
    sys.path[:] = [place for place in sys.path if not Path(place, "tools/mutants").exists()]
    with open(os.devnull, "w") as nowhere:
        for stream in (1, 2):
            os.dup2(nowhere.fileno(), stream)
    return pytest.main([*files, "-p", "no:cacheprovider", "--tb=no", *options], [plugin])


def survey_tests(checkout: Path, file: str) -> Survey:
    survey, covering = Survey(), _covering()

    class Surveyor:
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_protocol(self, item: pytest.Item) -> Iterator[None]:
            covering.switch_context(item.nodeid)
            began = time.monotonic()
            result = yield
            if item.nodeid not in survey.failing:
                survey.checks[item.nodeid] = Check(file, item.nodeid, time.monotonic() - began)
            return result

        def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
            survey.failing += [report.nodeid] * report.failed

        pytest_collectreport = pytest_runtest_logreport

    _pytest(checkout, [file], Surveyor())
    return _with_lines(survey, covering)


def try_tests(checkout: Path, checks: list[Check]) -> Trial:
    """In their order, up to the first that fails twice: once may be the machine's load."""
    trial, by_name = Trial(), {check.name: check for check in checks}

    class Trier:
        def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
            found = {item.nodeid: item for item in items}
            items[:] = [found[name] for name in by_name if name in found]

        def pytest_runtest_logstart(self, nodeid: str) -> None:
            signal.signal(signal.SIGALRM, lambda *_: _answer(Trial("tests", f"{nodeid} hangs")))
            signal.setitimer(signal.ITIMER_REAL, HANG_SECONDS + 10 * by_name[nodeid].seconds)

        def pytest_runtest_logreport(self, report: pytest.TestReport | pytest.CollectReport) -> None:
            if report.failed:
                trial.caught_by, trial.how = "tests", report.nodeid

        pytest_collectreport = pytest_runtest_logreport

    _pytest(checkout, sorted({check.suite for check in checks}), Trier(), "--exitfirst", "--reruns=1")
    return trial
