"""`turnlog explore`: search simulated calls for broken invariants."""

import functools
import json
import os
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click

from turnlog.simulation.explore.search import MOST_FAILURES, Failure, Tally, explore
from turnlog.simulation.findings.registry import CATALOGUE
from turnlog.simulation.invariants import EXEMPTIONS
from turnlog.simulation.providers import PROVIDERS

_BATCH = 50
_SHARES = {
    "inferred": "are inferred",
    "without_their_answer": "hold none of their true answer",
    "with_others_words": "hold another's words",
}


@click.command("explore")
@click.option("--provider", type=click.Choice(list(PROVIDERS)), default="openai")
@click.option("--runs", type=click.IntRange(min=1), default=500, show_default=True)
@click.option("--seed", type=int, default=0, show_default=True)
@click.option("--jobs", type=click.IntRange(min=1), default=os.cpu_count() or 1, help="Processes. [default: all cores]")
@click.option("--save", type=click.Path(file_okay=False, path_type=Path), default="turnlog-failures", show_default=True)
@click.option("--typed", is_flag=True, help="No faults and no speech: only typed inputs, which overlap.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(provider: str, runs: int, seed: int, jobs: int, save: Path, typed: bool, as_json: bool) -> None:
    """Play random calls, with faults, and check every invariant. A failure is shrunk, and saved with its log."""
    tally, began = Tally(), time.monotonic()
    with click.progressbar(length=runs, label=provider, file=sys.stderr, hidden=not sys.stderr.isatty()) as progress:
        for part in _batches(provider, seed, runs, jobs, typed):
            tally.add(part)
            progress.update(part.runs)
            if len(tally.failures) >= MOST_FAILURES:
                break
    seconds = time.monotonic() - began
    violations = [_saved(failure, save, provider) for failure in tally.failures]
    triggers = {finding.id: tally.triggers[finding.id] for finding in CATALOGUE if provider in finding.providers}
    exemptions = {name: tally.exemptions[name] for name in EXEMPTIONS}
    accuracy = {name: tally.accuracy[name] for name in ("replies", *_SHARES)}
    if as_json:
        counts = {"faults": dict(sorted(tally.faults.items())), "triggers": triggers, "exemptions": exemptions}
        counts["accuracy"] = accuracy
        click.echo(json.dumps({"runs": tally.runs, "steps": tally.steps, "violations": violations, **counts}))
    else:
        click.echo(f"{provider}: {tally.runs} runs, {tally.steps} steps, {tally.steps / seconds:.0f} steps a second")
        _print_counts("Faults", sorted(tally.faults.items()))
        _print_counts("Triggers", triggers.items())
        _print_counts("Exemptions", (+Counter(exemptions)).items())
        click.echo(f"Of {(replies := accuracy['replies'])} replies to typed inputs,")
        for name, meaning in _SHARES.items():
            click.echo(f"  {accuracy[name] / (replies or 1):6.1%} {meaning} ({accuracy[name]})")
        for violation in violations:
            click.echo("\n{code} (run {run}): {detail}\n\n{script}\n\nIts log is {log}".format(**violation))
        click.echo(f"{len(violations) or 'No'} violation{'s' * (len(violations) != 1)}.")
    sys.exit(1 if violations else 0)


def _batches(provider: str, seed: int, runs: int, jobs: int, typed: bool) -> Iterator[Tally]:
    """In order, so that the result does not depend on the number of processes."""
    batches = [range(start, min(start + _BATCH, runs)) for start in range(0, runs, _BATCH)]
    play = functools.partial(explore, provider, seed, typed=typed)
    if min(jobs, len(batches)) == 1:
        yield from map(play, batches)
        return
    pool = ProcessPoolExecutor(min(jobs, len(batches)))
    try:
        yield from pool.map(play, batches)
    finally:
        pool.shutdown(cancel_futures=True)


def _saved(failure: Failure, folder: Path, provider: str) -> dict[str, str]:
    folder.mkdir(parents=True, exist_ok=True)
    script, log = (folder / f"{provider}-{failure.seed}.{ending}" for ending in ("py", "jsonl"))
    script.write_text(f"import turnlog\nfrom turnlog.simulation import Call\n\n{failure.script}\n", encoding="utf-8")
    log.write_bytes(failure.log)
    return {
        "code": failure.code,
        "detail": failure.detail,
        "run": failure.seed,
        "script": failure.script,
        "log": str(log),
    }


def _print_counts(title: str, counts: Iterable[tuple[str, int]]) -> None:
    listed = ", ".join(f"{name} {count}" for name, count in counts) or "none"
    click.echo(click.wrap_text(f"{title}: {listed}", subsequent_indent="  "))
