"""What every part of a GPT-Live server is given: the variant, the truth's record, and the way out for frames."""

from dataclasses import dataclass
from typing import Any

from turnlog.simulation.servers.base import Server
from turnlog.simulation.servers.truth import Frame, Json, Truth

REPORTED_ITEM_CAP = (128, 32_768)


@dataclass(frozen=True)
class Variant:
    """Where the provider's behaviour is unknown, or varies."""

    azure: bool = False  # also takes `api-key`; echoes no event id on delegations and errors
    lifetime: float = 7200.0
    idle_frames: bool = True
    item_cap: tuple[int, int] | None = None  # items and bytes in a session
    cap_frees_consumed: bool = False
    barrier_code: str = "function_call_outputs_required"
    tolerates_repeated_output: bool = False
    finishes_on_close: bool = False  # a running backend response completes ahead of `session.closed`
    forks_after_drop: bool = True
    sentences: bool = False  # made-up words come in sentences, as real ones do
    # What the vendor's types allow, and the recordings do not show:
    audio_leads: bool = False  # a word's audio comes ahead of its transcript
    other_fields: bool = False  # backend events name no delegation, and other optional fields are given


class Line(Server):
    new_item, join, respond, word, serial = Server._item, Server._join, Server._respond, Server._word, Server._serial
    tokens = Server._tokens

    def __init__(self, truth: Truth | None = None, **variant: Any) -> None:
        super().__init__(truth)
        self.variant = Variant(**variant)

    def send(self, payload: Json) -> Frame:
        return self._send(payload)

    def trigger(self, name: str, when: object = True) -> None:
        if when:
            self.truth.triggers.append(name)
