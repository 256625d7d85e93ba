"""The ways in which a turn ends without its answer, or a connection for no fault of the client's."""

from dataclasses import dataclass

from turnlog.simulation.servers.base import move
from turnlog.simulation.servers.gemini import frames
from turnlog.simulation.servers.gemini.line import Line
from turnlog.simulation.servers.gemini.turns import Turns, end, is_unasked


@dataclass
class Faults:
    line: Line
    turns: Turns

    @move(lambda faults: faults.turns.is_blank(), weight=1, fault=True)
    def finish_empty(self) -> None:
        self.turns.finish()

    @move(lambda faults: faults.line.setup.proactive and faults.turns.is_unseen(), weight=1, fault=True)
    def stay_silent(self) -> None:
        """Decline to answer, with only a `turnComplete`."""
        turn = self.turns.require("generating")
        reason = "NEED_MORE_INPUT" if is_unasked(turn.response) else None
        end(turn.response, self.turns.close_turn(turn, reason), "completed")

    @move(lambda faults: faults.line.setup.proactive and faults.turns.is_unseen(), weight=1, fault=True)
    def ignore(self) -> None:
        """Decline to answer, with no frame at all."""
        self.turns.drop_turn().status = "completed"

    @move(lambda faults: faults.turns.is_unseen() and is_unasked(faults.turns.generating), weight=1, fault=True)
    def wait_for_input(self) -> None:
        """Expect the user to go on, and answer all of it then."""
        response = self.turns.drop_turn()
        end(response, self.line.send(frames.content(waitingForInput=True)), "completed")
        self.turns.unanswered[:0] = response.answers

    @move(lambda faults: faults.turns.generating and faults.line.setup.tools, weight=1, fault=True)
    def garble_call(self) -> None:
        """The model writes a call that does not parse. The client sees only the reason."""
        turn = self.turns.require("generating")
        end(turn.response, self.turns.close_turn(turn, "MALFORMED_FUNCTION_CALL"), "failed")

    @move(lambda faults: faults.turns.generating, weight=1, fault=True)
    def stop_for_safety(self, reason: str | None = None) -> None:
        """A filter stops the output or, if nothing was said, rejects the input."""
        turn = self.turns.require("generating")
        spoke = bool(turn.response.words)
        reason = reason or ("GENERATED_AUDIO_SAFETY" if spoke else "PROHIBITED_INPUT_CONTENT")
        end(turn.response, self.turns.close_turn(turn, reason), "incomplete" if spoke else "failed")

    @move(lambda faults: True, weight=1, fault=True)
    def crash(self) -> None:
        self.line.close(1011, "Internal error encountered.")

    @move(lambda faults: True, weight=1, fault=True)
    def overload(self) -> None:
        self.line.close(1011, "Resource has been exhausted (e.g. check quota).")

    @move(lambda faults: any(response.bills for response in faults.line.truth.responses), weight=1, fault=True)
    def refuse_at_random(self, code: int | None = None) -> None:
        """Close as if a frame were wrong. Both reasons are reported from healthy calls."""
        code = code or 1007 + self.line.serial() % 2
        self.line.close(code, "Unsupported audio content type." if code == 1007 else "Operation is not implemented.")

    @move(lambda faults: True, weight=1, fault=True)
    def exhaust_quota(self) -> None:
        """Close for a reason that no redial cures."""
        self.line.note("SIM-15", self.turns.turn and self.turns.due)
        self.line.close(1011, "RESOURCE_EXHAUSTED: You exceeded your current quota.")
