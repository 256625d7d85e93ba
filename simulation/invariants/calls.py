"""The model's calls are recorded as it made them, whole or broken, from their first piece to their approval."""

import turnlog
from turnlog.projections import entries as en
from turnlog.simulation.invariants.evidence import Observed, demand, given_up, read, words
from turnlog.simulation.invariants.responses import entries_of, with_marked_end

ev = turnlog.events
_ENDS = (ev.CallAssembled, ev.CallRejected, ev.CallRepeated)


def recorded(call: Observed) -> None:
    """One that never became whole is in history as that."""
    entries = {entry.id: entry for entry in entries_of(call)}
    hosted = {event.call_id for event in call.logged(ev.CallAssembled) if event.hosted}
    for response in with_marked_end(call):
        parts = entries[response.id].parts if response.id in entries else ()
        count = sum(isinstance(p, en.ToolCall | en.RejectedCallPart) and p.call_id not in hosted for p in parts)
        made = sum(not each.hosted for each in response.calls)
        demand(count == made, "response.call", f"{response.id} made {made} calls, and has {count}")
    known = call.made
    shown: list[ev.CallAssembled | ev.ApprovalRequested | ev.CallRejected] = [*call.logged(ev.CallRejected)]
    for event in (*shown, *call.logged(ev.CallAssembled), *call.logged(ev.ApprovalRequested)):
        if (own := known.get(event.call_id or "")) and not own.hosted:
            is_right = event.name == own.name and (event in shown or event.arguments == own.arguments)
            demand(is_right and not getattr(event, "redacted", False), "response.call", f"{event} is not {own}")
    for void in (void for void in call.logged(ev.CallVoided) if void.call_id not in hosted):
        is_right = void.status != "interrupted" or not {"gemini", "vertex"}.isdisjoint(call.world.providers)
        demand(is_right, "response.call", f"{void} would stop a tool that no provider has taken back")


def streamed(call: Observed) -> None:
    """An app may show the pieces of arguments as they come, so they are their call's, and each call comes to an end."""
    pieces = call.logged(ev.ArgumentsStreamed)
    ends = (record.event for record in call.app.records if isinstance(record.event, _ENDS))
    stalled = given_up(call)  # then the response's end is that of its calls
    left_open = {p.call_id for p in pieces if p.response_id not in stalled} - {None, *(end.call_id for end in ends)}
    may_go_on = call.app.process or call.goes_on_without_us
    demand(may_go_on or not left_open, "response.call", f"{left_open} is neither whole nor rejected")
    frames = (str(frame.payload) for _, frame in call.world.reads) if call.made else ()
    sent_in_pieces = {word for frame in frames if "function_call_arguments.delta'" in frame for word in words(frame)}
    for response in with_marked_end(call):
        for position, made in enumerate(each for each in response.calls if not each.hosted):
            own, keys = [piece for piece in pieces if piece.call_id == made.id], words(str(made.arguments))
            is_right = words("".join(piece.text for piece in own)) == keys if own else sent_in_pieces.isdisjoint(keys)
            is_right &= all((piece.name, piece.position) == (made.name, position) for piece in own)
            demand(is_right or not made.completed, "response.call", f"{own} was streamed for {made}")


def second_chance(call: Observed) -> None:
    """Called at rest. A call that came out broken does not leave the caller in silence, unless the next does too."""
    earlier, last = call.truth.responses[:-1], next(reversed(call.truth.responses), None)
    if not (last and read(last.ended) and last.status == "completed") or call.is_gone(last):
        return
    is_first = all(made.completed for response in earlier for made in response.calls)
    refusals = call.logged(ev.InputRejected) or call.truth.turned_down  # a later prompt takes over, or the app is told
    was_stopped = call.cuts or call.app.flagged or call.timeouts or refusals or "limits" in call.settings
    is_broken = any(not (made.completed or made.hosted) for made in last.calls)
    demand(was_stopped or not (is_first and is_broken), "reply.retry", "nothing was said after a broken call")
