"""`turnlog view`: a call as one HTML page that needs nothing else."""

import base64
import codecs
import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from importlib import resources
from pathlib import Path
from string import Template

import click

from turnlog._api.replay import replay
from turnlog.cli.commands import file_or_stdin
from turnlog.cli.viewer.audio import Clip
from turnlog.cli.viewer.data import gather
from turnlog.core import jsontext
from turnlog.core.errors import UsageError
from turnlog.core.log.values import Json

_SCRIPTS = ("common.js", "timeline.js", "conversation.js", "turns.js", "events.js", "audio.js", "header.js", "view.js")


@click.command("view")
@click.argument("log", type=file_or_stdin)
@click.option("-o", "--output", type=click.Path(path_type=Path), help="The page to write.  [default: LOG as .html]")
@click.option("--audio/--no-audio", default=True, help="Whether recorded audio goes into the page.")
def command(log: str, output: Path | None, audio: bool) -> None:
    """Write a call's timeline, transcript and events as one HTML page."""
    call, is_url = replay(log), "://" in log
    if output is None and (is_url or log == file_or_stdin("-") or Path(log).is_fifo()):
        raise UsageError("Say where the page goes, with -o PAGE.html.")
    page = output or Path(log).with_suffix(".html")
    try:
        _check_target(page)
        name = log.partition("?")[0].rpartition("@")[2] if is_url else click.format_filename(log, shorten=True)
        _write_privately(page, _render(*gather(call, name, audio=audio)))
    except OSError as error:
        raise UsageError(f"Cannot write {page}: {error.strerror or error}.") from None
    click.echo(click.format_filename(page))


def _check_target(page: Path) -> None:
    """Going by content protects the log under any name or link, and other calls' logs too."""
    if not page.exists():
        return
    if not page.is_file():
        raise UsageError(f"{page} is not a regular file. Give the page's name with -o.")
    with page.open("rb") as file:
        if file.read(4096).removeprefix(codecs.BOM_UTF8).lstrip().startswith((b"{", b"[")):
            raise UsageError(f"{page} looks like a log, and is left as it is. Give the page another name with -o.")


def _render(data: Json, clips: list[Clip]) -> Iterator[bytes]:
    files = resources.files("turnlog.cli.viewer")
    style = files.joinpath("view.css").read_text("utf-8")
    script = "\n".join(files.joinpath(name).read_text("utf-8") for name in _SCRIPTS)
    head, _, foot = files.joinpath("view.html").read_text("utf-8").partition("<!-- data -->")
    yield Template(head).substitute(style=style, style_hash=_hash(style), script_hash=_hash(script)).encode()
    # With no `<` in it, nothing that was said can end the element that holds it.
    yield b'<script type="application/json" id="data">%s</script>\n' % jsontext.encode(data).replace(b"<", rb"\u003c")
    for clip in clips:
        yield b'<script type="text/plain" class="clip">%s</script>\n' % base64.b64encode(clip.data)
    yield Template(foot).substitute(script=script).encode()


def _hash(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _write_privately(page: Path, pieces: Iterable[bytes]) -> None:
    """A new file that only its owner can read takes the page's place, whatever mode an earlier page had."""
    descriptor, draft = tempfile.mkstemp(dir=page.parent, prefix=".turnlog-view-")
    try:
        with open(descriptor, "wb") as file:
            file.writelines(pieces)
        os.replace(draft, page)
    finally:
        Path(draft).unlink(missing_ok=True)
