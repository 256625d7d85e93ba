"""Each response is recorded once and whole, and ends as the provider ended it."""

import itertools
import math
import re
from collections import Counter

import turnlog
from turnlog.projections import entries as en
from turnlog.simulation.invariants import exemptions
from turnlog.simulation.invariants.endings import is_just_ahead_of_speech, reported_as_empty
from turnlog.simulation.invariants.evidence import (
    Observed,
    demand,
    given_up,
    read,
    read_tick,
    received_words,
    words,
)
from turnlog.simulation.servers.truth import Response

ev = turnlog.events
QUIET_SECONDS = 2
_STATUSES = {
    ev.ResponseEnded: "completed interrupted incomplete failed lost",
    ev.ReplyGivenUp: "interrupted failed refused blocked silent lost timed_out",
    ev.TranscriptEnded: "final failed given_up off",
    ev.ToolFinished: "ok error timed_out cancelled rejected blocked not_run unknown",
    ev.CallVoided: "interrupted failed blocked",
}
_NO_ROOM = "response_input_buffer_full"
_MISHAPS = ("failed", "incomplete", "lost")
_ENDINGS = {  # by the truth's status
    "completed": ("completed",),
    "cancelled": ("interrupted",),
    "failed": ("failed",),
    "incomplete": ("incomplete", "failed"),
}


def entries_of(call: Observed) -> list[en.AssistantEntry]:
    return [entry for entry in (*call.state.history, *call.state.pending) if isinstance(entry, en.AssistantEntry)]


def contents(call: Observed) -> None:
    entries = entries_of(call)
    recorded = Counter(word for entry in entries for word in words(entry.text))
    home = {key: entry for entry in entries for key in (*words(entry.text), *(c.call_id for c in entry.tool_calls))}
    authors: dict[str, Response] = {}
    given_up_at = given_up(call)
    for response in call.truth.responses:
        late = _read_after(response, given_up_at[response.id]) if response.id in given_up_at else ()
        said = [word for word in received_words(response) if word not in late]
        keys = said + [made.id for made in response.calls if read(made.completed) and made.id not in late]
        if not keys:
            continue
        demand(any(key in home for key in keys), "response.missing", f"the response with {keys}")
        demand(all(key in home for key in keys), "response.truncated", f"history lacks some of {keys}")
        demand(all(recorded[word] == 1 for word in said), "response.duplicated", f"some of {said} is there twice")
        order = [word for entry in entries for word in words(entry.text) if word in said]
        demand(order == said, "response.reordered", f"{said} is recorded as {order}")
        pieces = {home[key].id for key in keys}
        if len(pieces) > 1 and not call.is_split(response):
            demand(_paused(call, response), "response.duplicated", f"{keys} is in {len(pieces)} entries")
        for id in pieces:
            if authors.setdefault(id, response) is not response:
                ran_on = call.provider_of(response) == "gpt-live" and _runs_on(call, authors[id], response)
                demand(ran_on and call.excuse("short_pause"), "response.mixed", f"{id} holds {keys} and another's")
                authors[id] = response


def _read_after(response: Response, at: float) -> set[str]:
    """The words and calls that came while its socket was closing, after it had been given up."""
    said = {word for frame, text in response.words if frame.read_at > at - 0.001 for word in words(text)}
    return said | {made.id for made in response.calls if made.completed and made.completed.read_at > at - 0.001}


def _read_times(call: Observed, response: Response) -> list[float]:
    frames = [frame for frame, _ in response.words]
    return [at for at, frame in call.world.reads if frame in frames]


def _runs_on(call: Observed, earlier: Response, later: Response) -> bool:
    """The silence between two stretches is short. It counts anew when a backend finishes, and half in mid-sentence."""
    end = _read_times(call, earlier)[-1]
    start = min(frame.read_at for frame, _ in (*later.words, *later.audio))  # its sound can be ahead of its words
    ends = [response.ended for response in call.truth.responses if response.id]
    marks = [end, *(at for at, frame in call.world.reads if end < at < start and frame in ends), start]
    mid_sentence = "So " in "".join(text for _, text in earlier.words).rpartition(".")[2]
    pause = max(b - a for a, b in itertools.pairwise(marks))
    return min(pause, _pause_of_a_stalled_clock(call, earlier, later)) - 0.01 < QUIET_SECONDS * (1 + mid_sentence)


