"""`turnlog import`."""

from contextlib import closing

import click

from turnlog._capture.importing import import_capture
from turnlog.cli.commands import file_or_stdin
from turnlog.cli.commands.report import one_line
from turnlog.stores import open_store


@click.command()
@click.argument("capture", type=file_or_stdin)
@click.option("-o", "--output", required=True, metavar="LOG", help="A file or a redis:// URL. It must not exist.")
@click.option("--provider", metavar="NAME[:MODEL]", help="Whose frames they are, if no header says so.")
def command(capture: str, output: str, provider: str | None) -> None:
    """Turn CAPTURE into a log. It holds any client's wire frames, or is a log written with record="frames"."""
    target = open_store(output)
    with closing(open_store(capture)) as source:
        count = import_capture(source, target, provider)
    click.echo(one_line(f"Wrote {count} records to {target}."))
