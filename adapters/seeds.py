"""For a provider that refuses a seed which is too large, and does not cut it down by itself."""

from itertools import accumulate
from typing import Any

from turnlog.core import wording
from turnlog.core.adapter import Adapter, Profile
from turnlog.core.log import events as ev
from turnlog.core.log.values import Message, Problem, Said, Seed

_BYTES_PER_TOKEN = 3  # with no tokenizer, this errs on the safe side
_OVERHEAD = 9  # tokens for each message
_NO_ROOM = Problem("no_room", "later messages left no room for it in what a new connection is told")


def text_of(said: Said) -> str:
    return said.text if isinstance(said, Message) else wording.tool_note(said)


def _tokens_of(said: Said) -> int:
    return len(text_of(said).encode()) // _BYTES_PER_TOKEN + _OVERHEAD


def first_part(profile: Profile, seed: Seed) -> int:
    """How many of the oldest entries one seed can hold. It is more than one, and parts no call from its result."""
    tokens, most_messages = profile.seed_room
    totals = accumulate(_tokens_of(said) for _, said in seed)
    room = min(sum(total <= 0.9 * tokens for total in totals), most_messages)  # an adapter may reword them
    ends = [*(n for n, (_, said) in enumerate(seed) if n > 1 and isinstance(said, Message)), len(seed)]
    return max((end for end in ends if end <= room), default=ends[0])


def what_fits(port: Adapter[Any], seed: Seed) -> Seed:
    """Any summary, and the newest entries. The rest is logged, and a prompt among it cannot be answered."""
    kept: set[int] = set()
    tokens, most_messages = port.profile.seed_room
    for place in sorted(range(len(seed)), key=lambda place: (not wording.is_summary(seed[place][1]), -place)):
        tokens -= _tokens_of(seed[place][1])
        if tokens < 0 or len(kept) >= most_messages:
            break
        kept.add(place)
    if left_out := {id: None for place, (id, _) in enumerate(seed) if place not in kept}:
        port.seed_losses.append(ev.SeedTrimmed(tuple(left_out), "the provider takes only so much"))
    if unseen := tuple(cause for cause, id in port.link.owed().items() if id in left_out):
        port.seed_losses.append(ev.ReplyGivenUp(unseen, "refused", _NO_ROOM))
    return [entry for place, entry in enumerate(seed) if place in kept]
