"""The model's side of Gemini Live: how a turn begins, what it says, and the ways in which it ends."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Literal

from turnlog.simulation.servers import gemini_frames as frames
from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.gemini_connection import GeminiConnection
from turnlog.simulation.servers.gemini_state import Phase, Turn
from turnlog.simulation.servers.truth import Bill, Frame, Item, Json, Response

Cancels = Literal["none", "blocking", "all"]


def is_unasked(response: Response) -> bool:
    return any(item.kind == "speech" for item in response.answers)


class GeminiTurns(GeminiConnection):
    @property
    def generating(self) -> Response | None:
        turn = self._floor.turn
        return turn.response if turn and turn.phase == "generating" else None

    @move(lambda server: server._can_begin(), weight=8)
    def begin(self) -> None:
        """Begin a generation that is due. Nothing shows until its first output."""
        floor = self._floor
        if not self._can_begin():
            raise RuntimeError("No generation can begin: none is due, a turn is open, or the user is speaking.")
        if floor.turn and floor.turn.awaited:
            self._answer_results(floor.turn, floor.turn.awaited.results)
        else:
            self._open_turn(floor.due.popleft())

    @move(lambda server: server._is_blank() and not server._floor.turn.hinted and frames.hint(server.setup), weight=1)
    def hint(self) -> None:
        """Send now the empty frame that otherwise comes right before the first output. It does not count as shown."""
        turn = self._turn("generating")
        if not turn.hinted and (hint := frames.hint(self.setup)):
            self._send(hint)
        turn.hinted = True

    @move(lambda server: server.setup.thinks_aloud and server._is_blank())
    def think(self) -> None:
        thought = {"text": f"**Planning**\n\n{self._word('t')}", "thought": True}
        self._turn("generating").thought_tokens += self._serial()
        self._output(frames.content(modelTurn=frames.model_turn(self.setup, thought)))

    @move(lambda server: server.generating, weight=8)
    def say(self, text: str | None = None, ms: int = 200) -> None:
        self._say(text, ms)

    @move(lambda server: server.generating and server.setup.model.modern and server.setup.transcribes_output, weight=1)
    def say_without_audio(self, text: str | None = None) -> None:
        self._say(text, 0)

    @move(lambda server: server.generating and frames.brackets_transcript(server.setup))
    def say_last(self, text: str | None = None, ms: int = 200) -> None:
        """The cascade model ends its transcript before the audio for it comes."""
        self._say(text, ms, last=True)

    @move(lambda server: server._can_finish(), weight=6)
    def finish(self) -> None:
        """Send `generationComplete`. The bill comes with `complete_turn`."""
        if self._in_phase("calling", "answerable"):
            return  # its calls have ended the generation, and no frame marks that
        turn = self._turn("generating", "spent")
        if turn.phase == "generating":
            self._end_output()
        _end(turn.response, self._send(frames.content(generationComplete=True)), "completed")
        turn.phase = "playing"

    @move(lambda server: server._is_blank(), weight=1, fault=True)
    def finish_empty(self) -> None:
        self.finish()

    @move(lambda server: server._can_stall())
    def finish_filler(self) -> None:
        """What extended thinking has said was filler: the turn will end `IN_PROGRESS`, and another will follow."""
        self._turn("generating").response.final = False
        self.finish()

    @move(lambda server: server._in_phase("playing"), weight=6)
    def complete_turn(self) -> None:
        """Playback is thought to be over: send `turnComplete` with the bill."""
        turn = self._turn("playing")
        if not turn.response.final:
            self._floor.due.appendleft(list(turn.response.answers))
        self._close_turn(turn, in_progress=not turn.response.final)

    @move(lambda server: server.setup.proactive and server._is_unseen(), weight=1, fault=True)
    def stay_silent(self) -> None:
        """Decline to answer, with a bare `turnComplete`."""
        turn = self._turn("generating")
        _end(turn.response, self._close_turn(turn), "completed")

    @move(lambda server: server.setup.proactive and server._is_unseen(), weight=1, fault=True)
    def ignore(self) -> None:
        """Decline to answer, with no frame at all."""
        turn = self._turn("generating")
        self._finish_transcripts(turn.response.saw)
        turn.response.status = "completed"
        self._floor.turn = None

    @move(lambda server: server._is_unseen() and is_unasked(server.generating), weight=1, fault=True)
    def wait_for_input(self) -> None:
        """Expect the user to go on, and answer all of it then."""
        response = self._turn("generating").response
        self._finish_transcripts(response.saw)
        _end(response, self._send(frames.content(waitingForInput=True)), "completed")
        self._floor.unanswered[:0] = response.answers
        self._floor.turn = None

    @move(lambda server: server.generating and server.setup.tools, weight=1, fault=True)
    def garble_call(self) -> None:
        """The model writes a call that does not parse. The client sees only the reason."""
        turn = self._turn("generating")
        _end(turn.response, self._close_turn(turn, "MALFORMED_FUNCTION_CALL"), "failed")

    @move(lambda server: server.generating, weight=1, fault=True)
    def stop_for_safety(self, reason: str | None = None) -> None:
        """A filter stops the output or, if nothing was said, rejects the input."""
        turn = self._turn("generating")
        spoke = bool(turn.response.words)
        reason = reason or ("GENERATED_AUDIO_SAFETY" if spoke else "PROHIBITED_INPUT_CONTENT")
        _end(turn.response, self._close_turn(turn, reason), "incomplete" if spoke else "failed")

    @abstractmethod
    def _finish_transcripts(self, of: Sequence[Item]) -> None: ...

    def _in_phase(self, *phases: Phase) -> bool:
        return self._floor.turn is not None and self._floor.turn.phase in phases

    def _turn(self, *phases: Phase) -> Turn:
        turn = self._floor.turn
        if not turn or turn.phase not in phases:
            raise RuntimeError(f"This move needs a turn that is {phases[0]}, not {turn.phase if turn else 'absent'}.")
        return turn

    def _can_begin(self) -> bool:
        floor = self._floor
        return self._in_phase("answerable") or bool(floor.due and not floor.turn and not floor.speaking)

    def _can_finish(self) -> bool:
        response = self.generating
        return bool(response.words or response.calls) if response else self._in_phase("spent")

    def _can_stall(self) -> bool:
        return self.setup.model.extended_thinking and self.generating is not None and bool(self.generating.words)

    def _is_blank(self) -> bool:
        """A generation is under way, and has neither spoken nor called."""
        return self.generating is not None and not self._can_finish()

    def _is_unseen(self) -> bool:
        return self._floor.turn is not None and not self._floor.turn.visible and self._in_phase("generating")

    def _ask(self, prompt: list[Item], *, apart: bool) -> None:
        """Owe a generation: one of its own if `apart`, else one for this and all else that is owed."""
        due = self._floor.due
        if not apart:
            prompt = [item for waiting in due for item in waiting] + prompt
            due.clear()
        due.append(prompt)

    def _open_turn(self, prompt: list[Item]) -> Turn:
        floor = self._floor
        floor.turn = turn = Turn(len(self.conversation), self._respond(prompt))
        if floor.missed_video:
            turn.response.saw.remove(floor.missed_video)
            floor.missed_video = None
        if is_unasked(turn.response):
            self._note("SIM-2b")
            self._note("8763c #3", self._session.open_calls)
        self._note_results_answered(prompt)
        return turn

    def _answer_results(self, turn: Turn, results: list[Item]) -> None:
        turn.response, turn.phase, turn.awaited, turn.hinted = self._respond(results), "generating", None, False
        self._note_results_answered(results)

    def _note_results_answered(self, prompt: list[Item]) -> None:
        calls = [self._session.calls.get(item.call_id or "") for item in prompt]
        tools = [self.setup.tools.get(call.name) for call in calls if call]
        count = sum(not tool.blocking for tool in tools if tool)
        self._note("SIM-17", count > 1 and self.setup.model.extended_thinking)
        self._note("SIM-19", count > 2 or (count == 2 and len(prompt) > len(tools)))

    def _output(self, *payloads: Json) -> Frame:
        """Send frames of the generation under way, and return the first."""
        self.hint()
        turn = self._turn("generating")
        sent = [self._send(payload) for payload in payloads]
        turn.visible = True
        if not turn.response.shown:
            turn.response.shown = sent[0]
            if self.setup.model.modern:
                self.issue_handle()
        return sent[0]

    def _say(self, text: str | None, ms: int, *, last: bool = False) -> None:
        turn = self._turn("generating")
        response = turn.response
        if text is None:
            text = (" " if response.words else "") + self._word("w")
        if not (payloads := frames.speech(self.setup, text, ms)):
            return
        if last:
            payloads.insert(1, frames.content(outputTranscription={"finished": True}))
        response.words.append((self._output(*payloads), text))
        if last:
            turn.phase = "spent"
        self._note("8760", response.calls)
        self._note("8760-accepted", any(call.id not in self._session.open_calls for call in response.calls))

    def _end_output(self) -> None:
        if frames.brackets_transcript(self.setup):
            self.hint()
            self._send(frames.content(outputTranscription={"finished": True}))

    def _close_turn(self, turn: Turn, reason: str | None = None, *, in_progress: bool = False) -> Frame:
        self._finish_transcripts(turn.response.saw)
        serial = self._serial()
        input_tokens, output_tokens = 100 + 3 * serial, 10 + serial
        frame = self._send(
            frames.turn_complete(self.setup, reason, in_progress=in_progress)
            | frames.usage(self.setup, input_tokens, output_tokens, turn.thought_tokens)
        )
        turn.response.bills.append(Bill(frame, input_tokens, output_tokens))
        self._floor.turn = None
        if not self.setup.model.modern and self.setup.resumption is not None:
            self.issue_handle()
        return frame

    def _close_empty_turn(self, prompt: list[Item]) -> None:
        turn = self._open_turn(prompt)
        _end(turn.response, self._close_turn(turn), "completed")

    def _cut(self, cancels: Cancels) -> list[Item]:
        """Cut off the turn under way. Returns the inputs that it leaves for the next reply to take up."""
        floor = self._floor
        # The real model starts the moment it is asked, so what is due here is under way there.
        if self._in_phase("answerable") or (self.every_turn_completes and self._can_begin()):
            self.begin()
        self._cancel_calls(cancels)
        if not (turn := floor.turn):
            return []
        response = turn.response
        if turn.visible or self.every_turn_completes:
            unseen = not response.shown
            _end(response, self._send(frames.content(interrupted=True)), "cancelled")
            if unseen and self.setup.model.modern:
                self.issue_handle()
            self._close_turn(turn)
        else:
            self._finish_transcripts(response.saw)
            response.status = "cancelled"
            floor.turn = None
        if (response.words and response.final) or any(not call.voided for call in response.calls):
            return []
        # The results of a blocking round go down with its turn, and are never spoken.
        after_blocking = response is not self.conversation[turn.start] and not self.setup.model.extended_thinking
        return [] if after_blocking else list(response.answers)

    def _cancel_calls(self, which: Cancels) -> None:
        session = self._session
        ids = [
            id
            for id, batch in session.open_calls.items()
            if id not in self._floor.stale_calls and (which == "all" or (which == "blocking" and batch.blocking))
        ]
        if ids:
            frame = self._send({"toolCallCancellation": {"ids": ids}})
            self._floor.cancelled_calls = [session.calls[id] for id in ids]
            for call in self._floor.cancelled_calls:
                call.voided = frame
                del session.open_calls[call.id]


def _end(response: Response, frame: Frame, status: Literal["completed", "cancelled", "incomplete", "failed"]) -> None:
    """A generation ends once: `interrupted` after `generationComplete` cuts only the playback."""
    if response.status == "open":
        response.status, response.ended, response.shown = status, frame, response.shown or frame
