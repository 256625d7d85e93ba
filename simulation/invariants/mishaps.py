"""What can end a reply without an answer, and which status each thing accounts for."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from turnlog.simulation.invariants.evidence import (
    ACKNOWLEDGING,
    is_live_speech,
    provider_of,
    read,
    read_since,
    read_tick,
)
from turnlog.simulation.servers.truth import Close, Frame, Response

if TYPE_CHECKING:
    from turnlog.simulation.call import Call


def statuses_since(call: "Call", tick: int, work: list[Response] | None = None) -> set[str]:
    """The statuses that what happened after `tick` accounts for. If `work` is given, other responses do not count."""
    return {*_from_the_provider(call, tick, work), *_from_elsewhere(call, tick)}


def _from_the_provider(call: "Call", tick: int, work: list[Response] | None) -> Iterator[str]:
    truth = call.truth
    # GPT-Live's speech is tied to no input, so any that moderation stops may have been the answer.
    stopped_speech = [response for response in truth.responses if is_live_speech(call, response) and response.ended]
    for response in truth.responses if work is None else work + stopped_speech:
        successors = truth.responses[truth.responses.index(response) + 1 :]
        signs_of_its_end = [response.ended] if response.ended else [successor.shown for successor in successors]
        if _spoiled(call, response) and read_since(tick, *signs_of_its_end):
            yield from ("interrupted", "failed")
        if read_since(tick, *_cuts_ahead_of_its_end(call, response)):
            yield "interrupted"
        if read_since(tick, *(made.voided for made in response.calls)):
            yield from ("interrupted", "failed")
    if read_since(tick, *(item.refused for item in truth.refused)):
        yield "refused"
    # These protocols have no frame for a barge-in. The turn that is waited for was read at `tick`, and is not one.
    speech = [item for item in truth.items if item.kind == "speech" and provider_of(call, item) not in ACKNOWLEDGING]
    if read_since(tick + 1, *(item.shown for item in speech)):
        yield "interrupted"


def _from_elsewhere(call: "Call", tick: int) -> Iterator[str]:
    if any(at > tick for at in call.app.interruptions):
        yield "interrupted"
    if any(at > tick for at, _ in call.app.flagged):
        yield from ("blocked", "interrupted")
    closes = (frame for _, frame in call.world.reads if isinstance(frame.payload, Close))
    if any(at > tick for at in call.world.losses) or read_since(tick, *closes):
        yield "lost"


def _cuts_ahead_of_its_end(call: "Call", response: Response) -> Iterator[Frame]:
    """The frames that told of a barge-in, if the connection ended before the one that closes the response."""
    if not read(response.shown) or any(bill.frame.read for bill in response.bills):
        return
    for _, frame in call.world.reads:
        if isinstance(payload := frame.payload, dict) and not read(frame, read_tick(response.shown)):
            talked_over = payload.get("type") == "input_audio_buffer.speech_started" and response.status == "cancelled"
            if talked_over or payload.get("serverContent", {}).get("interrupted"):
                yield frame


def _spoiled(call: "Call", response: Response) -> bool:
    return (
        response.status in ("cancelled", "failed", "incomplete")
        or any(not made.completed for made in response.calls)
        or (provider_of(call, response) == "gemini" and not response.final)
        or _disowned(response)
    )


def _disowned(response: Response) -> bool:
    """xAI reports a barge-in as a completed response with no output."""
    end = response.ended.payload if response.ended else None
    return isinstance(end, dict) and end.get("response", {}).get("output") == [] and bool(response.words)
