"""`python -m tools.mutants`"""

import functools
import itertools
import os
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

from tools.mutants.bench import Bench, Verdict, in_turn, reaching
from tools.mutants.checks import Check, Survey
from tools.mutants.edits import FOLDERS, Mutant, every_mutant, shuffled

ROOT = Path(__file__).parents[2]
PROVIDERS = ("openai", "gemini", "gpt-live", "xai", "azure")
# These run findings and exploration again, or plant defects of their own, or test no part of the package.
_LEFT_OUT = ("tests/simulation/explore/", "tests/simulation/servers/", "tests/tools/")
_LEFT_OUT += ("tests/simulation/test_defects.py", "tests/simulation/test_findings.py")


@click.command(context_settings={"show_default": True})
@click.option("--count", type=click.IntRange(1), default=300, help="Mutants, not counting those that fail to import.")
@click.option("--seed", default=1, help="Picks the sample.")
@click.option("--only", multiple=True, metavar="ID", help="Try this mutant in place of a sample. May be repeated.")
@click.option("--pool", type=click.IntRange(1), default=500, help="Explored calls on each provider, to pick from.")
@click.option("--runs", type=click.IntRange(1), default=300, help="The most of them that one mutant is given.")
@click.option("--tests", "patterns", multiple=True, default=["tests/**/test_*.py"], help="Test files. May be repeated.")
@click.option("--test-seconds", type=click.FloatRange(0), default=30, help="Of tests for one mutant, quickest first.")
@click.option("--jobs", type=click.IntRange(1), default=os.cpu_count() or 1, help="Processes.")
@click.option("--keep", type=click.Path(path_type=Path), default=ROOT / ".mutants", help="Where progress is saved.")
def main(
    count: int,
    seed: int,
    only: tuple[str, ...],
    pool: int,
    runs: int,
    patterns: tuple[str, ...],
    test_seconds: float,
    jobs: int,
    keep: Path,
) -> None:
    """Try random one-line mutants on the findings, then on exploration, then on the tests. Run again, it resumes."""
    os.environ["PYTHONHASHSEED"] = "0"  # for the forks, whose outputs are compared with those of an earlier day
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and tests of Ctrl-C hang
    bench = Bench(ROOT, keep)
    mutants = list(every_mutant(bench.checkout))
    if unknown := {*only} - {mutant.id for mutant in mutants}:
        raise click.UsageError(f"There is no mutant {min(unknown)}. Has its line changed?")
    sample = iter([mutant for mutant in mutants if mutant.id in only] or shuffled(mutants, seed))
    found = {str(path.relative_to(bench.checkout)) for pattern in patterns for path in bench.checkout.glob(pattern)}
    files = tuple(sorted(file for file in found if test_seconds and not file.startswith(_LEFT_OUT)))
    if test_seconds and not files:
        raise click.UsageError("--tests matches no test file. To run none, give --test-seconds 0.")
    one_at_a_time = threading.Lock()

    def survey(suite: str) -> Survey:
        surveyed = bench.survey(suite, pool)
        failing = (
            f", and {len(surveyed.failing)} that fail with no mutant, such as {surveyed.failing[0]}"
            if surveyed.failing
            else ""
        )
        click.echo(f"{suite}: {len(surveyed.checks)} checks{failing}", err=True)
        return surveyed

    @functools.cache
    def surveys(*suites: str) -> list[Survey]:
        with ThreadPoolExecutor(jobs) as surveyors:
            return list(surveyors.map(survey, suites))

    def reached_by(mutant: Mutant, *suites: str) -> list[list[Check]]:
        with one_at_a_time:
            return [reaching(mutant, each) for each in surveys(*suites)]

    def tests_for(mutant: Mutant) -> list[Check]:
        tests = sorted(itertools.chain(*reached_by(mutant, *files)), key=lambda test: test.seconds)
        spent = itertools.accumulate(test.seconds for test in tests)
        return [test for test, seconds in zip(tests, spent, strict=True) if seconds <= test_seconds]

    def try_out(mutant: Mutant) -> Verdict:
        findings, *explored = reached_by(mutant, "findings", *PROVIDERS)
        # A provider that only fails over to the mutant's has few calls that reach it, and so takes few turns.
        calls = findings + list(in_turn(explored))[:runs]
        return bench.try_out(mutant, calls, lambda: tests_for(mutant))

    def verdict_on(mutant: Mutant) -> Verdict:
        return bench.remembered((mutant.id, pool, runs, files, test_seconds), lambda: try_out(mutant))

    verdicts: dict[Mutant, Verdict] = {}
    workers = ThreadPoolExecutor(jobs)
    try:
        while batch := list(itertools.islice(sample, count - len(verdicts))):
            for mutant, verdict in zip(batch, workers.map(verdict_on, batch), strict=True):
                verdicts |= {} if verdict.outcome == "invalid" else {mutant: verdict}
                click.echo(f"{len(verdicts):>3} {verdict.outcome:<11} {mutant}\n      {verdict.how}")
    finally:
        workers.shutdown(cancel_futures=True)
    report(verdicts)


def report(verdicts: dict[Mutant, Verdict]) -> None:
    outcomes = ("findings", "exploration", "tests", "survived", "unchanged")
    click.echo("\n" + " " * 12 + "".join(f"{outcome:>12}" for outcome in outcomes))
    for folder in (*FOLDERS, ""):
        counts = Counter(verdict.outcome for mutant, verdict in verdicts.items() if mutant.file.startswith(folder))
        click.echo(f"{folder or 'all':<12}" + "".join(f"{counts[outcome]:>12}" for outcome in outcomes))
    simulated = counts["findings"] + counts["exploration"]
    for total, which in ((len(verdicts) - counts["unchanged"], "that change behaviour"), (len(verdicts), "in all")):
        alone, with_tests = (caught / (total or 1) for caught in (simulated, simulated + counts["tests"]))
        click.echo(
            f"Of {total} {which}, findings and exploration catch {alone:.1%}, and with the tests {with_tests:.1%}."
        )


if __name__ == "__main__":
    main()