def _pause_of_a_stalled_clock(call: Observed, earlier: Response, later: Response) -> float:
    """The provider's time stands still while the client's audio is held up, and then only its own pause counts."""
    frames = [frame.payload for frame, _ in (*earlier.words[-1:], *later.words[:1]) if frame.read]
    match frames:
        case [{"end_ms": end_ms}, {"start_ms": start_ms}] if earlier.connection == later.connection:
            return float(start_ms - end_ms) / 1000
    return math.inf


def _paused(call: Observed, response: Response) -> bool:
    """One stretch of GPT-Live's speech looks like two after a long pause, a cut, or the start of a prompt's work."""
    if call.provider_of(response) != "gpt-live":
        return False
    times, frames = _read_times(call, response), [frame for frame, _ in response.words if frame.read]
    long_pause = any(b - a >= QUIET_SECONDS for a, b in itertools.pairwise(times))
    first, last = read_tick(frames[0]), read_tick(frames[-1])
    user_spoke = any(i.kind == "speech" and read(i.shown, last) and not read(i.shown, first) for i in call.truth.items)
    between = (frame for _, frame in call.world.reads if call.heard_again and first < read_tick(frame) < last)
    user_spoke |= any("input_transcript" in str(frame.payload) for frame in between)  # its words left the truth
    silenced = any(tick < last for tick in (*call.app.interruptions, *(tick for tick, _ in call.app.flagged)))
    earlier = [r for r in call.truth.responses if call.is_live_speech(r) and r.words and read(r.words[-1][0], first)]
    began = read_tick(earlier[-1].shown) if earlier and _runs_on(call, earlier[-1], response) else first
    work = [r for r in call.truth.responses if r.id and read(r.shown, last) and not read(r.shown, began)]
    if work and not long_pause:
        return call.excuse("unmarked_speech")
    return (long_pause or user_spoke or silenced) and call.excuse("long_silence")


def lifecycle(call: Observed) -> None:
    state: dict[str, str] = {}
    given: dict[str, bool] = {}
    for record in call.app.records:
        if known := _STATUSES.get(type(record.event)):
            demand(getattr(record.event, "status", "") in known.split(), "lifecycle", f"{record} has no such status")
        if isinstance(event := record.event, ev.ResponseStarted | ev.ResponseEnded):
            is_same = given.setdefault(event.response_id, event.given) == event.given
            demand(is_same, "lifecycle", f"{event} and its start differ on whose audio it is")
        match event:
            case ev.ResponseStarted():
                demand(event.response_id not in state, "lifecycle", f"{event.response_id} started twice")
                state[event.response_id] = "open"
            case (
                ev.TextGenerated() | ev.AudioBegan() | ev.CallAssembled() | ev.ArgumentsStreamed() | ev.ResponseEnded()
            ):
                demand(state.get(event.response_id) == "open", "lifecycle", f"{event} is outside its response")
                state[event.response_id] = "ended" if isinstance(event, ev.ResponseEnded) else "open"
    closed = call.state is call.app.session
    demand(not closed or "open" not in state.values(), "lifecycle", f"a response never ended: {state}")


