"""`turnlog findings`"""

import json
from collections.abc import Iterator, Mapping, Sequence

import click

from turnlog.projections.exports import printable
from turnlog.simulation.findings.finding import ALL, Finding
from turnlog.simulation.findings.registry import CATALOGUE, EXPLORED, GROUPS

Failures = Mapping[str, Sequence[str]]  # by finding id


@click.command("findings")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--markdown", is_flag=True, help="Run nothing, and print what each finding is and what rules it out.")
@click.pass_context
def command(context: click.Context, as_json: bool, markdown: bool) -> None:
    """Run the scenarios of every known race against the simulated providers. Exits 1 if one fails."""
    if as_json and markdown:
        raise click.UsageError("Give --json or --markdown, not both.")
    if markdown:
        click.echo("\n".join(_markdown()).strip())
        return
    failures = {finding.id: finding.failures() for finding in (*CATALOGUE, *EXPLORED)}
    if as_json:
        groups = {"findings": CATALOGUE, "explored": EXPLORED}
        click.echo(json.dumps({key: [_row(f, failures[f.id]) for f in group] for key, group in groups.items()}))
    else:
        for line in _table(failures):
            click.echo(printable(line))
    context.exit(1 if any(failures.values()) else 0)


def _row(finding: Finding, failures: Sequence[str]) -> dict[str, object]:
    described = {name: getattr(finding, name) for name in ("id", "providers", "evidence", "happens", "mechanism")}
    return described | {
        "exemptions": finding.unless,
        "scenarios": len(finding.scenarios),
        "passed": not failures,
        "failures": failures,
    }


def _providers(finding: Finding) -> str:
    return "all" if finding.providers == ALL else ", ".join(finding.providers)


def _table(failures: Failures) -> Iterator[str]:
    columns = "  {:<15}{:<28}{:<10}{:>9}  {}".format
    yield columns("id", "providers", "evidence", "scenarios", "result")
    for title, group in GROUPS.items():
        yield title
        for finding in group:
            result = "FAILED" if failures[finding.id] else "passed"
            yield columns(finding.id, _providers(finding), finding.evidence, len(finding.scenarios), result)
            yield from (f"      {failure}" for failure in failures[finding.id])
    yield ""
    for group, source in ((CATALOGUE, "pydantic-ai's catalogue"), (EXPLORED, "exploration")):
        if group:
            yield f"{sum(not failures[finding.id] for finding in group)} of {len(group)} findings from {source} passed."


def _markdown() -> Iterator[str]:
    for title, group in GROUPS.items():
        yield f"\n## {title}\n"
        columns = ["id", "providers", "evidence", "what happens", "what rules it out", "holds"]
        columns = columns[: -1 if group is EXPLORED else None]
        yield f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}"
        for finding in group:
            holds = "but for " + ", ".join(f"`{name}`" for name in finding.unless) if finding.unless else "outright"
            cells = (finding.id, _providers(finding), finding.evidence, finding.happens, finding.mechanism, holds)
            yield f"| {' | '.join(cells[: len(columns)])} |"
