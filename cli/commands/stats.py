"""`turnlog stats`: many calls summed up, and the worst of them."""

import io
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, redirect_stdout
from importlib import resources
from pathlib import Path
from string import Template
from urllib.parse import quote

import click

from turnlog.cli import complain
from turnlog.cli.commands import stats_report as report
from turnlog.cli.commands.stats_cache import Cache
from turnlog.cli.commands.stats_reading import Fleet, read
from turnlog.cli.commands.stats_totals import Totals, row
from turnlog.core.errors import TurnlogError, UsageError
from turnlog.core.log.values import Json

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@click.command("stats")
@click.argument("where", nargs=-1, required=True)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--sql", metavar="QUERY", help="Print what this gives, on the tables calls, turns and tools.")
@click.option("--parquet", type=click.Path(file_okay=False, path_type=Path), help="Write those tables to this folder.")
@click.option("-o", "--output", "page", type=click.Path(dir_okay=False, path_type=Path), help="Write an HTML page.")
@click.option("--worst", type=click.IntRange(1), default=10, show_default=True, help="How many calls to list.")
@click.option("--jobs", type=click.IntRange(1), default=_CORES, help="Processes.  [default: all cores]")
@click.option("--cache/--no-cache", default=True, help="Whether to remember the figures of each log.")
def command(
    where: tuple[str, ...],
    as_json: bool,
    sql: str | None,
    parquet: Path | None,
    page: Path | None,
    worst: int,
    jobs: int,
    cache: bool,
) -> None:
    """Sum up the logs in each WHERE, a folder or a redis:// URL, and list the calls with the longest silences."""
    with ExitStack() as stack:
        tables = None
        if sql is not None or parquet:
            from turnlog.cli.commands.stats_tables import Tables  # needs the extra

            tables = Tables(stack, sql)
        fleet, totals = Fleet(where), Totals(worst)
        _prepare(parquet, page)
        with (
            Cache(fleet.identity if cache else None) as known,
            closing(read(fleet, known, jobs)) as readings,
            click.progressbar(
                readings, fleet.size, "Reading", hidden=not sys.stderr.isatty(), show_pos=True, file=sys.stderr
            ) as progress,
        ):
            for reading in progress:
                totals.add(reading)
                if tables and reading.summary:
                    tables.add(row(reading.log, reading.summary))
        for warning in totals.warnings:
            complain(warning)
        figures = totals.figures()
        if tables and parquet:
            tables.write_parquet(parquet)
        if page:
            _write_page(page, figures, totals)
        if as_json:
            click.echo(json.dumps(figures | ({"rows": tables.objects(sql)} if tables and sql else {})))
        elif tables and sql:
            for rows in tables.texts(sql):
                click.echo("\n".join(report.aligned(rows)))
        else:
            click.echo("\n".join(report.describe(figures)))


def _prepare(parquet: Path | None, page: Path | None) -> None:
    """What cannot be written is refused before the logs are read."""
    if page:
        from turnlog.cli.commands import view

        view._check_target(page)
        if not page.parent.is_dir():
            raise UsageError(f"Cannot write {page}: there is no folder {page.parent}.")
    if parquet:
        parquet.mkdir(parents=True, exist_ok=True)


def _write_page(page: Path, figures: Json, totals: Totals) -> None:
    from turnlog.cli.commands import view
    from turnlog.cli.viewer.stats import body

    links = list(_write_calls(page.with_name(f"{page.stem}-calls"), totals))
    files = resources.files("turnlog.cli.viewer")
    colours = re.findall(r"^:root {.*?}", files.joinpath("view.css").read_text("utf-8"), re.DOTALL | re.MULTILINE)
    style = "\n".join([*colours, files.joinpath("stats.css").read_text("utf-8")])
    template = Template(files.joinpath("stats.html").read_text("utf-8"))
    text = template.substitute(
        style=style, style_hash=view._hash(style), body="\n".join(body(figures, totals.all, links))
    )
    view._write_privately(page, [text.encode()])


def _write_calls(folder: Path, totals: Totals) -> Iterator[str | None]:
    """Yields each page's address. Those of an earlier run go, since they hold calls that may have been deleted."""
    from turnlog.cli.commands import view

    folder.mkdir(0o700, exist_ok=True)
    for earlier in folder.iterdir():
        if re.fullmatch(r"worst-\d+\.html", earlier.name):
            view._check_target(earlier)
            earlier.unlink()
    for rank, (log, _) in enumerate(totals.worst, 1):
        page = folder / f"worst-{rank}.html"
        try:
            with redirect_stdout(io.StringIO()):
                click.get_current_context().invoke(view.command, log=log.location, output=page)
        except TurnlogError as error:
            complain(f"warning: {log.name} has no page: {error}")
        yield f"{quote(os.fsencode(folder.name))}/{page.name}" if page.exists() else None
