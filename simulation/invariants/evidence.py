"""What the checkers share: violations, the list of exemptions, and ways to read the servers' truth.

Every word in an explored call is unique (`t3x` typed, `s4x` spoken, `w5x` the model's, `k6x` a tool's key, `r7x` its
result), so history is matched with the truth by content and not by any id that the session made.
"""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from turnlog.simulation.servers.truth import Frame, Item, Response

if TYPE_CHECKING:
    from turnlog.simulation.call import Call

# Each applies only where the truth shows that the wire could not tell.
EXEMPTIONS = {
    "unseen_start": "Two things came to light in another order than they happened in, on a protocol without positions.",
    "long_silence": "The provider owed output and sent nothing for longer than the silence that ends a wait.",
    "short_pause": "A speaker began again before the pause that ends a turn, where no frame marks turns.",
    "unmarked_speech": "GPT-Live spoke after something became due, and nothing says whether those words took it up.",
    "second_answer": "Gemini answered one result of a batch, and nothing says that another answer will follow.",
    "merged_prompts": "Gemini gave two prompts one turn, and nothing says that the next turn is not the second's.",
    "unmarked_transcript": "On Gemini two committed turns awaited transcripts at once, and a transcript names no turn.",
    "out_of_turn": "Gemini answered a later prompt while an earlier one was due, and a reply names no prompt.",
    "unnamed_delegation": "GPT-Live began work of its own while a request was due, and no frame says whose it is.",
    "unseen_prompt": "Gemini answered something of which no frame told, while the app's own prompt was due.",
    "unacknowledged_send": "A send was lost where none is acknowledged; then the call ended, or its seed was refused.",
    "no_warning": "The provider refused something of which no frame warns, such as a handle that it has forgotten.",
    "crossed_on_the_wire": "The client sent a frame before it could have read the one that made it wrong.",
}
ACKNOWLEDGING = ("openai", "azure", "voice-live", "xai")

words = re.compile(r"[a-z]\d+x").findall


class Violation(AssertionError):
    def __init__(self, code: str, detail: str) -> None:
        super().__init__(f"{code}: {detail}")
        self.code, self.detail = code, detail


def demand(holds: object, code: str, detail: str) -> None:
    if not holds:
        raise Violation(code, detail)


def excuse(call: "Call", exemption: str) -> bool:
    """Count a use of the exemption. Always true, so it goes last in an `and`, after the grounds for it."""
    assert exemption in EXEMPTIONS
    call.exemptions[exemption] += 1
    return True


def provider_of(call: "Call", fact: Item | Response) -> str:
    name = call.world.providers[fact.connection]
    return "gemini" if name == "vertex" else name


def read(frame: Frame | None, before: float = float("inf")) -> bool:
    """Whether the client has read the frame, and did so before this tick (`World.tick`, not a time)."""
    return frame is not None and frame.read_tick is not None and frame.read_tick < before


def read_since(tick: int, *frames: Frame | None) -> bool:
    return any(read(frame) and not read(frame, tick) for frame in frames)


def read_tick(frame: Frame | None) -> int:
    """Zero if it has not been read."""
    return (frame.read_tick if frame else None) or 0


def time_of(call: "Call", tick: int) -> float:
    """When the frame was read that has this tick."""
    return next(at for at, frame in call.world.reads if frame.read_tick == tick)


def is_live_speech(call: "Call", response: Response) -> bool:
    """A stretch of GPT-Live's speech, which no frame begins or ends, and not the work of its backend."""
    return response.id is None and provider_of(call, response) == "gpt-live"


def received_words(response: Response) -> list[str]:
    return [word for frame, text in response.words if frame.read for word in words(text)]


def contents(fact: Item | Response) -> Iterator[str]:
    """The unique words that something puts into a conversation."""
    if isinstance(fact, Item):
        yield from words(fact.text) if fact.kind != "image" else ()
    else:
        yield from (word for _, text in fact.words for word in words(text))
        yield from (word for made in fact.calls for word in words(str(made.arguments)))
