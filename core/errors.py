"""The errors that turnlog raises. The Cygnal guardrail adds its own, `turnlog.cygnal.CygnalError`.

TurnlogError
    ConfigError           the arguments of `connect` or `resume` cannot work
        UnsupportedError  the model cannot do what was asked
    UsageError            a method was called wrongly; the session goes on
    LimitError            a limit was passed
    ProviderError         the provider refused the call
    ConnectionLostError   the connection is gone and could not be restored
    SessionClosedError    the session was closed in the ordinary way
    ToolError             a tool's own, whose message is meant for the model
    LogError              a log cannot be read or written
        LogConflictError  it exists already, or another writer owns it
"""


class TurnlogError(Exception):
    """The base of all of turnlog's errors."""


class ConfigError(TurnlogError):
    """The arguments of `connect` or `resume` cannot work."""


class UnsupportedError(ConfigError):
    """The model cannot do what was asked."""


class UsageError(TurnlogError):
    """A method was called wrongly. The session goes on."""


class LimitError(TurnlogError):
    """One of the app's `Limits`, or of turnlog's own, was passed."""


class ProviderError(TurnlogError):
    """The provider refused the call, and dialling again would not help."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class ConnectionLostError(TurnlogError):
    """The connection is gone and could not be restored."""


class SessionClosedError(TurnlogError):
    """The session was closed in the ordinary way."""


class ToolError(TurnlogError):
    """Raise it in a tool to give the model its message as it stands, also with `hide_tool_errors=True`."""


class LogError(TurnlogError):
    """A log cannot be read or written."""


class LogConflictError(LogError):
    """The log exists already, or another writer owns it."""
