"""The `turnlog` command. It exits 0 for success, 1 for a check that failed and 2 for bad input."""

import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import click

from turnlog.core.errors import TurnlogError
from turnlog.projections.exports import printable

# Each module has a `command`, and is imported only when that is run. The summaries let `--help` import none.
COMMANDS = {
    "demo": ("demo", "Play a call against a simulated provider, with no key."),
    "chat": ("chat", "Type to a model."),
    "import": ("import_", "Turn a capture of wire frames into a log."),
    "replay": ("replay", "Print a log's transcript, its usage and what is owed."),
    "view": ("view", "Make an HTML page of a log."),
    "stats": ("stats", "Sum up many logs, and find the worst calls."),
    "script": ("script", "Print a log as a pytest test."),
    "serve": ("serve", "Serve a simulated provider over a WebSocket."),
    "explore": ("explore", "Search simulated calls for broken invariants."),
    "findings": ("findings", "Run the scenarios of the known races."),
    "drift": ("drift", "Compare the simulated providers with recordings."),
}
BAD_INPUT = 2
# What a shell reports for a process that SIGINT or SIGPIPE ended.
INTERRUPTED, PIPE_CLOSED = 130, 141


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.commands.{COMMANDS[cmd_name][0]}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])


def _print_version(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        from importlib import metadata  # slow to import

        try:
            click.echo(f"turnlog {metadata.version('turnlog')}")
        except metadata.PackageNotFoundError:
            click.echo("turnlog (from source, not installed)")
        context.exit()


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.option("--version", is_flag=True, expose_value=False, callback=_print_version, help="Show the version and exit.")
def group() -> None:
    """Run, replay and test realtime voice sessions."""


def main(args: Sequence[str] | None = None) -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
            status = _run(sys.argv[1:] if args is None else args)
        sys.stdout.flush()
    except BrokenPipeError:
        _discard_output()
        status = PIPE_CLOSED
    except (KeyboardInterrupt, click.Abort):
        status = INTERRUPTED
    except TurnlogError as error:
        complain(str(error))
        status = BAD_INPUT
    except OSError as error:
        complain(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror or error}.")
        _discard_output()
        status = BAD_INPUT
    sys.exit(status)


def _run(args: Sequence[str]) -> int:
    """Not `group.main`, which gives Ctrl-C and a closed pipe the exit code of a failed check."""
    try:
        with group.make_context("turnlog", list(args)) as context:
            group.invoke(context)
    except click.exceptions.Exit as exit:
        return exit.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message(), err=True)
        return BAD_INPUT
    except click.ClickException as error:
        context_of_error = getattr(error, "ctx", None)
        hint = f" See `{context_of_error.command_path} --help`." if context_of_error else ""
        complain(error.format_message().rstrip(".") + "." + hint)
        return BAD_INPUT
    return 0


def complain(message: str) -> None:
    """One line on stderr."""
    click.echo(f"turnlog: {printable(' '.join(line.strip() for line in message.splitlines()))}", err=True)


def _discard_output() -> None:
    """Python flushes stdout as it exits, and would print a traceback if that failed again."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
