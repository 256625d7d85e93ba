"""A wait returns when the provider's own record shows why, and no later than when nothing more can come."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from turnlog.simulation.app import Input, Wait
from turnlog.simulation.invariants.evidence import ACKNOWLEDGING, demand, excuse, provider_of, read, words
from turnlog.simulation.servers.truth import Close, Frame, Item, Response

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
    speech_was_blocked = any(subject.startswith("{'role': 'user', 'content': 's") for _, subject in call.app.flagged)
    if speech_was_blocked and wait.reply.status == "blocked":
        return  # one response can answer both that speech and a later input
    if wait.to:
        work = _work_for(call, wait.to)
        mishap = wait.reply.status not in ("answered", "silent") and _mishap_since(call, wait.to.tick, work)
        justified = mishap or _input_answered(call, wait.to) or _could_not_tell(call, wait.to.tick, wait.at, work)
        justified = justified or (wait.to.text is not None and _answered_out_of_turn(call, _holding(wait.to.text)))
        justified = justified or _delegations_are_confused(call)
        demand(justified, "wait.early", f"{wait.reply} came for {wait.to.text or wait.to.id} before its answer")
        return
    for input in call.app.inputs:
        still_open = input.tick < wait.tick and input.wait is not None and not input.wait.done
        demand(not still_open, "wait.early", f"a wait returned while {input.text or input.id} was owed")
    if speech_was_blocked:
        return  # nothing is owed for blocked speech, nor for the responses to it
    for since, responses, what in _unfinished(call, wait.tick):
        ran_on = responses is not None and any(
            _run_began(call, responses[0]) < at < since for at in call.app.interruptions
        )
        justified = (
            _mishap_since(call, since)
            or (ran_on and excuse(call, "short_pause"))
            or _could_not_tell(call, since, _time_of(call, since), responses)
        )
        demand(justified, "wait.early", f"a wait returned before {what}")


def _unfinished(call: "Call", tick: int) -> Iterator[tuple[int, list[Response] | None, str]]:
    """What the client knew of when the wait began, and is still not answered in full."""
    for response in call.truth.responses:
        known = response.shown is not None and read(response.shown, tick) and response.status != "lost"
        if known and not (_over(call, response) and _rounds_done(call, response)):
            yield _read_tick(response.shown), [response], f"the end of {response.id or response.words}"
    if call.settings.get("turn_detection", True):
        for item in call.truth.items:
            known = item.kind == "speech" and read(item.shown, tick) and item.connection == call.server.connection
            cleared = item.sent_tick <= call.judge.cleared_at + 1 or read(item.shown, call.judge.cleared_at)
            subject = functools.partial(operator.is_, item)
            if known and not cleared and not _answered(call, subject) and not _answered_out_of_turn(call, subject):
                yield _read_tick(item.shown), None, f"the reply to the speech {item.text}"


def _read_tick(frame: Frame | None) -> int:
    return (frame.read_tick if frame else None) or 0


def _over(call: "Call", response: Response) -> bool:
    only_silence_shows_it = provider_of(call, response) == "gpt-live" and response.id is None
    if only_silence_shows_it:
        return response.status != "open" and all(frame.read for frame, _ in response.words)
    return read(response.ended) or (response.status == "lost" and any(read(c.completed) for c in response.calls))


def _input_answered(call: "Call", input: Input) -> bool:
    if input.text is None:  # a commit or a bare request: any reply that began after it
        later = [r for r in call.truth.responses if not read(r.shown, input.tick)]
        return any(r.final and _over(call, r) and _rounds_done(call, r) for r in later)
    return _answered(call, _holding(input.text))


def _delegations_are_confused(call: "Call") -> bool:
    """On Azure, one for speech came between a request and its own. From there on they can be off by one."""
    if not getattr(call.world.servers.get("gpt-live"), "azure", False):
        return False
    work = [r for r in call.truth.responses if r.id and provider_of(call, r) == "gpt-live" and read(r.shown)]
    for rival in (r for r in work if r.answers and all(item.kind == "speech" for item in r.answers)):
        began = _read_tick(rival.shown)
        for input in (input for input in call.app.inputs if input.respond and input.tick < began):
            if not any(read(r.shown, began) and r in work for r in _work_for(call, input) if _is_for(r, input)):
                return excuse(call, "unnamed_delegation")
    return False


def _is_for(response: Response, input: Input) -> bool:
    if input.text is None:
        return not any(item.kind == "speech" for item in response.answers)
    return any(map(_holding(input.text), response.answers))


def _run_began(call: "Call", response: Response) -> int:
    """When the speech began that this stretch of GPT-Live's continues, with no pause that would have ended it."""
    began = _read_tick(response.shown)
    if provider_of(call, response) == "gpt-live" and not response.id:
        for tick in sorted((_read_tick(f) for r in call.truth.responses for f, _ in r.words if f.read), reverse=True):
            if tick < began and _time_of(call, began) - _time_of(call, tick) < _SILENCE_SECONDS["gpt-live"]:
                began = tick
    return began


