"""`turnlog chat`."""

import array
import asyncio
import sys
import wave
from collections.abc import AsyncIterator
from contextlib import ExitStack, suppress

import click

import turnlog
from turnlog._transport.threads import in_daemon_thread
from turnlog.cli import complain
from turnlog.cli.commands.microphone import Microphone
from turnlog.cli.commands.report import usage
from turnlog.core import limits
from turnlog.projections.exports import printable

TRAILING_SECONDS = 2  # of silence after a file, for voice detection to end the turn
_FAILURES = ("failed", "refused", "lost", "timed_out")


@click.command()
@click.argument("model")
@click.option("--instructions", help="The system prompt.")
@click.option("--url", help="Replaces the provider's endpoint, as for `turnlog serve`.")
@click.option("--log", metavar="LOG", help="Keep the call in this file or redis:// URL.")
@click.option("--wav-in", metavar="FILE", help="Say this 16-bit WAV file first.")
@click.option("--wav-out", metavar="FILE", help="Write the model's speech to this WAV file.")
def command(
    model: str, instructions: str | None, url: str | None, log: str | None, wav_in: str | None, wav_out: str | None
) -> None:
    """Send each line of standard input to MODEL, such as openai:gpt-realtime-2.1, and print the replies.

    The key comes from the provider's usual environment variable. Ctrl-D ends the call.
    """
    speech, format = _read_wav(wav_in) if wav_in else (b"", turnlog.AudioFormat())

    async def call() -> bool:
        async with turnlog.connect(model, instructions=instructions, url=url, log=log, audio_format=format) as session:
            all_went_well = await _chat(session, speech, wav_out)
        click.echo(f"Usage: {usage(session.usage)}", err=True)
        return all_went_well

    if not asyncio.run(call()):
        raise click.exceptions.Exit(1)


async def _chat(session: turnlog.Session, speech: bytes, wav_out: str | None) -> bool:
    with ExitStack() as files:
        printing = asyncio.create_task(_print_replies(session.replies()))
        tasks: list[asyncio.Task[object]] = [printing]
        if wav_out:
            recording = files.enter_context(wave.open(files.enter_context(open(wav_out, "wb")), "wb"))
            recording.setparams((1, 2, session.output_format.rate, 0, "NONE", ""))
            tasks.append(asyncio.create_task(_record(session.audio(), recording)))
        tasks.append(talking := asyncio.create_task(_talk(session, speech)))
        try:
            # The session can also end while the prompt is waiting for a line.
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            talking.cancel()
            await session.close()
            outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return printing.result()


async def _print_replies(replies: AsyncIterator[turnlog.Reply]) -> bool:
    all_went_well = True
    async for reply in replies:
        if reply.text:
            click.echo(printable(reply.text))
        if reply.status not in ("answered", "closed"):
            complain(f"reply {reply.status}: {reply.error}" if reply.error else f"reply {reply.status}")
        all_went_well &= reply.status not in _FAILURES
    return all_went_well


async def _record(audio: AsyncIterator[turnlog.AudioChunk], recording: wave.Wave_write) -> None:
    async for chunk in audio:
        recording.writeframesraw(chunk.data)


async def _talk(session: turnlog.Session, speech: bytes) -> None:
    if speech:
        async with Microphone(session) as microphone:
            await microphone.play(speech + bytes(2 * session.input_format.rate * TRAILING_SECONDS))
            while session.owed:
                await session.wait_for_reply()
        if not session.history and not session.pending:
            complain("the provider heard no speech in the file")
    while line := await _next_line():
        if line.strip():
            await session.wait_for_reply(await session.send(line.strip()))
            await asyncio.sleep(0)  # the reply is printed before the next prompt


async def _next_line() -> str:
    """Empty at the end. A blocked read cannot be cancelled, so it has a daemon thread and takes no buffer's lock."""
    if sys.stdin is None:
        return ""
    if sys.stdin.isatty():
        click.echo("> ", nl=False, err=True)

    def read() -> bytes:
        with suppress(OSError), open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as source:
            return source.readline(4 * limits.TEXT_CHARS + 1)
        return b""

    try:
        return (await in_daemon_thread(read)).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise turnlog.UsageError("Standard input is not UTF-8 text.") from None


def _read_wav(path: str) -> tuple[bytes, turnlog.AudioFormat]:
    """Its samples, mixed down to one channel."""
    try:
        with wave.open(path) as file:
            channels, width, rate, frames, *_ = file.getparams()
            data = file.readframes(frames)
    except (wave.Error, EOFError, RuntimeError) as error:
        raise turnlog.UsageError(f"{path} is not a PCM WAV file: {str(error) or 'it is cut short'}.") from None
    if width != 2:
        raise turnlog.UsageError(f"{path} has {8 * width}-bit samples. Convert it to 16-bit PCM.")
    if not (data := data[: len(data) - len(data) % (2 * channels)]):
        raise turnlog.UsageError(f"{path} holds no audio.")
    if channels > 1:
        samples = array.array("h", data)
        tracks = (samples[channel::channels] for channel in range(channels))
        data = array.array("h", (sum(levels) // channels for levels in zip(*tracks, strict=True))).tobytes()
    return data, turnlog.AudioFormat("pcm16", rate)
