"""`turnlog demo`: a real session and a real socket, with a simulated provider and a scripted caller."""

import asyncio
import itertools
import os
import shlex
from contextlib import closing

import click

import turnlog
from turnlog.cli.commands.microphone import Microphone
from turnlog.cli.commands.replay import describe
from turnlog.cli.commands.report import one_line
from turnlog.core.log.store import Store
from turnlog.simulation.autopilot import Script
from turnlog.simulation.providers import PROVIDERS
from turnlog.simulation.serve import Served, serve
from turnlog.simulation.servers import sound
from turnlog.stores import open_store

SPEECH = ["Weather in Oslo?", "Need a coat?"]
REPLIES = {
    "sunny": "It is twelve degrees and sunny in Oslo.",
    "sights": "Start at the opera house and walk up onto its roof, then follow the harbour to the old fortress, "
    "and take a ferry out to the museums before the sun goes down.",
    "coat": "A light one will do.",
    "thanks": "You are welcome. Have a good trip.",
}
TURN_MS = 400
BARGE_IN_MS = 800  # into the reply
# GPT-Live's replies end on silence. The simulated voice never pauses, so the demo need not wait long.
PROFILES = {"gpt-live": {"quiet_ms": 600}}


@click.command()
@click.option("--provider", type=click.Choice(list(PROVIDERS)), default="openai", show_default=True)
@click.option("--log", metavar="LOG", help="A file or a redis:// URL. By default, a new turnlog-demo-*.jsonl here.")
def command(provider: str, log: str | None) -> None:
    """Play a call against a simulated provider: a spoken turn, a tool round, a barge-in and a dropped socket."""
    names = (f"turnlog-demo-{provider}-{number}.jsonl" for number in itertools.count(1))
    with closing(open_store(log or next(name for name in names if not os.path.lexists(name)))) as store:
        asyncio.run(_call(provider, store))
        click.echo()
        for line in describe(turnlog.replay(store)):
            click.echo(line)
    click.echo("\nThe provider was simulated, and its token counts are made up. To see what each reply waited on:")
    click.echo(one_line(f"  turnlog replay {shlex.quote(str(store))} --explain"))


async def get_weather(city: str) -> dict[str, object]:
    """Current weather in a city."""
    await asyncio.sleep(0.15)
    return {"city": city, "celsius": 12, "sky": "sunny"}


async def _call(provider: str, log: Store) -> None:
    async with (
        serve(provider, script=Script(SPEECH, REPLIES, words_per_piece=2)) as served,
        turnlog.connect(
            served.model,
            url=served.url,
            api_key="simulated",
            tools=[get_weather],
            log=log,
            reply_timeout=10,
            profile=PROFILES.get(provider),
        ) as session,
        Microphone(session) as microphone,
    ):
        click.echo(f"Calling a simulated {provider} at {served.url}. No key is used, and nothing leaves this machine.")
        await _play(session, microphone, served)


async def _play(session: turnlog.Session, microphone: Microphone, served: Served) -> None:
    voice = sound.hum(TURN_MS, session.input_format.encoding, session.input_format.rate)

    click.echo("  1. The caller asks aloud, and the model calls a tool.")
    replies = session.replies()
    await microphone.play(voice)
    await anext(replies)
    await session.wait_for_playback()

    click.echo("  2. The caller talks over a long answer.")
    await session.send("Which sights should I see?")
    await _hear(session, BARGE_IN_MS)
    await microphone.play(voice)
    while session.owed:
        await session.wait_for_reply()
    await session.wait_for_playback()

    click.echo("  3. The socket drops in the middle of a reply.")
    await session.send("Thanks, that is all.")
    await _hear(session, 1)
    served.drop()
    await session.wait_for_reply()
    await session.wait_for_playback()


async def _hear(session: turnlog.Session, ms: int) -> None:
    async for chunk in session.audio():
        if chunk.end_ms >= ms:
            return
