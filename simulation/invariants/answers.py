"""What has been answered in full, by the providers' own record and as far as the client has read."""

from collections.abc import Callable
from typing import NamedTuple

from turnlog.simulation.invariants.evidence import ACKNOWLEDGING, Observed, heard_transcript, last_frame, read, words
from turnlog.simulation.servers.truth import Item, Response
from turnlog.simulation.world.app import Input

Subject = Callable[[Item], bool]


class Share(NamedTuple):
    """A response's part in an answer."""

    first_word: int
    certain: bool  # a whole reply cannot lack it; one that was lost, or merely saw the prompt, is asked for again


def holding(text: str) -> Subject:
    return lambda item: item.kind != "image" and text in item.text


def spoken(speech: Item, told_as: set[str] | None = None) -> Subject:
    """A seed gives it as text, in the words that were taken for its transcript."""
    heard = {*heard_transcript(speech)} if told_as is None else told_as
    return lambda item: item is speech or (item.kind == "text" and not heard.isdisjoint(words(item.text)))


def work_for(call: Observed, input: Input) -> list[Response]:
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


def true_answer(call: Observed, prompt: list[Subject]) -> dict[Response, Share]:
    """The responses that took up a prompt, or the results of their own calls."""
    found: dict[Response, Share] = {}
    prompts, own = [prompt], [prompt]  # the results of one response's calls are one prompt
    taken: list[Item] = []
    since_own: list[Response] = []
    for response in sorted(call.truth.responses, key=call.is_live_speech):  # speech can outlast later work
        items = [item for item in _taken_up(call, response) if any(s(item) for each in prompts for s in each)]
        taken = [i for i in taken if i.connection == response.connection or i in response.saw] + response.answers
        answered = [each for each in prompts if any(s(item) for s in each for item in response.answers)]
        if call.provider_of(response) in ACKNOWLEDGING:
            # What came between a request and its response is seen, and not answered. Nor is a prompt answered twice.
            asked_of = [*taken, *_ahead_of_given_words(response)]
            items = [i for i in items if i in asked_of or response.connection or i.kind in ("context", "speech")]
            asked = items and response.requested and response.status != "failed" and _over(call, response)
            is_empty = call.provider_of(response) == "xai" and not (response.words or response.calls)
            asked = asked and not (is_empty and call.is_gone(response))  # it may have been cut, for all that was read
            whole = [each for each in prompts if asked and all(any(map(s, taken)) for s in each)]
            answered = [each for each in answered if each in whole]
            prompts = [each for each in prompts if each not in whole]
        if items:
            whole = [each for each in answered if all(any(map(s, taken)) for s in each)]
            # A seed may put a prompt to the model again, though it has been answered in words or with calls.
            earlier = (r for r in since_own if r.connection < response.connection)
            reseeded = any(r.calls or (r.words and r.status == "completed" and read(r.ended)) for r in earlier)
            is_own = not reseeded and any(each in own for each in whole)
            results = results_of(call, response)
            first_word = min(response.words_before.get(item, 0) for item in items)
            found[response] = Share(first_word, is_own and read(last_frame(call, response)))
            prompts.append(round_of(call, response))
            if is_own and results:
                own, since_own = [*(each for each in own if each not in answered), results], []
                continue
        since_own.append(response)
    return found


def _ahead_of_given_words(response: Response) -> list[Item]:
    """The server takes the app's own words for an answer, which the request that follows them shows they were not."""
    given = [number for number, item in enumerate(response.saw) if any(word[0] == "g" for word in words(item.text))]
    return response.saw[: max(given, default=0)] * response.requested


def results_of(call: Observed, response: Response) -> list[Subject]:
    return [_result_of(call, made.id) for made in response.calls if read(made.completed) and not read(made.voided)]


def round_of(call: Observed, response: Response) -> list[Subject]:
    """Its results as a prompt. The client learns of a hosted one late, so any number of requests may cover that."""
    return [*results_of(call, response), *(lambda _: False for made in response.calls if made.hosted)]


def input_answered(call: Observed, input: Input) -> bool:
    if input.text is None:  # a commit or a bare request: any reply that began after it
        return any(response.final and complete(call, response) for response in work_for(call, input))
    return answered(call, holding(input.text))


def answered(call: Observed, subject: Subject) -> bool:
    return _any_answers(call, call.truth.responses, subject, {})


def complete(call: Observed, response: Response, known: dict[Response, bool] | None = None) -> bool:
    """It is over, and the result of each call that it made has been answered in turn."""
    known = {} if known is None else known  # without it, a long chain of rounds takes exponential time
    if response not in known:
        responses = call.truth.responses
        later = responses[responses.index(response) + 1 :] + [r for r in responses if call.is_live_speech(r)]
        results = results_of(call, response)
        known[response] = _over(call, response) and all(_any_answers(call, later, result, known) for result in results)
    return known[response]


def _any_answers(call: Observed, responses: list[Response], subject: Subject, known: dict[Response, bool]) -> bool:
    speaking_or_calling = (response for response in responses if response.final or response.calls)
    return any(any(map(subject, _taken_up(call, r))) and complete(call, r, known) for r in speaking_or_calling)


def _taken_up(call: Observed, response: Response) -> list[Item]:
    if response.instructions:
        return response.answers
    if call.provider_of(response) in ACKNOWLEDGING:
        # A request names no prompt, so it is for all that came before. What speech sets off is for speech alone.
        return [*response.answers, *(item for item in response.saw if response.requested or _is_speech(item))]
    if response.id:  # GPT-Live's backend
        return [*response.answers, *response.saw]
    first = next(other for other in call.truth.responses if other.connection == response.connection)
    return [*response.answers, *(first.saw if response.connection else ())]  # a seed has no prompt of its own


def _is_speech(item: Item) -> bool:
    """Or the text that a seed gives for it."""
    return item.kind == "speech" or (item.kind == "text" and any(word[0] == "s" for word in words(item.text)))


def _over(call: Observed, response: Response) -> bool:
    if call.is_live_speech(response):  # only silence shows its end
        return response.status != "open" and all(frame.read for frame, _ in response.words)
    connection_is_gone = response.status == "lost" or call.is_gone(response)
    return read(response.ended) or (connection_is_gone and any(read(made.completed) for made in response.calls))


def _result_of(call: Observed, id: str) -> Subject:
    """A seed may give a result as text, with or without the call's id."""
    outcomes = [job.outcome for job in call.app.runs if job.subject == id and job.outcome.done()]
    said = [word for o in outcomes if not o.cancelled() for word in words(str(o.exception() or o.result()))]
    ids = call.ids_of(id)
    return lambda item: (
        (item.kind == "tool_result" and item.call_id in ids)
        or f"result {id}" in item.text
        or (item.kind != "image" and any(word in item.text for word in said))
    )
