"""For a provider that refuses a seed which is too large, and does not cut it down by itself."""

import math
from typing import Any

from turnlog.core import wording
from turnlog.core.adapter import Adapter
from turnlog.core.log import events as ev
from turnlog.core.log.values import Message, Problem, Said, Seed

_BYTES_PER_TOKEN = 3  # with no tokenizer, this errs on the safe side
_TOKENS_PER_MESSAGE = 8
_NO_ROOM = Problem("no_room", "later messages left no room for it in what a new connection is told")


def text_of(said: Said) -> str:
    return said.text if isinstance(said, Message) else wording.tool_note(said)


def what_fits(port: Adapter[Any], seed: Seed, tokens: int, most_messages: float = math.inf) -> Seed:
    """Any summary, and the newest entries. The rest is logged, and a prompt among it cannot be answered."""
    kept: set[int] = set()
    for place in sorted(range(len(seed)), key=lambda place: (not wording.is_summary(seed[place][1]), -place)):
        tokens -= len(text_of(seed[place][1]).encode()) // _BYTES_PER_TOKEN + 1 + _TOKENS_PER_MESSAGE
        if tokens < 0 or len(kept) >= most_messages:
            break
        kept.add(place)
    if left_out := {id: None for place, (id, _) in enumerate(seed) if place not in kept}:
        port.seed_losses.append(ev.SeedTrimmed(tuple(left_out), "the provider takes only so much"))
    if unseen := tuple(cause for cause, id in port.link.owed().items() if id in left_out):
        port.seed_losses.append(ev.ReplyGivenUp(unseen, "refused", _NO_ROOM))
    return [entry for place, entry in enumerate(seed) if place in kept]
