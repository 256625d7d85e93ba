"""Event-sourced realtime voice sessions. Start with `connect`."""

from turnlog import entries, events, mcp
from turnlog._api.connect import connect, resume
from turnlog._api.replay import Replay, replay
from turnlog._api.session import Session, current_call
from turnlog._config.reconnect import Reconnect
from turnlog._config.settings import Image, Limits, Model
from turnlog._config.target import register_provider
from turnlog._guardrails.guardrail import Check, Guardrail, Verdict
from turnlog._runtime.captions import Caption
from turnlog._tools.declaring import Tool, tool
from turnlog.core.errors import (
    ConfigError,
    ConnectionLostError,
    LimitError,
    LogConflictError,
    LogError,
    ProviderError,
    SessionClosedError,
    ToolError,
    TurnlogError,
    UnsupportedError,
    UsageError,
)
from turnlog.core.log.records import Record
from turnlog.core.log.values import AudioChunk, AudioFormat, Usage
from turnlog.projections.exports import to_messages, to_transcript
from turnlog.projections.obligations import Reply

__all__ = [
    "AudioChunk",
    "AudioFormat",
    "Caption",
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
    "ToolError",
    "TurnlogError",
    "UnsupportedError",
    "Usage",
    "UsageError",
    "Verdict",
    "connect",
    "current_call",
    "entries",
    "events",
    "mcp",
    "register_provider",
    "replay",
    "resume",
    "to_messages",
    "to_transcript",
    "tool",
]
