"""What has been answered in full, by the providers' own record and as far as the client has read."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from turnlog.simulation.app import Input
from turnlog.simulation.invariants.evidence import ACKNOWLEDGING, is_live_speech, provider_of, read, words
from turnlog.simulation.servers.truth import Item, Response

if TYPE_CHECKING:
    from turnlog.simulation.call import Call

Subject = Callable[[Item], bool]


def holding(text: str) -> Subject:
    return lambda item: item.kind != "image" and text in item.text


def work_for(call: "Call", input: Input) -> list[Response]:
    """The responses that may have been generated for an input."""
    later = [response for response in call.truth.responses if not read(response.shown, input.tick)]
    if input.text is None:
        return later
    work: list[Response] = []
    subjects = [holding(input.text)]
    for response in later:  # a tool round can go on where the text itself was refused as a seed
        if any(subject(item) for subject in subjects for item in (*response.answers, *response.saw)):
            work.append(response)
            subjects += [_result_of(call, made.id) for made in response.calls]
    return work


def input_answered(call: "Call", input: Input) -> bool:
    if input.text is None:  # a commit or a bare request: any reply that began after it
        return any(response.final and complete(call, response) for response in work_for(call, input))
    return answered(call, holding(input.text))


def answered(call: "Call", subject: Subject) -> bool:
    return any(_answers(call, response, subject) for response in call.truth.responses)


def complete(call: "Call", response: Response) -> bool:
    """It is over, and the result of each call that it made has been answered in turn."""
    if not _over(call, response):
        return False
    responses = call.truth.responses
    later = responses[responses.index(response) + 1 :] + [r for r in responses if is_live_speech(call, r)]
    results = [_result_of(call, made.id) for made in response.calls if read(made.completed) and not read(made.voided)]
    return all(any(_answers(call, other, result) for other in later) for result in results)


def _answers(call: "Call", response: Response, subject: Subject) -> bool:
    speaks_or_calls = bool(response.final or response.calls)
    return speaks_or_calls and any(map(subject, _taken_up(call, response))) and complete(call, response)


def _taken_up(call: "Call", response: Response) -> list[Item]:
    if provider_of(call, response) in ACKNOWLEDGING:
        # A request names no prompt, so it is for all that came before. What speech sets off is for speech alone.
        return [*response.answers, *(item for item in response.saw if response.requested or item.kind == "speech")]
    if response.id:  # GPT-Live's backend
        return [*response.answers, *response.saw]
    first = next(other for other in call.truth.responses if other.connection == response.connection)
    return [*response.answers, *(first.saw if response.connection else ())]  # a seed has no prompt of its own


def _over(call: "Call", response: Response) -> bool:
    if is_live_speech(call, response):  # only silence shows its end
        return response.status != "open" and all(frame.read for frame, _ in response.words)
    connection_is_gone = response.status == "lost" or response.connection < len(call.world.losses)
    return read(response.ended) or (connection_is_gone and any(read(made.completed) for made in response.calls))


def _result_of(call: "Call", id: str) -> Subject:
    """A seed may give a result as text, with or without the call's id."""
    outcomes = [job.outcome for job in call.app.runs if job.subject == id and job.outcome.done()]
    said = [word for o in outcomes if not o.cancelled() for word in words(str(o.exception() or o.result()))]
    return lambda item: (
        (item.kind == "tool_result" and item.call_id == id)
        or f"result {id}" in item.text
        or (item.kind != "image" and any(word in item.text for word in said))
    )
