"""A wait returns when the provider's own record shows why, and no later than when nothing more can come."""

import functools
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING

import turnlog
from turnlog.simulation.app import Input, Wait
from turnlog.simulation.invariants import answers, blind_spots, mishaps
from turnlog.simulation.invariants.evidence import demand, read, read_tick, time_of
from turnlog.simulation.servers.truth import Item, Response

if TYPE_CHECKING:
    from turnlog.simulation.call import Call


def hangs(call: "Call") -> None:
    for wait in call.app.waits:
        subject = f"the wait for {wait.to.text or wait.to.id}" if wait.to else "a wait"
        demand(wait.done, "wait.hang", f"{subject} is open, with {call.session.owed} owed")
        timed_out = wait.reply is not None and wait.reply.status == "timed_out"
        demand(not timed_out or call.judge.provider_stalled, "wait.hang", f"only the timeout ended {subject}")


def early(call: "Call", wait: Wait) -> None:
    """Called in the step in which the wait returned."""
    if wait.reply is None or wait.reply.status in ("closed", "timed_out"):
        return
    if wait.to:
        justified = _input_is_settled(call, wait.to, wait.at, wait.reply)
        demand(justified, "wait.early", f"{wait.reply} came for {wait.to.text or wait.to.id} before its answer")
        return
    for input in call.app.inputs:
        still_open = input.tick < wait.tick and input.wait is not None and not input.wait.done
        demand(not still_open, "wait.early", f"a wait returned while {input.text or input.id} was owed")
    if call.app.speech_was_blocked:
        return  # nothing is owed for blocked speech, nor for the responses to it
    for response in _unfinished_responses(call, wait.tick):
        justified = _was_let_go(call, read_tick(response.shown), [response])
        justified = justified or blind_spots.runs_on_from_interrupted_speech(call, response)
        demand(justified, "wait.early", f"a wait returned before the end of {response.id or response.words}")
    for speech in _unanswered_speech(call, wait.tick):
        justified = _was_let_go(call, read_tick(speech.shown), None)
        demand(justified, "wait.early", f"a wait returned before the reply to the speech {speech.text}")


def _input_is_settled(call: "Call", input: Input, since: float, reply: turnlog.Reply) -> bool:
    failed_over = len(call.models) > 1 and reply.error is not None and reply.error.code == "unsupported"
    audio_was_lost = input.text is None and any(at > input.tick for at in call.world.losses)
    if reply.status == "refused" and (input.may_be_empty or audio_was_lost or failed_over):
        return True
    if reply.status == "blocked" and call.app.speech_was_blocked:
        return True  # one response can answer both that speech and a later input
    work = answers.work_for(call, input)
    return (
        reply.status in mishaps.statuses_since(call, input.tick, work)
        or answers.input_answered(call, input)
        or blind_spots.could_not_tell(call, input.tick, since, work)
        or (input.text is not None and blind_spots.answered_out_of_turn(call, answers.holding(input.text)))
        or blind_spots.request_crossed_further_work(call, input, reply.response_ids)
        or blind_spots.delegations_are_confused(call)
    )


def _was_let_go(call: "Call", since: int, work: list[Response] | None) -> bool:
    """A wait for everything returns only its last reply, so the status of this one is not known."""
    return bool(mishaps.statuses_since(call, since)) or blind_spots.could_not_tell(
        call, since, time_of(call, since), work
    )


def _unfinished_responses(call: "Call", tick: int) -> Iterator[Response]:
    """Among those that the client knew of at `tick`."""
    for response in call.truth.responses:
        if read(response.shown, tick) and response.status != "lost" and not answers.complete(call, response):
            yield response


def _unanswered_speech(call: "Call", tick: int) -> Iterator[Item]:
    """Likewise. Only voice detection makes speech owed, and only on the connection that heard it."""
    if not call.settings.get("turn_detection", True):
        return
    for item in call.truth.items:
        known = item.kind == "speech" and read(item.shown, tick) and item.connection == call.server.connection
        cleared = item.sent_tick <= call.judge.cleared_at + 1 or read(item.shown, call.judge.cleared_at)
        if known and not cleared:
            subject = functools.partial(operator.is_, item)
            if not (answers.answered(call, subject) or blind_spots.answered_out_of_turn(call, subject)):
                yield item
