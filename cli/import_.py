"""`turnlog import`."""

from contextlib import closing

import click

from turnlog._import import import_capture
from turnlog.cli.report import one_line
from turnlog.stores import open_store


@click.command()
@click.argument("capture")
@click.option("-o", "--output", required=True, metavar="LOG", help="A file or a redis:// URL. It must not exist.")
def command(capture: str, output: str) -> None:
    """Turn CAPTURE into a log. It holds any client's wire frames, or is a log written with record="frames"."""
    target = open_store(output)
    with closing(open_store(capture)) as source:
        count = import_capture(source, target)
    click.echo(one_line(f"Wrote {count} records to {target}."))
