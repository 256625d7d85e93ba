"""What each part of the adapter is given."""

from msgspec import structs

from turnlog.adapters.gemini.models import GeminiProfile
from turnlog.core.adapter import Adapter
from turnlog.core.log.values import Json

ROUND_TRIP_SECONDS = 1  # at the most: a frame that is read later than this after a send did not cross it


class Port(Adapter[GeminiProfile]):
    """The connection's settings, its timers, and the ways out for events and frames. It knows none of the parts."""

    resumed = False  # by a handle, so the server has the conversation
    taking_history = False  # `historyConfig` is set, so content up to the first `turnComplete` gets no reply
    speech_interrupts = True
    microphone_used = False

    @property
    def detects_voice(self) -> bool:
        return self.setup.turn_detection is not None

    def adopt_turn_taking(self, config: Json) -> None:
        """From the `realtimeInputConfig` that was sent, which `options=` or another client may have written."""
        self.speech_interrupts = config.get("activityHandling") != "NO_INTERRUPTION"
        manual = config.get("automaticActivityDetection", {}).get("disabled")
        detection = None if manual else self.setup.turn_detection or {"type": "server_vad"}
        self.setup = structs.replace(self.setup, turn_detection=detection)
