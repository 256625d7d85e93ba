"""`turnlog drift`"""

import dataclasses
import json
import os
from pathlib import Path

import click

from turnlog.projections.exports import printable
from turnlog.simulation.drift.check import Report, Row, compare
from turnlog.simulation.drift.live import compare_live


@click.command("drift")
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--live", is_flag=True, help="First record into DIR a short, billed call with each provider that has a key."
)
@click.option("--notes", is_flag=True, help="List the differences that are not critical too.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.pass_context
def command(context: click.Context, folder: Path, live: bool, notes: bool, as_json: bool) -> None:
    """Compare the simulated providers with the captures in DIR, the vendors' SDKs and the adapters.

    Exits 1 if a difference is critical, or if there was nothing to compare.
    """
    report = compare_live(folder, os.environ) if live else compare(folder)
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(report)))
    else:
        for line in _lines(report, notes):
            click.echo(printable(line))
    context.exit(1 if report.critical else 0)


def _lines(report: Report, notes: bool) -> list[str]:
    counts = f"{len(report.critical)} critical, {len(report.skipped)} skipped, {len(report.notes)} notes"
    return [
        *(_line("note", row) for row in report.notes if notes),
        *(f"skipped   {skip.source}: {skip.reason}" for skip in report.skipped),
        *(_line("CRITICAL", row) for row in report.critical),
        f"Captures compared: {report.compared}. {counts}{' (--notes lists them)' * bool(report.notes and not notes)}.",
    ]


def _line(level: str, row: Row) -> str:
    others = f" and {len(row.captures) - 1} more" if len(row.captures) > 1 else ""
    where = f" ({row.captures[0]}{others})" if row.captures else ""
    return f"{level:<9} {row.provider}: {row.subject}: {row.detail}{where}"
