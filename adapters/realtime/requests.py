"""Our requests for a reply, and which response belongs to which."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from turnlog.adapters.realtime.items import Sent
from turnlog.core import events as ev
from turnlog.core.values import Json, Problem

if TYPE_CHECKING:
    from turnlog.adapters.realtime.adapter import RealtimeAdapter

METADATA_KEY = "turnlog_request"
_MOST_REFUSALS = 5  # in a row, with no response in sight that would explain them


@dataclass(slots=True, eq=False)
class Request:
    name: str | None
    causes: ev.Causes
    follows: list[Sent]  # unacknowledged when it was sent; its response shows that the server got past them
    raced: bool = False  # another response began after it was sent


class Requests:
    def __init__(self, adapter: "RealtimeAdapter") -> None:
        self._adapter = adapter
        self.outstanding: list[Request] = []
        self.paused = False
        self._echoed = False  # this server returns our metadata, so a response without it is not ours
        self._refusals = 0

    def send(self, causes: ev.Causes) -> None:
        adapter = self._adapter
        name = adapter.new_id(f"ask{adapter.link.tag}")
        followed = adapter.items.followed_names
        self.outstanding.append(Request(followed[0] if followed else name, causes, adapter.items.unacknowledged.copy()))
        adapter.write({"type": "response.create", "event_id": name, "response": {"metadata": {METADATA_KEY: name}}})

    def claim_by_name(self, metadata: Json | None) -> Request | None:
        name = (metadata or {}).get(METADATA_KEY)
        if request := self.named(name):
            self._echoed = True
            return self._claim(request)
        return None

    def claim_by_order(self, metadata: Json | None) -> Request | None:
        """For a response that nothing else explains: some gateways strip metadata."""
        could_be_ours = self._adapter.following or not (self._echoed or metadata)
        return self._claim(self.outstanding[0]) if self.outstanding and could_be_ours else None

    def named(self, name: object) -> Request | None:
        return next((request for request in self.outstanding if name and request.name == name), None)

    def note_rival(self) -> None:
        for request in self.outstanding:
            request.raced = True

    def busy(self, request: Request, error: Problem) -> None:
        """It was refused because another response was active."""
        self._refusals = 0 if request.raced else self._refusals + 1
        if self._refusals > _MOST_REFUSALS:
            self.refuse(request, error)
            return
        self._forget(request)
        self._adapter.emit(ev.RequestLapsed(request.causes, error.code))
        if self._refusals:
            self.paused = True
            self._adapter.after("pause", 0.1 * 2**self._refusals, self.resume)

    def resume(self) -> None:
        self.paused = False

    def refuse(self, request: Request, error: Problem) -> None:
        self._forget(request)
        self._refusals = 0
        self._adapter.items.blame()
        self._adapter.emit(ev.ReplyGivenUp(request.causes, "refused", error))

    def suspect(self, error: Problem) -> None:
        """An error named nothing. If no response follows, it was about the request."""
        if self.outstanding:
            request = self.outstanding[0]
            self._adapter.after(request, 3, lambda: self.refuse(request, error))

    def _claim(self, request: Request) -> Request:
        self._forget(request)
        self._refusals = 0
        self._adapter.items.handled(request.follows)
        return request

    def _forget(self, request: Request) -> None:
        self._adapter.stop_timer(request)
        if request in self.outstanding:
            self.outstanding.remove(request)
