"""A wait returns when the provider's own record shows why, and no later than when nothing more can come."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from turnlog.simulation.app import Input, Wait
from turnlog.simulation.invariants.evidence import ACKNOWLEDGING, demand, excuse, provider_of, read, words
from turnlog.simulation.servers.truth import Close, Item, Response

if TYPE_CHECKING:
    from turnlog.simulation.call import Call

Subject = Callable[[Item], bool]
_SILENCE_SECONDS = {"gemini": 3, "gpt-live": 2, "xai": 5}  # the shortest that ends a wait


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
    unsupported = len(call.models) > 1 and wait.reply.error is not None and wait.reply.error.code == "unsupported"
    if wait.to and wait.reply.status == "refused" and (wait.to.may_be_empty or unsupported):
        return
    if wait.to:
        mishap = wait.reply.status not in ("answered", "silent") and _mishap_since(call, wait.to.tick)
        justified = mishap or _input_answered(call, wait.to) or _could_not_tell(call, wait.to.tick)
        demand(justified, "wait.early", f"{wait.reply} came for {wait.to.text or wait.to.id} before its answer")
        return
    for input in call.app.inputs:
        still_open = input.tick < wait.tick and input.wait is not None and not input.wait.done
        demand(not still_open, "wait.early", f"a wait returned while {input.text or input.id} was owed")
    if any(subject.startswith("{'role': 'user', 'content': 's") for _, subject in call.app.flagged):
        return  # nothing is owed for blocked speech, nor for the responses to it
    for since, what in _unfinished(call, wait.tick):
        demand(
            _mishap_since(call, since) or _could_not_tell(call, since), "wait.early", f"a wait returned before {what}"
        )


def _unfinished(call: "Call", tick: int) -> Iterator[tuple[int, str]]:
    """What the client knew of when the wait began, and is still not answered in full."""
    for response in call.truth.responses:
        if response.shown and read(response.shown, tick) and response.status != "lost":
            if not (_over(call, response) and _rounds_done(call, response)):
                yield response.shown.read_tick or 0, f"the end of the response {response.id or response.words}"
    for item in call.truth.items if call.settings.get("turn_detection", True) else ():
        if (
            item.kind == "speech"
            and item.shown
            and read(item.shown, tick)
            and item.connection == call.server.connection
        ):
            if not _answered(call, functools.partial(operator.is_, item)) and not call.judge.app_handled_audio:
                yield item.shown.read_tick or 0, f"the reply to the speech {item.text}"


def _over(call: "Call", response: Response) -> bool:
    only_silence_shows_it = provider_of(call, response) == "gpt-live" and response.id is None
    if only_silence_shows_it:
        return response.status != "open" and all(frame.read for frame, _ in response.words)
    return read(response.ended) or (response.status == "lost" and any(read(c.completed) for c in response.calls))


def _input_answered(call: "Call", input: Input) -> bool:
    if input.text is None:  # a commit or a bare request: any reply that began after it
        later = [r for r in call.truth.responses if not read(r.shown, input.tick)]
        return any(r.final and _over(call, r) and _rounds_done(call, r) for r in later)
    text = input.text
    return _answered(call, lambda item: item.kind != "image" and text in item.text)


def _answered(call: "Call", subject: Subject) -> bool:
    for response in call.truth.responses:
        to_speech = bool(response.answers) and all(item.kind == "speech" for item in response.answers)
        its_own = to_speech and provider_of(call, response) in ACKNOWLEDGING
        takes_it_up = any(map(subject, response.answers if its_own else [*response.answers, *response.saw]))
        if (
            takes_it_up
            and _over(call, response)
            and (response.final or response.calls)
            and _rounds_done(call, response)
        ):
            return True
    return False


def _rounds_done(call: "Call", response: Response) -> bool:
    def is_result(id: str, key: str) -> Subject:
        outputs = [job.outcome for job in call.app.runs if job.subject == id and job.outcome.done()]
        said = [word for o in outputs if not o.cancelled() for word in words(str(o.exception() or o.result()))]
        return lambda item: (
            (item.kind == "tool_result" and item.call_id == id)
            or f"result {id}" in item.text
            or (item.kind != "image" and any(word in item.text for word in said))
        )

    live = [made for made in response.calls if read(made.completed) and not read(made.voided)]
    return all(_answered_later(call, response, is_result(made.id, str(made.arguments))) for made in live)


def _answered_later(call: "Call", caller: Response, result: Subject) -> bool:
    later = call.truth.responses[call.truth.responses.index(caller) + 1 :]
    runs_on = [r for r in call.truth.responses if r.id is None and provider_of(call, r) == "gpt-live"]
    return any(
        any(map(result, [*r.answers, *r.saw])) and _over(call, r) and (r.final or r.calls) and _rounds_done(call, r)
        for r in later + runs_on
    )


def _mishap_since(call: "Call", tick: int) -> bool:
    """Something happened that ends a reply without an answer."""
    truth, app = call.truth, call.app

    def since(*frames: object) -> bool:
        return any(read(frame) and not read(frame, tick) for frame in frames)  # type: ignore[arg-type]

    for response in truth.responses:
        spoiled = response.status in ("cancelled", "failed", "incomplete") or any(
            not c.completed for c in response.calls
        )
        spoiled |= _disowned(response) or (provider_of(call, response) == "gemini" and not response.final)
        successors = (
            [r.shown for r in truth.responses[truth.responses.index(response) + 1 :]] if not response.ended else []
        )
        if (spoiled and since(response.ended, *successors)) or since(*(made.voided for made in response.calls)):
            return True
    talked_over = (
        item.shown for item in truth.items if item.kind == "speech" and provider_of(call, item) not in ACKNOWLEDGING
    )
    return (
        since(*(item.refused for item in truth.refused), *talked_over)
        or any(at > tick for at in (*app.interruptions, *(at for at, _ in app.flagged), *call.world.losses))
        or any(isinstance(frame.payload, Close) and since(frame) for _, frame in call.world.reads)
    )


def _disowned(response: Response) -> bool:
    """xAI reports a barge-in as a completed response with no output."""
    end = response.ended.payload if response.ended else None
    return isinstance(end, dict) and end.get("response", {}).get("output") == [] and bool(response.words)


def _could_not_tell(call: "Call", tick: int) -> bool:
    provider, now = call.world.providers[-1].replace("vertex", "gemini"), call.world.loop.time()
    if provider not in _SILENCE_SECONDS:
        return False
    shown = [response for response in call.truth.responses if read(response.shown)]
    signs = {id(frame) for r in shown for frame in (r.shown, r.ended, *(frame for frame, _ in r.words))}
    last_sign = max((at for at, frame in call.world.reads if id(frame) in signs), default=0)
    if provider == "gpt-live":
        backend_at_work = any(r.id and r.status != "lost" and not read(r.ended) for r in shown if _is_about(r, tick))
        if backend_at_work or now - last_sign < _SILENCE_SECONDS[provider] - 0.01:
            return _spoke_since(call, tick) and not backend_at_work and excuse(call, "unmarked_speech")
        return excuse(call, "long_silence")
    if now - last_sign >= _SILENCE_SECONDS[provider] - 0.01:
        return excuse(call, "long_silence")
    recent = [r for r in shown if read(r.ended) and not read(r.ended, tick) and provider == "gemini"]
    if any(item.kind == "tool_result" for r in recent for item in r.answers):
        return excuse(call, "second_answer")
    unseen = [
        r
        for r in recent
        if any(i.kind == "speech" and not read(i.shown, r.shown.read_tick or 0) for i in r.answers if r.shown)
    ]
    return bool(unseen) and excuse(call, "unseen_prompt")


def _is_about(response: Response, tick: int) -> bool:
    return any(item.sent_tick <= tick + 3 and item.sent_tick >= tick for item in response.answers)


def _spoke_since(call: "Call", tick: int) -> bool:
    return any(frame.read and not read(frame, tick) for r in call.truth.responses for frame, _ in r.words)
