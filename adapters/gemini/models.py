"""How the models differ. `profile=` overrides any of it."""

import math
import re

from msgspec import structs

from turnlog.adapters import common
from turnlog.core.adapter import Profile


class GeminiProfile(Profile, frozen=True, kw_only=True):
    vertex: bool = False
    audio_output: bool = True
    blocking_calls: bool = True  # whether the model has them
    background_calls: bool = True
    background_by_default: bool = True
    scheduling: str | None = "INTERRUPT"  # of a background result; under WHEN_IDLE the model may invent one first
    closes_calling_turn: bool = False  # a blocking call gets a turnComplete of its own
    queues_typed_turns: bool = False  # typed text waits for the reply under way, and does not cut it
    activity_events: bool = True
    needs_user_turn: bool = False  # a `turnComplete` with no turns draws no reply
    history_config: bool = True
    quoted_history: bool = False  # it refuses model turns in a seed
    seed_tokens: int = 96_000  # three quarters of the context: compression cannot make room within one message
    context_update: bool = True
    resumes_past_handle: bool = True  # a handle restores the latest state, not the state when it was issued
    gate_input_during_call: bool = False
    thinking_level: str | None = None
    silent_seconds: float = 10  # a prompt with no output for this long was declined
    merged_seconds: float = 3  # or, if a reply could have seen it, was answered by that reply

    @property
    def seed_room(self) -> tuple[float, float]:
        return self.seed_tokens, math.inf


_LATEST = GeminiProfile(
    key_variables=("GOOGLE_API_KEY", "GEMINI_API_KEY"),
    input_formats=common.pcm(16000, 8000, 22050, 24000, 32000, 44100, 48000),
    output_formats=common.pcm(24000),
    push_to_talk=True,
    images=True,
    video=True,
)
_OLDER = structs.replace(_LATEST, background_by_default=False, context_update=False, resumes_past_handle=False)
_V2_5 = structs.replace(
    _OLDER, queues_typed_turns=True, activity_events=False, needs_user_turn=True, history_config=False
)
_THINKING = structs.replace(_LATEST, blocking_calls=False, scheduling=None, thinking_level="LOW")

# The first match wins. A name that matches nothing is taken for a newer model.
MODELS = {
    "extended-thinking": _THINKING,
    r"2\.5.*native-audio": _V2_5,
    r"2\.[05]": structs.replace(
        _V2_5,
        queues_typed_turns=False,
        background_calls=False,
        closes_calling_turn=True,
        text_output=True,
        seed_tokens=24_000,
    ),
    r"3\.1": structs.replace(_OLDER, background_calls=False),
    "robotics-er": structs.replace(_LATEST, text_output=True, audio_output=False),
}


def profile_for(provider: str, name: str) -> GeminiProfile:
    profile = next((profile for pattern, profile in MODELS.items() if re.search(pattern, name)), _LATEST)
    return structs.replace(profile, vertex=True, scheduling=None) if provider == "vertex" else profile
