"""The model's side of Gemini Live: how a turn begins, what it says, and the ways in which it ends.

A *turn* is all that one `turnComplete` closes. It holds one generation, or several with blocking calls between them.

    generating ──► calling (it waits for results) ──► answerable (they are in) ──► generating
    generating ──► spent (`generationComplete` is owed) ──► playing (`turnComplete` is owed)
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Literal

from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.gemini import frames
from turnlog.simulation.servers.gemini.line import Batch, Line
from turnlog.simulation.servers.gemini.sessions import Sessions
from turnlog.simulation.servers.gemini.transcripts import Transcripts
from turnlog.simulation.servers.truth import Bill, Call, Frame, Item, Json, Response

Phase = Literal["generating", "calling", "answerable", "spent", "playing"]
Cancels = Literal["none", "blocking", "all"]


@dataclass(eq=False)
class Turn:
    start: int  # the length of the conversation when it began
    response: Response  # the latest generation
    phase: Phase = "generating"
    visible: bool = False  # some generation of it has had output
    hinted: bool = False
    thought_tokens: int = 0
    awaited: Batch | None = None


def is_unasked(response: Response) -> bool:
    return any(item.kind == "speech" for item in response.answers)


@dataclass
class Turns:
    line: Line
    sessions: Sessions
    transcripts: Transcripts
    turn: Turn | None = None
    due: deque[list[Item]] = field(default_factory=deque)  # the prompt of each generation that is owed
    unanswered: list[Item] = field(default_factory=list)  # waits for the user to ask for a reply
    missed: list[Item] = field(default_factory=list)  # by the next generation
    cancelled_calls: list[Call] = field(default_factory=list)  # the model may make these again

    # Where the turn stands

    @property
    def generating(self) -> Response | None:
        return self.turn.response if self.turn and self.turn.phase == "generating" else None

    def in_phase(self, *phases: Phase) -> bool:
        return self.turn is not None and self.turn.phase in phases

    def require(self, *phases: Phase) -> Turn:
        if not (turn := self.turn) or turn.phase not in phases:
            raise RuntimeError(f"This move needs a turn that is {phases[0]}, not {turn.phase if turn else 'absent'}.")
        return turn

    def can_begin(self) -> bool:
        hears_speech = self.transcripts.speaking and self.line.setup.detects_voice
        return self.in_phase("answerable") or bool(self.due and not (self.turn or hears_speech))

    def can_finish(self) -> bool:
        response = self.generating
        return bool(response.words or response.calls) if response else self.in_phase("spent")

    def is_blank(self) -> bool:
        """A generation is under way, and has neither spoken nor called."""
        return self.generating is not None and not self.can_finish()

    def is_unseen(self) -> bool:
        return self.turn is not None and not self.turn.visible and self.in_phase("generating")

    # Moves

    @move(lambda turns: turns.can_begin(), weight=8)
    def begin(self) -> None:
        """Begin a generation that is due. Nothing shows until its first output."""
        if not self.can_begin():
            raise RuntimeError("No generation can begin: none is due, a turn is open, or the user is speaking.")
        if (turn := self.turn) and turn.awaited:
            turn.response = self._respond(turn.awaited.results)
            turn.phase, turn.awaited, turn.hinted = "generating", None, False
        else:
            self.open_turn(self.due.popleft())

    @move(lambda turns: turns.is_blank() and not turns.turn.hinted and frames.hint(turns.line.setup), weight=1)
    def hint(self) -> None:
        """Send now the empty frame that otherwise comes right before the first output. It does not count as shown."""
        turn = self.require("generating")
        if not turn.hinted and (hint := frames.hint(self.line.setup)):
            self.line.send(hint)
        turn.hinted = True

    @move(lambda turns: turns.line.setup.thinks_aloud and turns.is_blank())
    def think(self) -> None:
        thought = {"text": f"**Planning**\n\n{self.line.word('t')}", "thought": True}
        self.require("generating").thought_tokens += self.line.tokens()
        self.output(frames.content(modelTurn=frames.model_turn(self.line.setup, thought)))

    @move(lambda turns: turns.generating, weight=8)
    def say(self, text: str | None = None, ms: int = 200, *, last: bool = False) -> None:
        line, turn = self.line, self.require("generating")
        response = turn.response
        text = (" " if response.words else "") + line.word("w") if text is None else text
        if not (payloads := frames.speech(line.setup, text, ms)):
            return
        if last:
            payloads.insert(1, frames.TRANSCRIPT_END)
        response.words.append((self.output(*payloads, audio_ms=ms if line.setup.speaks else 0), text))
        turn.phase = "spent" if last else turn.phase
        line.note("8760", response.calls)
        line.note("8760-accepted", any(call.id not in line.session.open_calls for call in response.calls))

    @move(lambda t: t.generating and t.line.setup.model.modern and t.line.setup.transcribes_output, weight=1)
    def say_without_audio(self, text: str | None = None) -> None:
        self.say(text, 0)

    @move(lambda turns: turns.generating and frames.brackets_transcript(turns.line.setup))
    def say_last(self, text: str | None = None, ms: int = 200) -> None:
        """The cascade model ends its transcript before the audio for it comes."""
        self.say(text, ms, last=True)

    @move(lambda turns: turns.can_finish(), weight=6)
    def finish(self) -> None:
        """Send `generationComplete`. The bill comes with `complete_turn`."""
        if self.in_phase("calling", "answerable"):
            return  # its calls have ended the generation, and no frame marks that
        turn = self.require("generating", "spent")
        if turn.phase == "generating":
            self.end_output()
        end(turn.response, self.line.send(frames.content(generationComplete=True)), "completed")
        turn.phase = "playing"

    @move(lambda t: t.line.setup.model.extended_thinking and t.generating and t.generating.words, weight=8)
    def finish_filler(self) -> None:
        """What extended thinking has said was filler: the turn will end `IN_PROGRESS`, and another will follow."""
        self.require("generating").response.final = False
        self.finish()

    @move(lambda turns: turns.in_phase("playing"), weight=6)
    def complete_turn(self) -> None:
        """Playback is thought to be over: send `turnComplete` with the bill."""
        self.transcripts.catch_up(self.require("playing").response.saw)
        self.overtake_transcript()

    @move(lambda turns: turns.in_phase("playing") and turns.transcripts.unfinished, weight=4)
    def overtake_transcript(self) -> None:
        """Complete the turn before the transcript that it answers. Google's SDK promises no order."""
        turn = self.require("playing")
        if not turn.response.final:
            self.due.appendleft(list(turn.response.answers))
        self._send_turn_complete(turn, None, in_progress=not turn.response.final)

    @move(lambda turns: turns.line.setup.model.modern or turns.line.setup.resumption is not None, weight=1)
    def issue_handle(self) -> None:
        """Send a resumption handle. During a turn, the older models send an update without one."""
        if self.turn and not self.line.setup.model.modern:
            self.line.send({"sessionResumptionUpdate": {"resumable": False}})
        else:
            self.sessions.send_handle(self.turn.start if self.turn else len(self.line.conversation))

    # For the other parts

    def ask(self, prompt: list[Item], *, apart: bool) -> None:
        """Owe a generation: one of its own if `apart`, else one for this and all else that is owed."""
        if not apart:
            prompt = [item for waiting in self.due for item in waiting] + prompt
            self.due.clear()
        self.due.append(prompt)

    def end_user_turn(self, *, apart: bool = False) -> None:
        """Owe a reply to all that the user has said or typed since the last."""
        session, prompt, self.unanswered = self.line.session, self.unanswered, []
        if not session.stale_calls:
            self.ask(prompt, apart=apart)
            return
        call = session.calls[session.stale_calls[0]]
        self.line.refusal(f"input swallowed: the resumed session was stuck on the call {call.id}", call.completed)
        while session.stale_calls:
            del session.open_calls[session.stale_calls.pop()]

    def open_turn(self, prompt: list[Item]) -> Turn:
        line = self.line
        self.turn = turn = Turn(len(line.conversation), self._respond(prompt))
        turn.response.saw = [item for item in turn.response.saw if item in prompt or item not in self.missed]
        self.missed = []
        if is_unasked(turn.response):
            line.note("SIM-2b")
            line.note("8763c #3", line.session.open_calls)
        return turn

    def _respond(self, prompt: list[Item]) -> Response:
        line = self.line
        calls = [line.session.calls.get(item.call_id or "") for item in prompt]
        tools = [line.setup.tools.get(call.name) for call in calls if call]
        count = sum(not tool.blocking for tool in tools if tool)
        line.note("SIM-17", count > 1 and line.setup.model.extended_thinking)
        line.note("SIM-19", count > 2 or (count == 2 and len(prompt) > len(tools)))
        return line.respond(prompt)

    def output(self, *payloads: Json, audio_ms: int = 0) -> Frame:
        """Send frames of the generation under way, and return the first. Any audio is in the last."""
        self.hint()
        turn = self.require("generating")
        sent = [self.line.send(payload) for payload in payloads]
        turn.response.audio += [(sent[-1], audio_ms)] if audio_ms else []
        turn.visible = True
        if not turn.response.shown:
            turn.response.shown = sent[0]
            if self.line.setup.model.modern:
                self.issue_handle()
        return sent[0]

    def end_output(self) -> None:
        if frames.brackets_transcript(self.line.setup):
            self.hint()
            self.line.send(frames.TRANSCRIPT_END)
        self.require("generating").phase = "spent"

    def close_turn(self, turn: Turn, reason: str | None = None) -> Frame:
        self.transcripts.catch_up(turn.response.saw)
        return self._send_turn_complete(turn, reason, in_progress=False)

    def _send_turn_complete(self, turn: Turn, reason: str | None, *, in_progress: bool) -> Frame:
        setup, scale = self.line.setup, self.line.tokens()
        input_tokens, output_tokens = 100 + 3 * scale, 10 + scale
        bill = frames.usage(setup, input_tokens, output_tokens, turn.thought_tokens)
        frame = self.line.send(frames.turn_complete(setup, reason, in_progress=in_progress) | bill)
        turn.response.bills.append(Bill(frame, input_tokens, output_tokens))
        self.turn = None
        if not setup.model.modern and setup.resumption is not None:
            self.issue_handle()
        return frame

    def drop_turn(self) -> Response:
        """End it without a `turnComplete`."""
        response, self.turn = self.require("generating", "playing").response, None
        self.transcripts.catch_up(response.saw)
        return response

    def cut(self, cancels: Cancels, *, by_user: bool = True) -> list[Item]:
        """Cut off the turn under way. Returns the inputs that it leaves for the next reply to take up."""
        line, model = self.line, self.line.setup.model
        # The real model starts the moment it is asked, so what is due here is under way there.
        if self.in_phase("answerable") or (line.variant.every_turn_completes and self.can_begin()):
            self.begin()
        self._cancel_calls(cancels)
        if not (turn := self.turn):
            return []
        response = turn.response
        if turn.visible or line.variant.every_turn_completes:
            unseen = not response.shown
            end(response, frame := line.send(frames.content(interrupted=True)), "cancelled")
            line.truth.barge_ins += [frame] if by_user else []
            if unseen and model.modern:
                self.issue_handle()
            self.close_turn(turn)
        else:
            self.drop_turn().status = "cancelled"
        if (response.words and response.final) or any(not call.voided for call in response.calls):
            return []
        # The results of a blocking round go down with its turn, and are never spoken.
        after_blocking = response is not line.conversation[turn.start] and not model.extended_thinking
        return [] if after_blocking else list(response.answers)

    def _cancel_calls(self, which: Cancels) -> None:
        session = self.line.session
        doomed = (id for id, batch in session.open_calls.items() if which == "all" or batch.blocking)
        if which != "none" and (ids := [id for id in doomed if id not in session.stale_calls]):
            frame = self.line.send({"toolCallCancellation": {"ids": ids}})
            self.cancelled_calls = [session.calls[id] for id in ids]
            for call in self.cancelled_calls:
                call.voided = frame
                del session.open_calls[call.id]


def end(response: Response, frame: Frame, status: Literal["completed", "cancelled", "incomplete", "failed"]) -> None:
    """A generation ends once: `interrupted` after `generationComplete` cuts only the playback."""
    if response.status == "open":
        response.status, response.ended, response.shown = status, frame, response.shown or frame
