"""What answers speech waits for a guardrail's verdict on it, and falls with it."""

from collections.abc import Iterator

from turnlog.simulation.invariants import answers
from turnlog.simulation.invariants.endings import is_cut_blank
from turnlog.simulation.invariants.evidence import (
    ACKNOWLEDGING,
    SPEECH_PATIENCE_SECONDS,
    Observed,
    demand,
    read,
    read_tick,
    words,
)
from turnlog.simulation.servers.truth import Item, Response


def speech_first(call: Observed) -> None:
    """A crash loses what the last process knew of it."""
    guardrail, app = call.guardrail, call.app
    if not (guardrail and guardrail.mode == "block" and "input" in guardrail.on) or app.process:
        return
    for response in (r for r in call.truth.responses if read(r.shown)):
        speech = [*_speech_behind(call, response)]
        for job in (job for job in app.runs if job.subject in (made.id for made in response.calls)):
            is_clear = _is_judged(call, speech, response, job.at) and all(
                t > job.tick for t in call.objections_to(*speech)
            )
            demand(is_clear, "tool.once", f"{job.subject} ran without a pass for {[each.text for each in speech]}")
        played = (at for at, chunk in zip(app.chunk_times, app.chunks, strict=True) if chunk.response_id == response.id)
        if guardrail.hold_audio and "call_id" not in call.settings and (at := next(played, None)) is not None:
            demand(
                _is_judged(call, speech, response, at), "audio.unchecked", f"{response.id} did not wait for {speech}"
            )


def _speech_behind(call: Observed, response: Response) -> Iterator[Item]:
    """Of that which the frames tie to it: its own, that of a response cut before its first word, or of its round."""
    earlier = [r for r in call.truth.responses[: call.truth.responses.index(response)] if read(r.shown)]
    earlier = [r for r in earlier if r.connection == response.connection]
    if call.provider_of(response) in ACKNOWLEDGING and not (response.instructions or call.timeouts):
        settled = (item for r in earlier for item in r.answers)  # a block ends only the reply that was due
        spent = {item for item in settled if any(t < read_tick(response.shown) for t in call.objections_to(item))}
        yield from (item for item in _own_speech(response) if item not in spent)
        last = earlier[-1] if earlier else None
        if last and is_cut_blank(last) and not last.requested and read(last.ended, read_tick(response.shown)):
            yield from (item for item in _own_speech(last) if not call.objections_to(item))
    elif call.provider_of(response) == "gemini" and len(earlier) == 1 and not call.app.inputs:
        results = answers.results_of(call, earlier[0])
        is_for_them = response.answers and all(any(is_it(item) for is_it in results) for item in response.answers)
        is_alone = sum(item.kind == "speech" for item in call.truth.items) == 1
        yield from _own_speech(earlier[0]) if is_for_them and is_alone else ()
    elif call.provider_of(response) == "gemini" and not (earlier or call.app.inputs):
        yield from _own_speech(response)[:1] if len(response.saw) == 1 else ()


def _own_speech(response: Response) -> list[Item]:
    shown = read_tick(response.shown)
    return [item for item in response.answers if item.kind == "speech" and read(item.shown, shown)]


def _is_judged(call: Observed, speech: list[Item], response: Response, at: float) -> bool:
    """As far as it had been transcribed when the response began, unless that was given up as overdue."""
    judged = {word for job in call.app.checks if job.ended_at <= at for word in words(job.subject)}
    for item in speech:
        due_at = call.time_of(read_tick(item.shown)) + SPEECH_PATIENCE_SECONDS
        texts = [text for f, text in item.transcripts if read(f, read_tick(response.shown)) and f.read_at < due_at]
        if texts and not judged.issuperset({*words(texts[-1])} & {*words(item.transcripts[-1][1])}):
            return False
    return True
