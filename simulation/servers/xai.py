"""Simulated xAI Grok Voice: the Realtime frames, with turn-taking of its own."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from turnlog.simulation.servers import sound
from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.realtime_output import Reply
from turnlog.simulation.servers.realtime_speech import Turn
from turnlog.simulation.servers.realtime_xai import XaiSession
from turnlog.simulation.servers.truth import Frame, Item, Json, Truth


class XaiServer(XaiSession):
    """Speech joins when it starts, is transcribed in snapshots, and is answered unasked even with push-to-talk."""

    VARIANTS: ClassVar[Mapping[str, Sequence[object]]] = {
        "barge_in_completes": (True, False),  # a reply that is talked over ends as `completed`, with no output
        "transcribes_cleared": (True, False),  # speech that was cleared after it joined still gets its transcript
        "cancels_by_id": (True, False),  # otherwise a cancel hits whichever response is active
        "truncates": (True, False),
        "closes_on_expiry": (False, True),
        "early_cancel_misses": (True, False),
        "answers_overlap": (False, True),
    }

    def __init__(
        self,
        truth: Truth | None = None,
        *,
        barge_in_completes: bool = True,
        transcribes_cleared: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(truth, **options)
        self.barge_in_completes = barge_in_completes
        self.transcribes_cleared = transcribes_cleared

    def _reset(self) -> None:
        super()._reset()
        self._early: Reply | None = None  # begun for the turn that is still being spoken
        self._voiced = False  # with push-to-talk, the buffer holds speech
        self._committing: Turn | None = None  # a commit that has arrived and has not been acted on
        self._nothing_new = False  # since committed audio was answered
        self._replied_to_speech = self._done_repeated = False  # for naming situations only
        self._transcribed: Turn | None = None

    @property
    def _current(self) -> Reply | None:
        # An early response produces nothing until the turn that it answers is over.
        waiting = self._early if self._speaking else None
        return next((reply for reply in self._replies if reply.begun and reply is not waiting), None)

    @property
    def _transcribable(self) -> list[Turn]:
        return [turn for turn in self._transcribing if turn is not self._turn or turn.words_sent < len(turn.words)]

    def proceed(self) -> bool:
        if self._committing:
            self.take_commit()
            return True
        return super().proceed()

    # Moves

    @move(lambda self: self._due or (self._committing and not self._active), weight=8)
    def begin(self) -> None:
        self.take_commit()
        super().begin()

    @move(lambda self: self._transcribable, weight=4)
    def transcribe(self) -> None:
        self.take_commit()
        super().transcribe()

    @move(lambda self: self._speaking, weight=6)
    def user_stops(self) -> None:
        if self._early is None or self._early not in self._replies:
            super().user_stops()
            return
        turn = self._open_turn
        self._emit_stop(turn)
        self._commit(turn)

    @move(lambda self: self._speaking and not self._active, weight=3)
    def begin_early(self) -> None:
        """Begin the response to a turn before reporting that it stopped."""
        self._answer_unasked([self._open_turn.item])
        self._early = self._active
        self._trigger("early_response")
        super().begin()

    @move(lambda self: self._speaking and self._early in self._replies, weight=2)
    def user_resumes(self, text: str | None = None) -> None:
        """The caller goes on: the start repeats with the same id, and the early response never ends."""
        turn = self._open_turn
        turn.item.text += " " + (self._word("s") if text is None else text)
        started = self._emit_start(turn)
        if self._early and self._early in self._replies:
            self._abandon(self._early, started)
            self._take_back(self._early)

    @move(lambda self: self._voiced and not self._turn and not self.settings.detection, weight=4)
    def notice_speech(self) -> None:
        """With push-to-talk, report the buffered speech and add its item ahead of the commit."""
        self._turn = self._pushed_turn()
        self._hear_start(self._turn, None)

    @move(lambda self: self._committing, weight=8)
    def take_commit(self) -> None:
        """Act on a push-to-talk commit. Any client frame but a request makes the server do so first."""
        if turn := self._committing:
            self._committing = None
            self._commit_pushed(turn)
            if (active := self._active) and active.begun:
                self._waiting.append(turn.item)
            else:
                self._answer_unasked([turn.item])

    @move(lambda self: self._turn in self._transcribing, weight=1)
    def mishear(self) -> None:
        """Send a snapshot of the open turn that a later one will revise."""
        self._snapshot(self._open_turn, self._word("s"))

    @move(lambda self: self._transcribed, weight=1, fault=True)
    def repeat_stale_transcript(self) -> None:
        """After a final transcript, add its item a second time and send an old snapshot."""
        turn, self._transcribed = self._transcribed, None
        if turn and (entry := self._entries.get(turn.id)):
            self._trigger("stale_transcript")
            self._announce(entry, None, done=False)
            self._emit_snapshot(turn, " ".join(turn.words[:1]))

    @move(lambda self: self._last_done, weight=1, fault=True)
    def repeat_done(self) -> None:
        super().repeat_done()
        self._done_repeated = True

    # Client frames

    def _handle(self, frame: Json) -> None:
        if frame["type"] != "response.create":
            self.take_commit()
        super()._handle(frame)

    def _appended(self, audio: bytes, ms: float) -> None:
        self._store.audio_ms += ms
        if self.settings.detection:
            return
        if self._done_repeated:
            self._done_repeated = False
            self._trigger("SIM-36")
        if not sound.is_loud(audio, self.settings.input[0]):
            return
        self._voiced, self._nothing_new, self._replied_to_speech = True, False, False
        if (active := self._active) and active.begun:
            self._refusal("speech appended during a reply, which kills it", active.record.shown)
            self._turn = self._turn or self._pushed_turn()
            self._abandon(active, self._show_start(self._turn))

    def _on_input_audio_buffer_commit(self, frame: Json) -> None:
        if self.settings.detection:
            self._trigger("F4")  # no acknowledgement, no error
        elif self._holds_speech:
            self._committing = self._turn = self._turn or self._pushed_turn()
            self._committed = self._committing.item
        else:
            self._trigger("F4")
            self._buffered_ms = 0

    def _on_input_audio_buffer_clear(self, frame: Json) -> None:
        if self._turn and self._turn in self._transcribing:
            if self.transcribes_cleared:
                self._trigger("SIM-37")
            else:
                self._transcribing.remove(self._turn)
        active = self._active
        if active and not active.begun and active.request is None and not self.settings.detection:
            self._trigger("clear_cancels_reply")
            self._replies.remove(active)
            self._take_back(active)
        self._voiced = self._nothing_new = False
        super()._on_input_audio_buffer_clear(frame)

    def _request(self, request: Json) -> None:
        active = self._active
        if self.settings.detection:
            if active and active.request is None:
                self._give_way(active)
        elif self._committing:
            self._answer_ahead_of_commit(request)
            return
        elif self._holds_speech and not active:
            self._commit_pushed(self._turn or self._pushed_turn())
        else:
            if self._replied_to_speech:
                self._trigger("SIM-30")
            if self._nothing_new:
                self._refusal("a request with nothing new after committed audio, which is dropped in silence")
                return
        super()._request(request)

    def _give_way(self, unasked: Reply) -> None:
        self._trigger("request_replaces_response")
        self._take_back(unasked)
        self._waiting = []
        if unasked.begun:
            self._cancel(unasked, "client_cancelled")
        else:
            self._replies.remove(unasked)

    def _answer_ahead_of_commit(self, request: Json) -> None:
        self._trigger("request_overtakes_commit")
        super()._request(request)
        if (reply := self._active) and self._committing:
            speech = self._committing.item
            self._begin(reply)
            if speech in reply.record.answers:  # it was noticed early, but the model has yet to be given it
                reply.record.answers.remove(speech)
                reply.record.saw.remove(speech)
                self._unanswered.append(speech)
        self.take_commit()

    def _joined(self, item: Item) -> None:
        super()._joined(item)
        self._nothing_new = self._replied_to_speech = False

    # Turns

    @property
    def _holds_speech(self) -> bool:
        return self._voiced or self._turn is not None

    def _commit_pushed(self, turn: Turn) -> None:
        if turn.item.shown is None:
            self._show_start(turn)
        self._emit_stop(turn)
        self._commit(turn)
        self._nothing_new = self._replied_to_speech = True

    def _hear_start(self, turn: Turn, interrupted: Reply | None) -> None:
        self._early = None
        if interrupted and not interrupted.begun:
            self._begin(interrupted)
        if interrupted and self.barge_in_completes:
            cut = any(output.open for output in interrupted.outputs)
            for output in interrupted.outputs:
                self._unlink(output.entry)
            self._retire(interrupted, "cancelled" if cut else "completed")
            self._void_calls(interrupted, self._report(interrupted, "completed"))
            self._trigger("barge_in_completes")
        self._show_start(turn)
        if interrupted and not self.barge_in_completes:
            self._cancel(interrupted, "turn_detected")

    def _show_start(self, turn: Turn) -> Frame:
        started = self._emit_start(turn)
        if turn.item.shown is None:
            turn.item.shown = self._announce(*self._admit(turn, "in_progress", ""), done=False)
        return started

    def _show_commit(self, turn: Turn) -> None:
        self._voiced = False
        if turn.item.shown is None:
            turn.item.shown = self._announce(*self._admit(turn, "in_progress", ""), done=False)
        ids = [entry.id for entry in self._chain]
        index = ids.index(turn.id) if turn.id in ids else 0
        self._emit("input_audio_buffer.committed", item_id=turn.id, previous_item_id=ids[index - 1] if index else None)

    def _take_back(self, reply: Reply) -> None:
        """Leave what a response was to answer for the next one."""
        self._unanswered += [item for item in reply.record.answers if item not in self._unanswered]

    def _abandon(self, reply: Reply, sign: Frame) -> None:
        """Drop a response with no `response.done`, and so with no bill. Only `sign` shows that it is over."""
        self._trigger("response_abandoned")
        self._retire(reply, "cancelled")
        reply.record.ended = sign
        self._void_calls(reply, sign)

    def _void_calls(self, reply: Reply, frame: Frame) -> None:
        for output in reply.open_calls:
            if output.call:
                output.call.voided = frame
                self._trigger("call_cut_off")

    def _describe(self, reply: Reply, status: str, output: list[Json]) -> Json:
        dropped = not reply.out_of_band and any(each.entry not in self._chain for each in reply.outputs)
        return super()._describe(reply, status, [] if dropped else output)

    def _transcribe(self, turn: Turn) -> None:
        if turn.words_sent < len(turn.words):
            turn.words_sent += 1
            self._snapshot(turn, " ".join(turn.words[: turn.words_sent]))
            return
        if turn.words_sent > 1:
            self._trigger("F11")
        self._finish_transcript(turn, status="completed")
        self._transcribed = turn

    def _snapshot(self, turn: Turn, text: str) -> None:
        turn.item.transcripts.extend((frame, text) for frame in self._emit_snapshot(turn, text))

    def _emit_snapshot(self, turn: Turn, text: str) -> tuple[Frame, Frame]:
        updated = self._emit_transcript("updated", turn, transcript=text)
        return updated, self._emit_transcript("completed", turn, transcript=text, status="in_progress")
