"""How a model is told what its protocol has no item for. Brackets mark a text as not the caller's own words."""

import re

from turnlog.core import jsontext
from turnlog.core.log.values import Message, PastCall, Request, Said, ToolOutput

_NOTES = {  # by role
    "keys": "[The caller pressed these keys on the phone's keypad: ",
    "assistant": "[You have just said this to the caller: ",
    "context": "[From the system, not the caller: ",
}
_SUMMARY = "A summary of the conversation up to here: "
_RESULT = re.compile(r"\[Tool result (\S+): (\S*) returned (.*)]", re.DOTALL)


def keys_pressed(keys: str) -> Message:
    return Message("user", f"{_NOTES['keys']}{keys}]")


def summary(text: str) -> Message:
    return Message("context", _SUMMARY + text)


def is_summary(said: Said) -> bool:
    return isinstance(said, Message) and said.role == "context" and said.text.startswith(_SUMMARY)


def direction(request: Request) -> str | None:
    if request.words:
        return f"Say exactly this now, word for word, and nothing else: {request.words}"
    return request.instructions


def as_note(message: Message) -> str:
    """For a protocol that takes only the user's turns."""
    if message.role == "assistant":
        return f"{_NOTES['assistant']}{message.text}]"
    is_marked = message.text.startswith("[") and message.text.endswith("]")
    return message.text if is_marked else f"{_NOTES['context']}{message.text}]"


def tool_note(said: PastCall | ToolOutput) -> str:
    """A past tool round in words, for a connection that did not issue the call and would not take its result."""
    if isinstance(said, PastCall):
        return f"[Tool call {said.call_id}: you called {said.name} with {jsontext.as_text(said.arguments)}]"
    return f"[Tool result {said.call_id}: {said.name} returned {jsontext.as_text(said.output)}]"


def is_tool_note(text: str) -> bool:
    return text.startswith(("[Tool call ", "[Tool result "))


def read_note(message: Message) -> Message | ToolOutput:
    """What a message in a capture stands for."""
    text = message.text
    if message.role == "assistant" or not text.endswith("]"):
        return message
    if result := _RESULT.fullmatch(text):
        return ToolOutput(result[1], result[2], "ok", result[3])
    for role, opening in _NOTES.items():
        if text.startswith(opening):
            return Message(role, text[len(opening) : -1], message.images)
    return Message("context", text) if is_tool_note(text) else message
