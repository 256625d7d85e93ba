"""What an operator is told through `logging`: which call, and what befell it. Never what was said in it."""

import logging
import re
import traceback
from collections.abc import Container, Iterable, Sequence

from turnlog.core.errors import LimitError, LogError, ProviderError, TurnlogError
from turnlog.core.log import events as ev
from turnlog.core.log.records import Record
from turnlog.core.log.values import Problem, Setup, Update
from turnlog.projections.obligations import Obligation

logger = logging.getLogger("turnlog")

_PLANNED_DROPS = {"rollover": "Moving to a new connection.", "suspended": "Suspended."}
_FAILED_TOOLS = {
    "error": "failed",
    "timed_out": "timed out",
    "not_run": "was not run",
    "unknown": "may or may not have taken effect",
}


def _without_exception_text(record: logging.LogRecord) -> bool:
    """An exception's message often quotes its input. Its type and its frames say enough to find the fault."""
    if record.exc_info and record.exc_info[1] and not getattr(record, "keeps_exception", False):
        frames = traceback.walk_tb(record.exc_info[2])
        lines = (f'  File "{frame.f_code.co_filename}", line {n}, in {frame.f_code.co_name}' for frame, n in frames)
        record.exc_text = "\n".join(["Traceback (most recent call last):", *lines, type(record.exc_info[1]).__name__])
        record.exc_info = None
    return True


logger.addFilter(_without_exception_text)


class CallLogger:
    def __init__(self, call: str, setup: Setup, tools: Container[str], keeps_errors: bool) -> None:
        """With `keeps_errors`, a tool's exception is logged whole."""
        self.call = call if call.isprintable() else ascii(call)
        self._extra: dict[str, object] = {"call": self.call, "metadata": setup.metadata}
        self._tools, self._keeps_errors = tools, keeps_errors
        self._model = setup.model
        self._down_since: float | None = None
        self._update_follows = False
        self._raised: set[str | None] = set()  # tool calls whose exception has been told, so their result need not be

    def raised(self, who: str, error: BaseException, *, tool_call: str | None = None) -> None:
        self._raised.add(tool_call)
        extra = self._extra | {"keeps_exception": tool_call and self._keeps_errors}
        logger.warning("[%s] %s raised %s.", self.call, who, type(error).__name__, exc_info=error, extra=extra)

    def redactor_failed(self, failure: Exception | str) -> None:
        """With what it raised, or a description of what it returned."""
        if isinstance(failure, Exception):
            self.raised("redact=, whose text was withheld,", failure)
        else:
            logger.warning("[%s] redact=, whose text was withheld, returned %s.", self.call, failure, extra=self._extra)

    def tell(self, level: int, message: str, *values: object) -> None:
        if logger.hasHandlers():  # or Python would print each drop on the stderr of an app that asked for no logging
            logger.log(level, f"[%s] {message}", self.call, *values, extra=self._extra)

    def read(self, records: Sequence[Record]) -> None:
        for record in records:
            if type(record.event) is not ev.TextGenerated:
                self._react(record.event, record.at)

    def resumed(self, owed: Iterable[Obligation]) -> None:
        for obligation in owed:
            if obligation.needs_audio:
                what = "The audio of %s went with the last process. Call say() with its words and audio again."
                self.tell(logging.WARNING, what, obligation.id)

    def ended(self, error: TurnlogError | None) -> None:
        if isinstance(error, LimitError | LogError) and not error.__cause__:  # these are in turnlog's own words
            self.tell(logging.ERROR, "Ended with %s: %s", type(error).__name__, error)
        elif error:
            code = f" ({_token(error.code)})" if isinstance(error, ProviderError) and error.code else ""
            self.tell(logging.ERROR, "Ended with %s%s.", type(error).__name__, code)

    def _react(self, event: ev.Event, at: float) -> None:
        match event:
            case ev.InputQueued():
                self._update_follows = isinstance(event.content, Update)
            case ev.SessionConfigured(setup):
                if setup.model != self._model:
                    level, what = (logging.INFO, "Handed") if self._update_follows else (logging.WARNING, "Failing")
                    self.tell(level, "%s over from %s to %s.", what, self._model, setup.model)
                self._model, self._update_follows = setup.model, False
            case ev.ConnectionDropped():
                self._dropped(event)
                self._down_since = at if self._down_since is None else self._down_since
            case ev.ConnectionOpened() if self._down_since is not None:
                self.tell(logging.INFO, "Connected to %s, after %.1f s.", self._model, at - self._down_since)
                self._down_since = None
            case ev.ToolFinished() if event.status in _FAILED_TOOLS and event.call_id not in self._raised:
                name = event.name if event.name in self._tools else "of an unknown name"  # a model can make one up
                self.tell(logging.WARNING, "The tool %s %s (%s).", name, _FAILED_TOOLS[event.status], event.status)
            case ev.ReplyGivenUp() if event.status in ("failed", "lost", "timed_out"):
                self.tell(logging.WARNING, "A reply was given up (%s).", _cause(event.status, event.error))
            case ev.ResponseEnded(status="failed"):
                self.tell(logging.WARNING, "A response ended early (%s).", _cause(event.status, event.error))

    def _dropped(self, event: ev.ConnectionDropped) -> None:
        cause = _cause(event.reason, event.error)
        if event.reason in _PLANNED_DROPS:
            self.tell(logging.INFO, _PLANNED_DROPS[event.reason])
        elif event.reason == "crash":
            self.tell(logging.WARNING, "Resumed after its last process stopped.")
        elif event.reason == "dial_failed":
            self.tell(logging.WARNING, "Could not dial %s (%s).", self._model, cause)
        else:
            self.tell(logging.WARNING, "The connection to %s dropped (%s).", self._model, cause)


def is_token(code: str) -> bool:
    """Whether a provider's code is a name such as `http_429`, and so cannot be quoting the call."""
    return bool(re.fullmatch(r"[A-Za-z_.-]{0,64}\d{0,4}[A-Za-z_.-]{0,64}", code))


def _token(code: str) -> str:
    return code if is_token(code) else "error"


def _cause(status: str, error: Problem | None) -> str:
    return f"{status}, {_token(error.code)}" if error and error.code != status else status
