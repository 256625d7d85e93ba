"""xAI's turn-taking.

A turn joins the conversation when it starts, and is transcribed in snapshots. Its reply can begin before its stop; if
the caller then goes on, that reply never ends (all recorded). With push-to-talk a commit of speech is answered unasked,
but only at the server's next step, so a request can overtake it and a clear can cancel it (reported).
"""

from turnlog.simulation.servers import sound
from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.realtime.items import Items
from turnlog.simulation.servers.realtime.line import Line
from turnlog.simulation.servers.realtime.output import Outputs, Reply
from turnlog.simulation.servers.realtime.responses import Responses
from turnlog.simulation.servers.realtime.speech import Speech, Turn
from turnlog.simulation.servers.truth import Frame, Item, Json


class XaiSpeech(Speech):
    def __init__(self, line: Line, items: Items, outputs: Outputs, responses: Responses) -> None:
        super().__init__(line, items, outputs, responses)
        items.watchers.append(self._note_joined)
        self._early: Reply | None = None  # begun for the turn that is still being spoken
        self._voiced = False  # with push-to-talk, the buffer holds speech
        self._committing: Turn | None = None  # a commit that has arrived and has not been acted on
        self._nothing_new = False  # since committed audio was answered
        self._replied_to_speech = False  # for naming situations only
        self._transcribed: Turn | None = None
        self._last_turn: Turn | None = None  # to be committed

    @property
    def _transcribable(self) -> list[Turn]:
        return [turn for turn in self._transcribing if turn is not self._turn or turn.words_sent < len(turn.words)]

    @property
    def _may_go_on(self) -> bool:
        reply, turn = self._responses.current, self._last_turn
        is_to_it = reply and turn and reply.request is None and turn.item in reply.record.answers and not reply.outputs
        return bool(is_to_it and self._line.settings.detection and not self._turn)

    def proceed(self) -> bool:
        if self._committing:
            self.take_commit()
            return True
        return super().proceed()

    # Moves

    @move(lambda self: self._responses.due or (self._committing and not self._responses.active), weight=8)
    def begin(self) -> None:
        self.take_commit()
        self._responses.begin()

    @move(lambda self: self._transcribable, weight=4)
    def transcribe(self) -> None:
        self.take_commit()
        super().transcribe()

    @move(lambda self: self._speaking, weight=6)
    def user_stops(self) -> None:
        if self._early is None or self._early not in self._responses.replies:
            super().user_stops()
            return
        turn = self._open_turn
        self._emit_stop(turn)
        self._commit(turn)

    @move(lambda self: self._speaking and not self._responses.active, weight=3)
    def begin_early(self) -> None:
        """Begin the response to a turn before reporting that it stopped."""
        self._answer_unasked([self._open_turn.item])
        self._early = early = self._responses.active
        if early:  # it produces nothing until the turn that it answers is over
            early.is_held = lambda: self._speaking and self._early is early
        self._line.trigger("early_response")
        self._responses.begin()

    @move(lambda self: self._speaking and self._early in self._responses.replies, weight=2)
    def user_resumes(self, text: str | None = None) -> None:
        """The caller goes on: the start repeats with the same id, and the early response never ends."""
        turn = self._open_turn
        turn.item.text += " " + (self._line.word("s") if text is None else text)
        started = self._emit_start(turn)
        if self._early and self._early in self._responses.replies:
            self._abandon(self._early, started)
            self._take_back(self._early)

    @move(lambda self: self._may_go_on, weight=2)
    def user_goes_on(self, text: str | None = None, *, announced: bool = True) -> None:
        """Reopen a committed turn under its id. Its reply never ends, and its transcript comes again, whole."""
        reply, self._turn, self._early = self._responses.under_way, self._last_turn, None
        turn = self._open_turn
        turn.item.text += " " + (text or self._line.word("s"))
        if self._line.settings.transcribes and turn not in self._transcribing:
            self._transcribing.append(turn)
        self._take_back(reply)
        self._abandon(reply, self._emit_start(turn) if announced else self._emit_stop(turn))
        if not announced:
            self._commit(turn)
            self._answer_unasked([turn.item])

    @move(lambda self: self._may_go_on, weight=1)
    def user_goes_on_unannounced(self, text: str | None = None) -> None:
        """Likewise with no second `speech_started`, and so up to the commit."""
        self.user_goes_on(text, announced=False)

    @move(lambda self: self._voiced and not self._turn and not self._line.settings.detection, weight=4)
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
            if (active := self._responses.active) and active.begun:
                self._waiting.append(turn.item)
            else:
                self._answer_unasked([turn.item])

    @move(lambda self: self._turn in self._transcribing, weight=1)
    def mishear(self) -> None:
        """Send a snapshot of the open turn that a later one will revise."""
        self._snapshot(self._open_turn, self._line.word("s"))

    @move(lambda self: self._transcribed, weight=1, fault=True)
    def repeat_stale_transcript(self) -> None:
        """After a final transcript, add its item a second time and send an old snapshot."""
        turn, self._transcribed = self._transcribed, None
        if turn and (entry := self._items.entries.get(turn.id)):
            self._line.trigger("stale_transcript")
            self._items.announce(entry, None, done=False)
            self._emit_snapshot(turn, " ".join(turn.words[:1]))

    # Client frames

    def on_response_create(self, frame: Json) -> None:
        self._responses.on_response_create(frame, self._request)

    def _appended(self, audio: bytes, ms: float) -> None:
        self._line.stored.audio_ms += ms
        if self._line.settings.detection:
            return
        if self._responses.done_was_repeated:
            self._responses.done_was_repeated = False
            self._line.trigger("SIM-36")
        if not sound.is_loud(audio, self._line.settings.input[0]):
            return
        self._voiced, self._nothing_new, self._replied_to_speech = True, False, False
        if (active := self._responses.active) and active.begun:
            self._line.refusal("speech appended during a reply, which kills it", active.record.shown)
            self._turn = self._turn or self._pushed_turn()
            self._abandon(active, self._show_start(self._turn))

    def on_input_audio_buffer_commit(self, frame: Json) -> None:
        if self._line.settings.detection:
            self._line.trigger("F4")  # no acknowledgement, no error
        elif self._holds_speech:
            self._committing = self._turn = self._turn or self._pushed_turn()
            self._committed = self._committing.item
        else:
            self._line.trigger("F4")
            self._buffered_ms = 0

    def on_input_audio_buffer_clear(self, frame: Json) -> None:
        if self._turn and self._turn in self._transcribing:
            if self._line.variant.transcribes_cleared:
                self._line.trigger("SIM-37")
            else:
                self._transcribing.remove(self._turn)
        active = self._responses.active
        if active and not active.begun and active.request is None and not self._line.settings.detection:
            self._line.trigger("clear_cancels_reply")
            self._responses.replies.remove(active)
            self._take_back(active)
        self._voiced = self._nothing_new = False
        super().on_input_audio_buffer_clear(frame)

    def _request(self, request: Json) -> None:
        active = self._responses.active
        if self._line.settings.detection:
            if active and active.request is None:
                self._give_way(active)
        elif self._committing:
            self._answer_ahead_of_commit(request)
            return
        elif self._holds_speech and not active:
            self._commit_pushed(self._turn or self._pushed_turn())
        else:
            if self._replied_to_speech:
                self._line.trigger("SIM-30")
            if self._nothing_new:
                reason = "a request with nothing new after committed audio, which is dropped in silence"
                self._line.refusal(reason, self._last_turn.item.shown if self._last_turn else None)
                return
        self._responses.request(request)

    def _give_way(self, unasked: Reply) -> None:
        self._line.trigger("request_replaces_response")
        self._take_back(unasked)
        self._waiting = []
        if unasked.begun:
            self._responses.cancel(unasked, "client_cancelled")
            self._responses.take_cancel()
        else:
            self._responses.replies.remove(unasked)

    def _answer_ahead_of_commit(self, request: Json) -> None:
        self._line.trigger("request_overtakes_commit")
        self._responses.request(request)
        if (reply := self._responses.active) and self._committing:
            speech = self._committing.item
            self._responses.start(reply)
            if speech in reply.record.answers:  # it was noticed early, but the model has yet to be given it
                reply.record.answers.remove(speech)
                reply.record.saw.remove(speech)
                self._items.unanswered.append(speech)
        self.take_commit()

    def _note_joined(self, item: Item) -> None:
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
            self._responses.start(interrupted)
        if interrupted and self._line.variant.barge_in_completes:
            cut = not interrupted.outputs or any(output.open for output in interrupted.outputs)
            for output in interrupted.outputs:
                self._items.unlink(output.entry)
            self._responses.retire(interrupted, "cancelled" if cut else "completed")
            self._void_calls(interrupted, self._responses.report(interrupted, "completed"))
            self._line.trigger("barge_in_completes")
        self._show_start(turn)
        if interrupted and not self._line.variant.barge_in_completes:
            self._responses.cancel(interrupted, "turn_detected")

    def _show_start(self, turn: Turn) -> Frame:
        started = self._emit_start(turn)
        if turn.item.shown is None:
            turn.item.shown = self._items.announce(*self._admit(turn, "in_progress", ""), done=False)
        return started

    def _show_commit(self, turn: Turn) -> None:
        self._voiced, self._last_turn = False, turn
        if turn.item.shown is None:
            turn.item.shown = self._items.announce(*self._admit(turn, "in_progress", ""), done=False)
        ids = [entry.id for entry in self._items.chain]
        index = ids.index(turn.id) if turn.id in ids else 0
        self._line.emit(
            "input_audio_buffer.committed", item_id=turn.id, previous_item_id=ids[index - 1] if index else None
        )

    def _take_back(self, reply: Reply) -> None:
        """Leave what a response was to answer for the next one."""
        self._items.unanswered += [item for item in reply.record.answers if item not in self._items.unanswered]

    def _abandon(self, reply: Reply, sign: Frame) -> None:
        """Drop a response with no `response.done`, and so with no bill. Only `sign` shows that it is over."""
        self._line.trigger("response_abandoned")
        self._responses.retire(reply, "cancelled")
        reply.record.ended = sign
        self._void_calls(reply, sign)

    def _void_calls(self, reply: Reply, frame: Frame) -> None:
        for output in reply.open_calls:
            if output.call:
                output.call.voided = frame
                self._line.trigger("call_cut_off")

    def _transcribe(self, turn: Turn) -> None:
        if turn.words_sent < len(turn.words):
            turn.words_sent += 1
            self._snapshot(turn, " ".join(turn.words[: turn.words_sent]))
            return
        if turn.words_sent > 1:
            self._line.trigger("F11")
        self._finish_transcript(turn, status="completed")
        self._transcribed = turn

    def _snapshot(self, turn: Turn, text: str) -> None:
        turn.item.transcripts.extend((frame, text) for frame in self._emit_snapshot(turn, text))

    def _emit_snapshot(self, turn: Turn, text: str) -> tuple[Frame, Frame]:
        updated = self._emit_transcript("updated", turn, transcript=text)
        return updated, self._emit_transcript("completed", turn, transcript=text, status="in_progress")
