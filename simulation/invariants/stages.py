"""What `--explain` and the silences say was waited for was really being waited for."""

import math
import re
from collections.abc import Iterable

from turnlog.projections import spans as sp
from turnlog.projections.explain import Explanation
from turnlog.projections.silences import Silence
from turnlog.projections.stages import KINDS, Stage
from turnlog.simulation.invariants.evidence import (
    ACKNOWLEDGING,
    ROUNDING_SECONDS,
    Observed,
    demand,
    is_near,
    read_since,
    read_tick,
)
from turnlog.simulation.servers.truth import Response


class Stages:
    def __init__(self, call: Observed, spans: list[sp.Span]) -> None:
        """The spans have been checked against the frames."""
        self._call = call
        self._up = [(span.start, span.end) for span in sp.only(sp.Connection, spans) if span.works]
        self._speech = {span.id: span for span in sp.only(sp.Speech, spans)}
        self._approvals = [step for made in sp.only(sp.Call, spans) for step in made.steps if step.id == "approval"]
        named = (r for r in call.truth.responses if r.id and call.provider_of(r) in ACKNOWLEDGING)
        self._responses = {response.id: response for response in named}

    def check(self, explanations: Iterable[Explanation], silences: Iterable[Silence]) -> None:
        last = {}
        for each in explanations:
            self._add_up(each.stages, each.since, each.seconds)
            last[each.id] = each
            for stage in each.stages:
                self._names_what_came_first(each, stage)
        for silence in silences:
            self._add_up(silence.stages, silence.start, silence.seconds)
        for wait in self._call.app.waits:
            if wait.to and wait.reply:
                told = last.get(wait.to.id)
                is_right = told and told.reply == wait.reply and is_near(told.since + told.seconds, wait.ended_at)
                demand(is_right, "report.explain", f"a wait ended at {wait.ended_at:g} in {wait.reply}: {told}")

    def _add_up(self, stages: tuple[Stage, ...], start: float, seconds: float) -> None:
        at = start
        for stage in stages:
            demand(is_near(stage.start, at), "report.explain", f"{stage} does not begin at {at:g}")
            demand(stage.kind in KINDS, "report.explain", f"{stage} is of no known kind")
            at = stage.start + stage.seconds
            for moment in _moments(stage):
                demand(self._was_so(stage, moment), "report.explain", f"{stage} was not so at {moment:g}")
        demand(is_near(at, start + seconds), "report.explain", f"{stages} do not add up to {seconds} s")

    def _was_so(self, stage: Stage, at: float) -> bool:
        call, what, is_up = self._call, stage.waited_on, any(start < at < end for start, end in self._up)
        response = self._responses.get(what.rpartition(" ")[2])
        match stage.kind:
            case "approval":
                return any(step.start < at < step.end for step in self._approvals)
            case "tool" if re.search(r"lookup\w*\b(?! to start)", what):
                return any(run.at < at < run.ended_at for run in call.app.runs)
            case "guardrail":
                return bool(call.settings.get("guardrails"))
            case "first_output" if response:
                return _began(response) < at < _first_output(response)
            case "generation" if response:
                has_output = _first_output(response) < at or response.calls
                return bool(has_output) and at < _known_end(call, response)
            case "connection" if "frozen" in what and "new" not in what:
                return bool(call.world.freezes)
            case "connection":
                return not is_up and ("first" in what) == all(at < start for start, _ in self._up)
            case "speech" | "provider":
                return is_up
            case "outbox" if "audio again" in what:
                return bool(call.app.process)
        return True

    def _names_what_came_first(self, told: Explanation, stage: Stage) -> None:
        """Until the call's first response nothing is in doubt: the caller speaks, or the provider has been asked."""
        call = self._call
        first = min((_began(response) for response in call.truth.responses), default=math.inf)
        if call.provider not in ("openai", "azure") or len(self._up) != 1 or call.app.steers or call.guardrail:
            return
        for at in (at for at in _moments(stage) if at < min(first, self._up[0][1]) and not call.truth.refused):
            if speech := self._speech.get(told.id):
                goes_on = any(span.start <= at < span.end for span in self._speech.values())  # after a pause
                is_right = (goes_on if stage.kind == "speech" else at >= speech.end) or speech.stopped_at is None
            else:
                was_asked = any(is_near(asked, told.since) for asked in call.world.prompts)
                is_only = len(call.app.inputs) + len(call.truth.keys) == 1
                is_only &= not (call.truth.refusals or call.spoke or call.world.freezes)
                is_right = stage.kind == "provider" or not (was_asked and is_only)
            demand(is_right, "report.explain", f"{told.id} is in {stage} at {at:g}")


def _moments(stage: Stage) -> list[float]:
    margin = 2 * ROUNDING_SECONDS
    return [stage.start + margin, stage.start + stage.seconds - margin] if stage.seconds > 2 * margin else []


def _began(response: Response) -> float:
    return response.shown.read_at if response.shown else math.inf


def _first_output(response: Response) -> float:
    """On a sideband, word of its playback can be the first."""
    frames = [frame for frame, _ in (*response.words, *response.audio)]
    frames += [began for began in response.playbacks if read_since(read_tick(response.shown), began)]
    return min((frame.read_at for frame in frames), default=math.inf)


def _known_end(call: Observed, response: Response) -> float:
    return response.ended.read_at if response.ended and not call.may_not_have_cut(response.ended) else math.inf
