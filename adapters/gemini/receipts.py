"""When what we sent joins history.

Nothing after the setup is acknowledged, and a send on a dying socket may or may not have arrived. So a send stays in
the outbox until the server next begins a reply or hears speech, which is also where it stands in the server's order.
If the connection drops first, the outbox sends it again. It is `unconfirmed` if nothing comes, or if what came may have
crossed it on the wire.
"""

import math

from msgspec import structs

from turnlog.adapters.gemini.port import ROUND_TRIP_SECONDS, Port
from turnlog.core.log import events as ev

Send = ev.InputJoined | ev.SpeechJoined


class Receipts:
    def __init__(self, port: Port) -> None:
        self._port = port
        self.awaited: dict[Send, float] = {}  # each with the time of its send
        self.in_doubt = False  # history has something that the server may lack
        self._last_sent_at = -math.inf

    def expect(self, *events: Send) -> None:
        self.awaited |= dict.fromkeys(events, self._port.clock.now)
        self._last_sent_at = self._port.clock.now if events else self._last_sent_at

    def release(self, *, confirmed: bool = True) -> None:
        self._join([structs.replace(event, confirmed=confirmed) for event in self.awaited])
        self.in_doubt = not confirmed

    def release_in_doubt(self, *proven: Send) -> None:
        """At a frame that may have crossed them, but for those that are `proven`."""
        latest, sends = self._port.clock.now - ROUND_TRIP_SECONDS, self.awaited.items()
        if self.awaited or self._last_sent_at <= latest:  # or this frame may have crossed what is in doubt, too
            self._join([structs.replace(event, confirmed=event in proven or at <= latest) for event, at in sends])

    def up_to(self, ids: list[str]) -> list[Send]:
        """The sends of these inputs, and all ahead of them."""
        sends, theirs = list(self.awaited), [*map(ev.InputJoined, ids)]
        return sends[: max((n for n, event in enumerate(sends, 1) if event in theirs), default=0)]

    def _join(self, events: list[Send]) -> None:
        self._port.emit(*events)
        self.awaited, self.in_doubt = {}, not all(event.confirmed for event in events)

    def discard(self, id: str, reason: str) -> None:
        if self.awaited.pop(ev.InputJoined(id), None) is not None:
            self._port.emit(ev.InputDiscarded(id, reason))
