"""The app's controls that depend on what the caller has heard: directions, muting and hanging up.

A reply that may not be interrupted is *guarded* from its request until it has been heard. Meanwhile the provider gets
silence, since no protocol can protect just one reply. Speech that was already on its way can still cancel it, and then
it is asked for again.
"""

import math
from collections.abc import Callable, Container
from typing import Any

from msgspec import structs

from turnlog.core.adapter import Adapter
from turnlog.core.audio.given import GivenAudio
from turnlog.core.audio.microphone import Microphone
from turnlog.core.audio.speaker import Speaker
from turnlog.core.log import events as ev
from turnlog.core.log.values import Problem
from turnlog.core.state.ledger import Ledger

FILLER_SECONDS = 1  # a tool that goes on for this long after it asked for words meant them for the wait
REPORT_SECONDS = 10  # for `played()` to catch up with the clock
HANG_UP_SILENCE_SECONDS = 10
HANG_UP_SECONDS = 120

_TOO_LATE = Problem("filler_too_late", "the model could not speak while the tool ran")


class Director:
    def __init__(self, ledger: Ledger, speaker: Speaker, cut_playback: Callable[[], None]) -> None:
        self._ledger, self._speaker, self._cut_playback = ledger, speaker, cut_playback
        self._conversation, self._controls, self._clock = ledger.conversation, ledger.controls, ledger.log.clock
        self.given = GivenAudio(ledger, speaker, ledger.connections.setup.output_format)
        self.deadline = math.inf
        self.awaited_by_tools: list[str] = []  # directions
        self._stopped = False
        self._hang_up_began = self._busy_at = math.inf

    @property
    def is_active(self) -> bool:
        """Whether the passing of playback matters to it."""
        awaited = self._conversation.directions or self._conversation.unheard or self.given.untold
        return bool(awaited or self._controls.hanging_up) and not self._stopped

    @property
    def is_playing(self) -> bool:
        return bool(self.given.playing or self._conversation.unheard)

    @property
    def is_guarding(self) -> bool:
        outbox, causes = self._ledger.outbox, self._conversation.causes
        return any(
            id in outbox.asked
            or id == self.given.playing
            or id not in causes()
            or any(id in cut_off and self._speaker.has_audio_of(said) for said, cut_off in outbox.cut_off.items())
            for id, request in self._conversation.directions.items()
            if not request.interruptible
        )

    @property
    def silences_microphone(self) -> bool:
        controls = self._controls
        return controls.muted or controls.hanging_up or (bool(self._conversation.directions) and self.is_guarding)

    def stop(self) -> None:
        self._stopped, self.deadline = True, math.inf

    def advance(self, adapter: Adapter[Any] | None, microphone: Microphone) -> None:
        """`adapter` is that of the connection, if it is open."""
        is_blocked = adapter is not None and adapter.waits_for_result()
        self.given.caller_has_paused = adapter is None and microphone.has_paused  # no provider can say so
        button = microphone.button
        is_spoken_into = button.pressed_at <= button.sound_at and self._clock.now < button.held_until
        self.given.button_held_since = button.pressed_at if is_spoken_into else math.inf
        self.deadline = min(
            self._drop_filler(self._ledger.rounds.unfinished if is_blocked else (), self.awaited_by_tools),
            self.given.advance(in_order=adapter is not None and not is_blocked),
            self._follow_playback(),
        )
        self.given.tell()

    def caller_cuts_in(self) -> None:
        """Given audio that is cut takes with it what waits behind, however much of that has been read ahead."""
        if self.given.playing or any(map(self._speaker.has_audio_of, self.given.untold)):
            directions = self._conversation.directions.items()
            self.given.drop_waiting(but={id for id, request in directions if not request.interruptible})

    def tool_finished(self, call_id: str) -> None:
        self._busy_at = self._clock.now
        self._drop_filler([call_id], awaited=())

    def _drop_filler(self, call_ids: Container[str], awaited: Container[str]) -> float:
        """After the answer, "One moment" would make no sense. And a tool that waits for it would hold itself up."""
        ledger, causes, deadline = self._ledger, self._conversation.causes(), math.inf
        for id, request in list(self._conversation.directions.items()):
            can_wait = request.given or not (request.interruptible or id in awaited)
            is_unspoken = id in causes and id not in ledger.outbox.asked and not can_wait
            if is_unspoken and request.during and request.during in call_ids:
                if self._clock.now >= causes[id] + FILLER_SECONDS:
                    ledger.record(ev.ReplyGivenUp((id,), "silent", _TOO_LATE))
                else:
                    deadline = min(deadline, causes[id] + FILLER_SECONDS)
        return deadline

    def _follow_playback(self) -> float:
        speaker, now, deadline = self._speaker, self._clock.now, math.inf
        for id in list(self._conversation.unheard):
            end = speaker.playback.last_sign_at(id)
            if id not in self._conversation.unheard or speaker.is_withheld(id):
                continue
            if not speaker.has_audio_of(id):
                self._ledger.record(ev.PlaybackFinished(id))
            elif now >= end + REPORT_SECONDS:
                self._cut_playback()
            else:
                deadline = min(deadline, end if now < end else end + REPORT_SECONDS)
        return deadline

    def record_end(self, ended: ev.ResponseEnded) -> None:
        """A guarded reply that the provider cut short is owed still. Only the app's own cut settles it."""
        ledger, directions = self._ledger, self._conversation.directions
        guarded = tuple(id for id in ended.answers if id in directions and not directions[id].interruptible)
        response = ledger.lifecycle.responses.get(ended.response_id)
        again = guarded and ended.status == "interrupted" and ended.final and response and not response.cut
        if ended.status == "interrupted" and ended.final and not (again or self.is_guarding):
            self._speaker.leave_out_held_fragment(ended.response_id)
        ledger.record(structs.replace(ended, final=False) if again else ended)
        if again:
            ledger.record(ev.RequestLapsed(ended.answers, "it may not be interrupted"))

    def must_be_heard(self) -> list[str]:
        """The responses that a crash would leave in doubt."""
        directions, responses = self._conversation.directions, self._ledger.lifecycle.responses
        watched = {id for id, request in directions.items() if request.must_be_heard}
        return [*self._conversation.unheard, *(id for id, said in responses.items() if watched & {*said.answers})]

    def hangs_up(self) -> bool:
        """Whether a hang-up is due. It waits for as long as something is heard or held, or a tool runs."""
        ledger, speaker, now = self._ledger, self._speaker, self._clock.now
        if self._hang_up_began == math.inf:
            self._hang_up_began = self._busy_at = now
        is_running = any(call.started for call in ledger.rounds.unfinished.values())
        is_busy = is_running or speaker.playback.remote or speaker.is_withholding
        self._busy_at = max(now if is_busy else self._busy_at, speaker.playback.last_sign_at())
        end = speaker.finishes_at()
        conversation = self._conversation
        is_owed = conversation.causes() or conversation.directions or ledger.outbox.held or ledger.rounds.unfinished
        latest = min(self._busy_at + HANG_UP_SILENCE_SECONDS, self._hang_up_began + HANG_UP_SECONDS)
        self.deadline = min(self.deadline, latest, end or math.inf)
        return now >= latest or not (is_owed or end)