def _holding(text: str) -> Subject:
    return lambda item: item.kind != "image" and text in item.text


def _answered_out_of_turn(call: "Call", subject: Subject) -> bool:
    """Gemini's latest reply, or its latest with words, saw the subject but was to a later prompt."""

    def to_later(response: Response) -> bool:
        seen_at = next((index for index, item in enumerate(response.saw) if subject(item)), None)
        return seen_at is not None and not any(item in response.answers for item in response.saw[: seen_at + 1])

    ended = [response for response in call.truth.responses if read(response.ended)]
    latest = [response for response in ended if response.words][-1:] + ended[-1:]
    return any(provider_of(call, r) == "gemini" and to_later(r) for r in latest) and excuse(call, "out_of_turn")


def _taken_up(call: "Call", response: Response) -> list[Item]:
    """A request names no prompt, so its response answers all it saw. Elsewhere only a seed has no prompt of its own."""
    if provider_of(call, response) in ACKNOWLEDGING or response.id:
        return [*response.answers, *response.saw]
    first = next(r for r in call.truth.responses if r.connection == response.connection)
    return [*response.answers, *(first.saw if response.connection else ())]


def _answered(call: "Call", subject: Subject) -> bool:
    for response in call.truth.responses:
        to_speech = bool(response.answers) and all(item.kind == "speech" for item in response.answers)
        its_own = to_speech and provider_of(call, response) in ACKNOWLEDGING
        takes_it_up = any(map(subject, response.answers if its_own else _taken_up(call, response)))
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
        any(map(result, _taken_up(call, r))) and _over(call, r) and (r.final or r.calls) and _rounds_done(call, r)
        for r in later + runs_on
    )


def _mishap_since(call: "Call", tick: int, work: list[Response] | None = None) -> bool:
    """Something happened that ends a reply without an answer. If `work` is given, other responses do not count."""
    truth, app = call.truth, call.app

    def since(*frames: object) -> bool:
        return any(read(frame) and not read(frame, tick) for frame in frames)  # type: ignore[arg-type]

    # GPT-Live's speech is tied to no input, so any that moderation stops may have been the answer.
    stopped_speech = [r for r in truth.responses if provider_of(call, r) == "gpt-live" and not r.id and r.ended]
    for response in truth.responses if work is None else work + stopped_speech:
        spoiled = response.status in ("cancelled", "failed", "incomplete") or any(
            not c.completed for c in response.calls
        )
        spoiled |= _disowned(response) or (provider_of(call, response) == "gemini" and not response.final)
        successors = (
            [r.shown for r in truth.responses[truth.responses.index(response) + 1 :]] if not response.ended else []
        )
        if (spoiled and since(response.ended, *successors)) or since(*(made.voided for made in response.calls)):
            return True
    speech = (item for item in truth.items if item.kind == "speech" and provider_of(call, item) not in ACKNOWLEDGING)
    talked_over = (item.shown for item in speech if not read(item.shown, tick + 1))  # not the turn that is waited for
    return (
        since(*(item.refused for item in truth.refused), *talked_over)
        or any(at > tick for at in (*app.interruptions, *(at for at, _ in app.flagged), *call.world.losses))
        or any(isinstance(frame.payload, Close) and since(frame) for _, frame in call.world.reads)
    )


