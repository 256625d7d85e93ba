"""How a model is told what its protocol has no item for. Brackets mark a text as not the caller's own words."""

from turnlog.core.log.values import Message, Request


def keys_pressed(keys: str) -> Message:
    return Message("user", f"[The caller pressed these keys on the phone's keypad: {keys}]")


def summary(text: str) -> Message:
    return Message("context", f"A summary of the conversation up to here: {text}")


def direction(request: Request) -> str | None:
    if request.words:
        return f"Say exactly this now, word for word, and nothing else: {request.words}"
    return request.instructions


def as_note(message: Message) -> str:
    """For a protocol that takes only the user's turns."""
    if message.role == "assistant":
        return f"[You have just said this to the caller: {message.text}]"
    is_marked = message.text.startswith("[") and message.text.endswith("]")
    return message.text if is_marked else f"[From the system, not the caller: {message.text}]"
