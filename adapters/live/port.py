"""What each part of the adapter is given."""

from turnlog.adapters.live.config import LiveProfile
from turnlog.core.adapter import Adapter

PAUSE_MS = 600  # parts two utterances; within one, the recordings have at most 300 ms without voice


class Port(Adapter[LiveProfile]):
    """The connection's settings, its timers, and the ways out for events and frames. It knows none of the parts."""

    following = True  # the connection is another client's, until `open` shows that it is ours
    followed_id: str | None = None  # of that client's latest frame; the server echoes it in place of ours

    def event_id(self, kind: str, subject: str) -> str:
        """Answers and errors echo a frame's id. Ours names its input, in a way that a later connection can read."""
        return f"{self.new_id(kind)}-{self.link.tag}-{subject}"