def _disowned(response: Response) -> bool:
    """xAI reports a barge-in as a completed response with no output."""
    end = response.ended.payload if response.ended else None
    return isinstance(end, dict) and end.get("response", {}).get("output") == [] and bool(response.words)


def _time_of(call: "Call", tick: int) -> float:
    return next(at for at, frame in call.world.reads if frame.read_tick == tick)


def _work_for(call: "Call", input: Input) -> list[Response]:
    """The responses that may have been generated for an input."""
    later = [r for r in call.truth.responses if not read(r.shown, input.tick)]
    text = input.text
    return [r for r in later if text is None or any(i.kind != "image" and text in i.text for i in (*r.answers, *r.saw))]


def _could_not_tell(call: "Call", tick: int, at: float, work: list[Response] | None) -> bool:
    """`tick` and `at` say when the reply became owed."""
    provider = call.world.providers[-1].replace("vertex", "gemini")
    if provider == "gpt-live":
        return _voice_could_not_tell(call, tick, at, work)
    if provider not in _SILENCE_SECONDS:
        return False
    shown = [response for response in call.truth.responses if read(response.shown)]
    signs = {id(frame) for r in shown for frame in (r.shown, r.ended, *(frame for frame, _ in r.words))}
    last_sign = max([at, *(when for when, frame in call.world.reads if id(frame) in signs)])
    if call.world.loop.time() - last_sign >= _SILENCE_SECONDS[provider] - 0.01:
        return excuse(call, "long_silence")
    recent = [r for r in shown if read(r.ended) and not read(r.ended, tick) and provider == "gemini"]
    batched = {made.id for r in shown if len(r.calls) > 1 for made in r.calls}
    if any(item.kind == "tool_result" and item.call_id in batched for r in recent for item in r.answers):
        return excuse(call, "second_answer")
    if any(len({"results" if i.call_id else i for i in r.answers if i.kind != "image"}) > 1 for r in recent):
        return excuse(call, "merged_prompts")
    unseen = [
        r
        for r in recent
        if any(i.kind == "speech" and not read(i.shown, r.shown.read_tick or 0) for i in r.answers if r.shown)
    ]
    return bool(unseen) and excuse(call, "unseen_prompt")


def _voice_could_not_tell(call: "Call", tick: int, at: float, work: list[Response] | None) -> bool:
    """Frames mark a backend's work, so nothing is excused until that is done. After it, only a pause is a sign."""
    if work is not None and (work == [] or any(r.id for r in work) or not read(work[0].shown, tick + 1)):
        done = min((_backend_done(call, r) for r in work if r.id), default=math.inf)
        if done == math.inf:
            return False
        tick, at = int(done), _time_of(call, int(done))
    spoken = {id(frame) for r in call.truth.responses for frame, _ in r.words if not read(frame, tick)}
    said = [(when, frame) for when, frame in call.world.reads if id(frame) in spoken]
    marks = [at, *(when for when, _ in said), call.world.loop.time()]
    paused = any(b - a >= _SILENCE_SECONDS["gpt-live"] - 0.01 for a, b in itertools.pairwise(marks))
    user_spoke = bool(said) and any(
        i.kind == "speech" and read(i.shown) and not read(i.shown, tick) for i in call.truth.items
    )
    return (paused or user_spoke) and excuse(call, "unmarked_speech" if said else "long_silence")


def _backend_done(call: "Call", response: Response) -> float:
    """The tick at which the client read the end of this work, tool rounds included."""
    if not (response.ended and response.ended.read_tick):
        return math.inf
    if not any(read(made.completed) and not read(made.voided) for made in response.calls):
        return response.ended.read_tick
    later = call.truth.responses[call.truth.responses.index(response) + 1 :]
    return min((_backend_done(call, r) for r in later if r.id), default=math.inf)
