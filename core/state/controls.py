"""The app's controls that stay in force."""

from turnlog.core.log import events as ev
from turnlog.core.log.records import Fold, on


class Controls(Fold):
    def __init__(self) -> None:
        self.muted = False
        self.hanging_up = False

    @on(ev.MicrophoneMuted)
    def _muted(self, event: ev.MicrophoneMuted) -> None:
        self.muted = event.on

    @on(ev.HangUpRequested, ev.SessionEnded)
    def _hang_up(self, event: ev.HangUpRequested | ev.SessionEnded) -> None:
        self.hanging_up = isinstance(event, ev.HangUpRequested)
