"""Reads a capture into connections, and recognises one in which the provider generated nothing."""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from turnlog._capture.reading import read_capture
from turnlog.core import jsontext, limits
from turnlog.core.errors import LogError
from turnlog.simulation.servers.truth import Close, Json
from turnlog.stores import FileStore

_DECODER = msgspec.json.Decoder(Json)


@dataclass
class Connection:
    source: str
    model: str
    sent: list[Json] = field(default_factory=list)
    received: list[Json] = field(default_factory=list)
    close: Close | None = None

    @property
    def provider(self) -> str:
        """The simulated provider that speaks this dialect. A capture's header names only the vendor."""
        named = self.model.partition(":")[0].replace("azure-gpt-live", "gpt-live")
        for frame in [*self.sent[:1], *self.received[:1]]:
            match frame:
                case {"session": {"modalities": _} as session} if (
                    named in ("openai", "azure") and "type" not in session
                ):
                    return "voice-live"  # the only host that still speaks OpenAI's beta protocol
                case {"setup": {"model": str(model)}} if "publishers/" in model:
                    return "vertex"
                case {"setupComplete": {"sessionId": _}}:
                    return "vertex"
        return named

    @property
    def attached(self) -> bool:
        """The sideband of a WebRTC call gets no greeting."""
        return not any(frame.get("type") == "session.created" for frame in self.received)


def read_connections(path: Path, source: str) -> list[Connection]:
    try:
        model, lines = read_capture(FileStore(path))
        connections = [Connection(source, model)]
        for line in lines:
            if connections[-1].close:
                connections.append(Connection(source, connections[-1].model))
            current = connections[-1]
            current.model = line.model or current.model
            if line.dir == "close":
                current.close = Close(line.code or 1006, line.reason or "")
            else:
                frame = jsontext.decode(_DECODER, bytes(line.frame))
                (current.sent if line.dir == "send" else current.received).append(frame)
    except jsontext.Malformed as error:
        raise LogError(f"A frame in {path} is not a JSON object: {str(error)[: limits.DIAGNOSTIC_CHARS]}.") from None
    return connections


# What a provider may send without having generated anything.
_PRELUDE = (
    "session.created",
    "session.updated",
    "session.started",
    "session.closed",
    "conversation.created",
    "conversation.item.added",
    "conversation.item.created",
    "conversation.item.done",
    "response.created",
    "rate_limits.updated",
    "ping",
)


def refusal(connection: Connection) -> str | None:
    """The provider's code and id, if it generated nothing and said why. Any other shape is compared, not excused."""
    frames = [frame for frame in connection.received if frame.get("type") not in _PRELUDE]
    close = connection.close
    if not frames or all(frame.keys() == {"setupComplete"} for frame in frames):
        began = any(frame.get("type") == "response.created" for frame in connection.received)
        explained = close and close.reason and close.code not in (1000, 1001, 1006) and not began
        return f"close code {close.code} ({close.reason})" if close and explained else None
    reasons = [_reason(frame) for frame in frames]
    return reasons[0] if all(reasons) else None


def _reason(frame: Json) -> str | None:
    match frame:
        case {"type": "error", "event_id": str(id), "error": {"type": str(), "code": str(code), "message": str()}}:
            return f"{code} in {id}"
        case {
            "type": "response.done",
            "response": {
                "id": str(id),
                "status": "failed",
                "status_details": {"type": "failed", "error": {"type": str(kind), "code": str() | None as code}},
                "output": [],
                "usage": {"output_tokens": 0},
            },
        }:
            return f"{code or kind} in {id}"
    return None
