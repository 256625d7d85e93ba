"""Event-sourced realtime voice sessions. Start with `connect`."""

from turnlog._config import Image, Limits, Model, Reconnect
from turnlog._connect import connect, resume
from turnlog._guardrails import Check, Guardrail, Verdict
from turnlog._replay import Replay, replay
from turnlog._runner import current_call
from turnlog._session import Session
from turnlog._tools import Tool, tool
from turnlog.core import events
from turnlog.core.errors import (
    ConfigError,
    ConnectionLostError,
    LimitError,
    LogConflictError,
    LogError,
    ProviderError,
    SessionClosedError,
    TurnlogError,
    UnsupportedError,
    UsageError,
)
from turnlog.core.log import Record
from turnlog.core.values import AudioChunk, AudioFormat, Usage
from turnlog.projections import entries
from turnlog.projections.exports import to_messages, to_transcript
from turnlog.projections.obligations import Reply

__all__ = [
    "AudioChunk",
    "AudioFormat",
    "Check",
    "ConfigError",
    "ConnectionLostError",
    "Guardrail",
    "Image",
    "LimitError",
    "Limits",
    "LogConflictError",
    "LogError",
    "Model",
    "ProviderError",
    "Reconnect",
    "Record",
    "Replay",
    "Reply",
    "Session",
    "SessionClosedError",
    "Tool",
    "TurnlogError",
    "UnsupportedError",
    "Usage",
    "UsageError",
    "Verdict",
    "connect",
    "current_call",
    "entries",
    "events",
    "replay",
    "resume",
    "to_messages",
    "to_transcript",
    "tool",
]
