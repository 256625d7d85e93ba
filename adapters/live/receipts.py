"""Finds out when a send has arrived.

Items have no acknowledgement, and that of an append came 0.55 s after the reply to it began (recording
typed-delegated-tool-round). But an empty `session.update` is answered at once, and one socket keeps its order. So one
follows each send, and its `session.updated` is the send's receipt:

- What is read before the receipt was in transit. It precedes the send in history, and cannot be its answer.
- A send with no receipt when the connection ends is sent again on the next one, or ends as `unconfirmed`.
- The work that a send sets off serves as its receipt too, and for all that was sent before it.
"""

import re
from collections.abc import Callable

from turnlog.adapters.live.port import Port
from turnlog.core.log import events as ev
from turnlog.core.log.values import Json

NO_INPUT = "request"  # in place of an id, for a prompt that is only an instruction to the voice
_PATIENCE_SECONDS = 5  # for a gateway that swallows the update
_EVENT_ID = re.compile(r"(?:item|result|receipt)_\d+_\d+-(\w*)-(.+)")


class Receipts:
    def __init__(self, port: Port, make_due: Callable[[ev.Causes], None]) -> None:
        self._port = port
        self._make_due = make_due
        self.awaited: dict[str, ev.Causes] = {}  # by input, oldest first: what the voice is to answer once it has that
        self._followed: dict[str, str] = {}  # in a capture of turnlog: our ids for its inputs

    def ask(self, id: str, prompts: ev.Causes = (), changes: Json | None = None) -> None:
        port = self._port
        if followed := _EVENT_ID.fullmatch(port.followed_id or ""):
            self._followed[followed[2]] = id
        elif port.following:
            port.emit(ev.InputJoined(id))  # other clients ask for no receipts
            return
        self.awaited[id] = prompts
        port.write({"type": "session.update", "event_id": port.event_id("receipt", id), "session": changes or {}})
        port.after_silence(("receipt", id), _PATIENCE_SECONDS, lambda: self.arrived(id, confirmed=False))

    def input_of(self, echo: str | None) -> str:
        """The input that an item or a receipt was for, if it was this session's."""
        if not (named := _EVENT_ID.fullmatch(echo or "")):
            return ""
        return named[2] if named[1] == self._port.link.tag else self._followed.get(named[2], "")

    def arrived(self, id: str, *, confirmed: bool = True) -> None:
        while id in self.awaited:
            prompts = self.awaited.pop(oldest := next(iter(self.awaited)))
            if oldest != NO_INPUT:
                self._port.emit(ev.InputJoined(oldest, confirmed))
            if prompts:
                self._make_due(prompts)
