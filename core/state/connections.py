"""What the connections of a call hand on to the next one."""

from msgspec import structs

from turnlog.core.log import events as ev
from turnlog.core.log.records import Fold, on
from turnlog.core.log.values import Json, Request, Setup, Update

_REMEMBERED_FRAMES = 1000
_REMEMBERED_REQUESTS = 8


class Connections(Fold):
    def __init__(self) -> None:
        self.setup = Setup(model="")
        self.proven = False  # a response has begun under this setup, so it is not what the provider objects to
        self.adjustments: Json = {}  # to the profile of this model
        self.models: list[str] = []  # each that the call has had, in turn
        self.metered_seconds = 0.0  # billed since the provider's running total last began from zero
        self.frames_read: dict[str, None] = {}  # the newest, on an attached call
        self.worked_on: set[str] = set()  # causes that an attached call's backend has taken, and need not be asked for
        self.requests: list[ev.Causes] = []  # the latest that it was sent; a drop may hide that it took one
        self._directions: set[str] = set()  # which go to the voice
        self.tools_were_updated = False  # by `update()`, so the log says which are on
        self.handed_over = False  # the last process suspended or ended the call, and left nothing open
        # A crash can lose the end of the log, and its input ids are then given out again. This tells them apart.
        self.crash_before: dict[str, float] = {}  # the time of the latest, by input of an attached call
        self._crashed_at: float | None = None
        self._update_follows = False

    @on(ev.InputQueued)
    def _queued(self, event: ev.InputQueued) -> None:
        if self._crashed_at is not None and self.setup.call_id:
            self.crash_before[event.id] = self._crashed_at
        if self.setup.call_id and isinstance(event.content, Request) and event.content.is_direction:
            self._directions.add(event.id)
        self._update_follows = isinstance(event.content, Update)

    @on(ev.ReplyRequested)
    def _requested(self, event: ev.ReplyRequested) -> None:
        if self.setup.call_id and self._directions.isdisjoint(event.causes):
            self.requests = [*self.requests, event.causes][-_REMEMBERED_REQUESTS:]

    @on(ev.ConnectionDropped, ev.SessionEnded)
    def _left(self, event: ev.ConnectionDropped | ev.SessionEnded) -> None:
        self.handed_over = isinstance(event, ev.SessionEnded) or event.reason == "suspended"
        self._crashed_at = self.at if event.reason == "crash" else self._crashed_at

    @on(ev.SessionConfigured)
    def _configured(self, event: ev.SessionConfigured) -> None:
        self.tools_were_updated |= self._update_follows and event.setup.tools != self.setup.tools
        self.handed_over = self._update_follows = False
        self.proven &= structs.replace(event.setup, fallbacks=self.setup.fallbacks) == self.setup
        if event.setup.model != self.setup.model:
            self.adjustments = {}
            self.models.append(event.setup.model)
        self.setup = event.setup

    @on(ev.ConnectionOpened)
    def _opened(self, event: ev.ConnectionOpened) -> None:
        if not (event.resumed or self.setup.call_id):
            self.metered_seconds = 0

    @on(ev.ResponseStarted)
    def _response_started(self, event: ev.ResponseStarted) -> None:
        self.proven |= not event.given
        if event.backend and self.setup.call_id:
            self.worked_on.update(event.answers, [event.response_id])

    @on(ev.ProfileAdjusted)
    def _adjusted(self, event: ev.ProfileAdjusted) -> None:
        self.adjustments = self.adjustments | event.changes

    @on(ev.UsageReported)
    def _billed(self, event: ev.UsageReported) -> None:
        self.metered_seconds += 0 if event.aside else event.usage.billed_seconds

    @on(ev.FramesRead)
    def _frames_read(self, event: ev.FramesRead) -> None:
        self.frames_read.update(dict.fromkeys(event.ids))
        while len(self.frames_read) > _REMEMBERED_FRAMES:
            del self.frames_read[next(iter(self.frames_read))]
