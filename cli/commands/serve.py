"""`turnlog serve`."""

import asyncio

import click

from turnlog.simulation.providers import PROVIDERS
from turnlog.simulation.serve import serve


@click.command()
@click.option("--provider", type=click.Choice(list(PROVIDERS)), default="openai", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="By default, a free one.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
def command(provider: str, port: int, host: str) -> None:
    """Serve a simulated provider until interrupted. The first line printed is its URL."""
    try:
        asyncio.run(_serve(provider, host, port))
    except UnicodeError:
        raise click.BadParameter("it is not a host name", param_hint="--host") from None


async def _serve(provider: str, host: str, port: int) -> None:
    async with serve(provider, host=host, port=port) as served:
        click.echo(served.url)
        click.echo("This is a simulation, whose token counts are made up.", err=True)
        click.echo(f"Connect as {served.model} with any key. Ctrl-C stops it.", err=True)
        await asyncio.Event().wait()
