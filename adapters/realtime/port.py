"""What each part of the adapter is given."""

from turnlog.adapters.realtime.dialects import Dialect
from turnlog.core.adapter import Adapter


class Port(Adapter[Dialect]):
    """The connection's settings, its timers, and the ways out for events and frames. It knows none of the parts."""

    following = True  # the connection is another client's, until `open` shows that it is ours
    # The event id and item id of the followed client's latest frame, which the server will use in place of ours.
    followed_names: tuple[str | None, ...] = ()
    issued_calls: set[str | None]  # the call ids that this connection made up, and so takes back as they are

    @property
    def expects_audio(self) -> bool:
        """An attached call's audio takes a path of its own, and a capture may have left it out."""
        return self.setup.output == "audio" and not (self.following or self.setup.call_id)

    def wake_in(self, key: str, seconds: float) -> float:
        """Have the engine look again at what it can send, and return when that will be."""
        self.after(key, seconds, lambda: None)
        return self.clock.now + seconds
