"""What the caller heard beyond the listener's chunks: the words before a cut, a phone line, and the app's own audio."""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import turnlog
from turnlog.projections.entries import CutEntry
from turnlog.simulation.invariants.evidence import (
    HANG_UP_PATIENCE_SECONDS,
    ROUNDING_SECONDS,
    Observed,
    demand,
    read,
    read_tick,
    received_words,
    words,
)
from turnlog.simulation.invariants.responses import entries_of
from turnlog.simulation.servers.truth import Response

ev = turnlog.events
_POLITE_SECONDS = 5


class _Stretch(NamedTuple):
    """Between a frame that began something and the first thing that ended it."""

    subject: str
    start: float
    end: float
    start_tick: int
    end_tick: float


def words_before_cuts(call: Observed) -> None:
    """They are whole. If each word of a response took as long, their number is about the true one."""
    entries, responses = {entry.id: entry for entry in entries_of(call)}, {r.id: r for r in call.truth.responses}
    in_chars = {cut.response_id for cut in call.logged(ev.PlaybackCut) if not (cut.heard_chars is None or cut.audio_ms)}
    for cut in (entry for entry in call.state.history if isinstance(entry, CutEntry)):
        demand(cut.response_id in entries, "audio.words", f"{cut} is of nothing that was said")
        heard, response = cut.heard_text.split(), responses.get(cut.response_id)
        if not response or response.id in in_chars or call.app.process or len({ms for _, ms in response.audio}) != 1:
            continue
        said = received_words(response)
        if entries[cut.response_id].text.split() == said and len(response.audio) >= len(response.words):
            demand({*heard} <= {*said}, "audio.words", f"{cut} ends within a word")
            count = sum(end <= cut.heard_ms for end in accumulate(ms for _, ms in response.audio))
            is_near = abs(len(heard) - min(count, len(said))) <= 1 + len(said) // 4  # some words have more letters
            demand(is_near, "audio.words", f"{count} words were heard, not {words(cut.heard_text)}")


def _stretches(call: Observed, opener: str, closers: tuple[str, ...], stops: list[int]) -> Iterator[_Stretch]:
    """On the Realtime protocol. A stop is a tick, which has no time: it gets that of the last frame before it."""
    reads = [(at, read_tick(frame), frame.payload) for at, frame in call.world.reads if isinstance(frame.payload, dict)]
    for number, (start, began, opening) in enumerate(reads):
        if opening.get("type") == opener:
            closes = [tick for _, tick, payload in reads[number:] if payload.get("type") in closers][:1]
            stop = min((tick for tick in (*closes, *stops, *call.world.losses) if tick > began), default=math.inf)
            end = max(at for at, tick, _ in reads if tick <= stop)
            yield _Stretch(opening.get("response_id", ""), start, end, began, stop)


def _last_queued(call: Observed, played: _Stretch) -> Response | None:
    others = (r for r in call.truth.responses if r.id != played.subject)
    behind = [r for r in others if played.start_tick in map(read_tick, r.playbacks)]
    return next((r for r in reversed(behind) if r.words and read(r.words[0][0], played.end_tick)), None)


def phone_line(call: Observed) -> None:
    """On an attached call the provider plays the audio, and says when it starts and stops."""
    app = call.app
    if "call_id" not in call.settings or app.process:
        return
    ends = ("output_audio_buffer.stopped", "output_audio_buffer.cleared")
    cuts = [(record.at, record.event) for record in app.records if isinstance(record.event, ev.PlaybackCut)]
    for played in _stretches(call, "output_audio_buffer.started", ends, [*call.cuts, *call.doubts]):
        if played.end_tick in call.cuts:
            reported, queued = app.interruptions.get(int(played.end_tick)), _last_queued(call, played)
            subject = queued.id if queued else played.subject
            own = [(at, cut.heard_ms) for at, cut in cuts if cut.response_id == subject]
            if queued:  # nothing says how long each is, so any of them may be the one that was playing
                is_right = any(ms <= max(reported or 0, (at - played.start) * 1000) + 2 for at, ms in own)
            else:
                is_right = any(abs(ms - (reported or (at - played.start) * 1000)) <= 2 for at, ms in own)
            demand(is_right, "audio.cut", f"{played} was cut, and the log has {own} for {subject}")
        for _, at in app.playback_waits:
            is_during = played.start + ROUNDING_SECONDS < at < played.end - ROUNDING_SECONDS
            demand(not is_during or at >= call.left_at, "audio.wait", f"a wait ended at {at:g}, during {played}")
        last = app.records[-1]
        if app.hung_up_at is not None and last.event == ev.SessionEnded("closed") and not call.closed_by_app:
            closed_at = min(call.world.losses[len(call.logged(ev.ConnectionDropped)) :], default=math.inf)
            is_cut_off = played.end_tick == closed_at and played.start < last.at - ROUNDING_SECONDS
            is_overdue = last.at > app.hung_up_at + HANG_UP_PATIENCE_SECONDS
            demand(is_overdue or not is_cut_off, "steer.hang_up", f"it cut off {played}")


def given_audio_waits(call: Observed) -> None:
    """For a response that has more to say, and up to a limit for a caller who is speaking."""
    app = call.app
    starts = [(r, r.event.answers[0]) for r in app.records if isinstance(r.event, ev.ResponseStarted) and r.event.given]
    if not starts or app.process or {*call.world.providers} - {"openai", "azure"}:
        return
    asked_at = {record.event.id: record.at for record in app.records if isinstance(record.event, ev.InputQueued)}
    closers = tuple(f"input_audio_buffer.{how}" for how in ("speech_stopped", "committed", "cleared"))
    speech = [*_stretches(call, "input_audio_buffer.speech_started", closers, [])]
    for start, direction in starts:
        early, late = start.at - ROUNDING_SECONDS, start.at + ROUNDING_SECONDS
        before = [record.event for record in app.records[: start.seq]]
        begun = {event.response_id for event in before if isinstance(event, ev.ResponseStarted)}
        over = {event.response_id for event in before if isinstance(event, ev.ResponseEnded | ev.PlaybackCut)}
        under_way = [response for response in call.truth.responses if response.id in begun - over]
        demand(all(response.calls for response in under_way), "steer.given", f"{start} cut into {begun - over}")
        talks_over = not under_way and any(each.start < early and late < each.end for each in speech)
        demand(not talks_over or late > asked_at[direction] + _POLITE_SECONDS, "steer.given", f"{start} talks over")
