"""History for others to read: OpenAI chat messages, and a transcript for people."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from turnlog.core import jsontext
from turnlog.core.calls import parse_arguments
from turnlog.core.errors import ConfigError
from turnlog.core.log.values import Json, Message, PastCall, Said, Seed, ToolOutput
from turnlog.projections import entries as en
from turnlog.projections.heard import as_heard

# Control characters, and those that reorder text: a caller must not be able to drive the reader's terminal.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_ROLES = {"user": "user", "assistant": "assistant", "system": "context", "developer": "context"}


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def to_messages(history: Iterable[en.Entry], instructions: str | None = None) -> list[Json]:
    """The conversation as it was heard, as OpenAI chat messages. Each call is followed by its result."""
    return [{"role": "system", "content": instructions}] * bool(instructions) + chat_messages(as_heard(history))


def chat_messages(heard: Seed) -> list[Json]:
    messages: list[Json] = []
    results = {said.call_id: jsontext.as_text(said.output) for _, said in heard if isinstance(said, ToolOutput)}
    speaker: tuple[str, Json] | None = None
    for id, said in heard:
        if isinstance(said, Message):
            role = "system" if said.role == "context" else said.role
            messages.append({"role": role, "content": message_text(said)})
            speaker = (id, messages[-1])
        elif isinstance(said, PastCall):
            if speaker is None or speaker[0] != id:
                messages.append({"role": "assistant", "content": None})
                speaker = (id, messages[-1])
            speaker[1].setdefault("tool_calls", []).append(chat_call(said.call_id, said.name, said.arguments))
            result = results.get(said.call_id, "(no result yet)")
            messages.append({"role": "tool", "tool_call_id": said.call_id, "content": result})
    return messages


def message_text(message: Message) -> str:
    pieces = [message.text, *["(image)"] * len(message.images)]
    return " ".join(filter(None, pieces)) or "(speech without a transcript)"


def words(history: Sequence[en.Entry]) -> dict[str, str]:
    """What was said in each turn and response, by id."""
    said = {entry.id: entry.text for entry in history if isinstance(entry, en.UserEntry | en.AssistantEntry)}
    return said | {entry.turn_id: entry.text for entry in history if isinstance(entry, en.TranscriptEntry)}


def chat_call(call_id: str, name: str, arguments: Json) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": jsontext.as_text(arguments)}}


class _Function(msgspec.Struct):
    name: str
    arguments: str


class _ChatCall(msgspec.Struct):
    id: str
    function: _Function


class _ChatPart(msgspec.Struct):
    text: str


class _ChatMessage(msgspec.Struct):
    role: str
    content: str | list[_ChatPart] | None = None
    tool_calls: list[_ChatCall] | None = None
    tool_call_id: str | None = None


def from_history(history: Iterable[en.Entry | Mapping[str, Any]]) -> list[Said]:
    """What `history=` gives: the entries of an earlier session, or chat messages."""
    given = list(history)
    if entries := [entry for entry in given if isinstance(entry, en.Entry)]:
        if len(entries) != len(given):
            raise ConfigError("history= takes either history entries or chat messages, not a mix.")
        given = [*to_messages(entries)]
    said: list[Said] = []
    names: dict[str, str] = {}
    for number, raw in enumerate(given):
        try:
            said += _from_message(msgspec.convert(raw, _ChatMessage), names)
        except (msgspec.ValidationError, ValueError) as error:
            raise ConfigError(f"history[{number}] is not a chat message of text or tool calls: {error}") from None
    return said + [ToolOutput(id, name, "unknown", "(no result)") for id, name in names.items()]


def _from_message(message: _ChatMessage, names: dict[str, str]) -> Iterator[Said]:
    content = message.content
    text = "\n".join(part.text for part in content) if isinstance(content, list) else content or ""
    text.encode()  # a lone surrogate raises
    if message.role == "tool":
        if message.tool_call_id not in names:
            raise ValueError(f"no earlier message makes the call {message.tool_call_id!r}")
        yield ToolOutput(message.tool_call_id, names.pop(message.tool_call_id), "ok", text)
        return
    if message.role not in _ROLES:
        raise ValueError(f"unknown role {message.role!r}")
    if text:
        yield Message(_ROLES[message.role], text)
    for call in message.tool_calls or ():
        if (arguments := parse_arguments(call.function.arguments)) is None:
            raise ValueError(f"the arguments of {call.id!r} are not a JSON object")
        names[call.id] = call.function.name
        yield PastCall(call.id, call.function.name, arguments)


def to_transcript(history: Iterable[en.Entry]) -> str:
    """One line per thing said or done, with its time. Safe to print to a terminal."""
    entries = list(history)
    cuts = {entry.response_id: entry for entry in entries if isinstance(entry, en.CutEntry)}
    late = {entry.turn_id: entry.text for entry in entries if isinstance(entry, en.TranscriptEntry)}
    rows = (row(entry.at, who, what) for entry in entries for who, what in _describe(entry, cuts, late))
    return "\n".join(rows)


def row(at: float, who: str, what: str) -> str:
    minutes, seconds = divmod(round(at, 1), 60)
    return f"{minutes:3.0f}:{seconds:04.1f}  {who:<9}  " + printable(what).replace("\n", "\n" + " " * 21)


def _describe(entry: en.Entry, cuts: dict[str, en.CutEntry], late: dict[str, str]) -> Iterator[tuple[str, str]]:
    match entry:
        case en.UserEntry():
            text = message_text(Message("user", late.get(entry.id, entry.text), entry.images))
            yield "user", text if entry.status == "complete" or entry.id in late else f"{text} [{entry.status}]"
        case en.ContextEntry() | en.KeysEntry() | en.SummaryEntry():
            yield entry.kind, entry.text
        case en.ToolResultEntry():
            status = "" if entry.status == "ok" else f" [{entry.status}]"
            yield "result", f"{entry.name}: {jsontext.as_text(entry.output)}{status}"
        case en.BlockedEntry():
            yield "guardrail", f"blocked {entry.subject_id}: {entry.error}"
        case en.AssistantEntry():
            if entry.text or entry.audio_ms:
                yield "assistant", _spoken(entry, cuts.get(entry.id))
            for part in entry.parts:
                if isinstance(part, en.ToolCall):
                    yield "call", f"{part.name}({jsontext.as_text(part.arguments)})"
                elif isinstance(part, en.RejectedCallPart):
                    yield "call", f"{part.name or 'unnamed'} [{part.error}]"
                elif isinstance(part, en.BackendTextPart):
                    yield "backend", part.text


def _spoken(entry: en.AssistantEntry, cut: en.CutEntry | None) -> str:
    text = entry.text.strip() or "(speech without a transcript)"
    if cut:
        heard = cut.heard_text.strip()
        unheard = text.removeprefix(heard).strip()
        return f"{heard} [cut at {cut.heard_ms / 1000:.1f} s{f', unheard: {unheard}' if unheard else ''}]".lstrip()
    return text if entry.status == "completed" else f"{text} [{entry.status}]"
