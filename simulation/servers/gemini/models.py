"""How Gemini's Live models differ from one another."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Model:
    """The defaults describe 3.8."""

    # `native` sends transcript and audio apart, `cascade` also brackets its transcript, `combined` sends both at once.
    voice: Literal["native", "cascade", "combined"] = "combined"
    modalities: tuple[str, ...] = ("AUDIO",)  # the first is the default
    # From 3.1 on: `voiceActivity`, transcripts and handles unasked, media in tool results.
    modern: bool = True
    typed_turn: Literal["queues", "cuts", "cancels_calls"] = "cuts"
    non_blocking: Literal["refused", "ignored", "optional", "default", "only"] = "default"
    thinking: tuple[str, ...] = ("thinkingBudget", "includeThoughts")  # the fields of `thinkingConfig` it takes
    extended_thinking: bool = False
    proactive: bool = True  # may decline to answer without having been set up to
    affective_dialog: Literal["accepted", "refused", "refused_late"] = "refused_late"
    context_update: bool = True
    bare_frames: bool = True
    context_tokens: int = 128_000
    ignores_bare_request: bool = False  # a `turnComplete` with no turns
    misses_open_seed: bool = False  # if speech is the next thing to end the user's turn
    history_needs_flag: bool = False
    function_history: Literal["refused", "forgotten_on_resume", "kept"] = "kept"
    audio_history: bool = True
    resumes_past_handle: bool | None = True  # keeps what came after the handle; None if nobody knows
    stuck_on_open_call: bool = True  # after a resume
    expiry: tuple[int, str] = (1011, "Deadline expired before operation could complete.")


V3_8 = Model()
V3_8_THINKING = replace(
    V3_8,
    non_blocking="only",
    thinking=("thinkingLevel", "includeThoughts"),
    extended_thinking=True,
    affective_dialog="refused",
    audio_history=False,
)
V4 = replace(V3_8_THINKING, non_blocking="default", extended_thinking=False, proactive=False, bare_frames=False)
V3_1 = Model(
    typed_turn="cancels_calls",
    non_blocking="ignored",
    thinking=("thinkingLevel", "includeThoughts"),
    proactive=False,
    affective_dialog="refused",
    context_update=False,
    bare_frames=False,
    history_needs_flag=True,
    function_history="forgotten_on_resume",
    resumes_past_handle=None,
    stuck_on_open_call=False,
    expiry=(1008, "The operation was aborted."),
)
V2_5 = replace(
    V3_1,
    voice="native",
    modern=False,
    typed_turn="queues",
    non_blocking="optional",
    thinking=("thinkingBudget", "includeThoughts"),
    affective_dialog="accepted",
    ignores_bare_request=True,
    misses_open_seed=True,
    history_needs_flag=False,
    function_history="refused",
    audio_history=False,
    resumes_past_handle=False,
)
CASCADE = replace(
    V2_5,
    voice="cascade",
    modalities=("AUDIO", "TEXT"),
    typed_turn="cuts",
    non_blocking="refused",
    thinking=(),
    context_tokens=32_000,
)
ROBOTICS = replace(V3_8, modalities=("TEXT",), proactive=False)

# The first prefix that matches wins.
_PREFIXES = {
    "gemini-2.5-": V2_5,
    "gemini-live-2.5-flash-native-audio": V2_5,
    "gemini-live-2.5-flash": CASCADE,
    "gemini-3.1-": V3_1,
    "gemini-3.8-live-extended-thinking": V3_8_THINKING,
    "gemini-4-": V4,
    "gemini-robotics-er-": ROBOTICS,
}


def model_named(name: str) -> Model:
    return next((model for prefix, model in _PREFIXES.items() if name.startswith(prefix)), V3_8)