def statuses(call: Observed) -> None:
    """Where a frame says how a response ended, history says the same, and does not call it a guess."""
    entries = {entry.id: entry for entry in entries_of(call)}
    for response in (r for r in with_marked_end(call) if r.id in entries):
        entry, allowed = entries[response.id or ""], _ENDINGS[response.status]
        if reported_as_empty(response):
            allowed = _ENDINGS["cancelled"]
        elif entry.inferred and exemptions.speech_followed_an_empty_end(call, response):
            allowed += ("interrupted",)
        elif not (response.words or is_just_ahead_of_speech(call, response)) and call.provider_of(response) == "xai":
            is_unnamed = response.status == "cancelled" and entry.status == "completed" and entry.inferred
            allowed += ("completed",) * (is_unnamed and call.excuse("unnamed_cut"))
        is_over_on_xai = call.provider_of(response) == "xai" and call.is_gone(response)
        if is_over_on_xai and "response.done" not in str(response.ended and response.ended.payload):
            allowed += ("lost",)  # it never ends a reply that speech cut
        earlier = (frame for _, frame in call.world.reads if read(frame, read_tick(response.ended)))
        if response.status == "failed" and call.is_gone(response) and any(_NO_ROOM in str(f.payload) for f in earlier):
            allowed += ("lost",)  # an error that names nothing may follow from the one that ended the connection
        demand(entry.status in allowed, "response.status", f"{entry.id} was {response.status}, not {entry.status}")
        demand(entry.error or entry.status not in _MISHAPS, "response.status", f"{entry} has no error")
        reasons = re.findall(r"'(?:code|reason)': '(\w+)'", str(response.ended and response.ended.payload))
        is_named = not (reasons and entry.error and entry.status == "failed") or entry.error.code in reasons
        demand(is_named, "response.status", f"{entry.id} failed for {reasons}, not for {entry.error}")
        is_plain = call.provider_of(response) in ("openai", "azure") and response.requested
        is_plain &= not any(read(later.shown, read_tick(response.ended)) for later in _after(call, response))
        demand(not (is_plain and entry.inferred), "response.status", f"the end of {entry.id} was no guess")


def _after(call: Observed, response: Response) -> list[Response]:
    return call.truth.responses[call.truth.responses.index(response) + 1 :]


def losses(call: Observed) -> None:
    """What a drop cut short is not recorded as complete. No frame ends GPT-Live's speech, so that may have been."""
    entries = entries_of(call)
    home = {key: entry for entry in entries for key in (entry.id, *words(entry.text))}
    for response in (r for r in call.truth.responses if call.is_gone(r) and not read(r.ended)):
        entry = home.get(response.id or "".join(received_words(response)[-1:]))
        if entry and not (call.is_live_speech(response) or call.is_split(response)):
            is_right = entry.status == "interrupted" or (entry.status in _MISHAPS and entry.error)
            demand(is_right, "response.status", f"{entry} never came to its end")


def channels(call: Observed) -> None:
    """What a backend writes is kept apart from what is said."""
    work = {r.id: call.provider_of(r) == "gpt-live" for r in call.truth.responses if r.id}
    for start in call.logged(ev.ResponseStarted):
        demand(work.get(start.response_id, start.backend) == start.backend, "response.mixed", f"{start} is mistaken")
    backends = {start.response_id for start in call.logged(ev.ResponseStarted) if start.backend}
    for piece in call.logged(ev.TextGenerated):
        is_right = (piece.channel == "backend") == (piece.response_id in backends)
        demand(is_right, "response.mixed", f"{piece} is on the wrong channel")


def stops(call: Observed) -> None:
    """Gemini names no response, but it does say why it stopped one."""
    home = {word: entry for entry in entries_of(call) for word in words(entry.text)}
    for response in (r for r in call.truth.responses if read(r.ended) and not call.is_split(r)):
        said = str(response.ended and response.ended.payload)
        reason = re.search(r"'turnCompleteReason': '(?!NEED_MORE)(\w+)'", said)
        if reason and (entry := home.get("".join(received_words(response)[-1:]))):
            is_right = entry.status == "failed" and entry.error and entry.error.code == reason[1]
            demand(is_right, "response.status", f"{entry} was stopped for {reason[1]}")


def with_marked_end(call: Observed) -> list[Response]:
    ended = (response for response in call.truth.responses if response.id and read(response.ended))
    abandoned = given_up(call)
    return [response for response in ended if response.id not in abandoned and not call.is_split(response)]
