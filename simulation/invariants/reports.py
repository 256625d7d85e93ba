"""What is reported of a call afterwards is what its app and its listener lived through."""

import re
from collections import Counter
from collections.abc import Container, Iterable
from itertools import pairwise

import turnlog
from turnlog.projections import spans as sp
from turnlog.projections.explain import explain
from turnlog.projections.latency import Latency, latency_of
from turnlog.projections.silences import Silence, Silences, Stretch
from turnlog.projections.steering import Control, controls
from turnlog.projections.summary import Summary, condensed, summarise
from turnlog.simulation.invariants.evidence import ROUNDING_SECONDS, Observed, demand, is_near, played_before, read
from turnlog.simulation.invariants.stages import Stages

ev = turnlog.events
_END_OF_SPEECH = re.compile(r"speech_stopped|buffer\.committed|ACTIVITY_END")
_STEP_SECONDS = 0.5  # the most that passes between two looks at a call
_UNLOGGED_BREAK_SECONDS = 0.25  # gaps in a response's audio are not in the log until they add up to this


class Reports:
    """A crash leaves no time in the log, so this is for calls that one process saw to their end."""

    def __init__(self, call: Observed) -> None:
        self._call, self._app = call, call.app
        self._waits = [(wait.to.id, wait, wait.reply) for wait in call.app.waits if wait.to and wait.reply]
        self._runs = {run.subject: (run.at, run.ended_at) for run in call.app.runs}

    def check(self, records: list[turnlog.Record]) -> None:
        fold, fewer = Silences(), condensed(records)
        for record in fewer:
            fold.add(record)
        summary = summarise(fold)
        latency = latency_of(fold.timeline.done)
        if fewer != records:
            whole = Silences()
            for record in records:
                whole.add(record)
            demand(summarise(whole) == summary, "report.summary", f"the whole log gives other figures than {summary}")
        self._summary(summary)
        _figures(summary, fold.done, records)
        self._tools(latency, summary)
        self._first_sounds(latency, records)
        self._ends_of_speech(latency)
        steered = controls(records)
        self._asides(steered)
        self._steering(steered)
        for silence in (silence for silence in fold.done if silence.ended in ("error", "hangup")):
            demand((silence.ended == "error") == bool(self._app.error), "report.silence", f"{silence} did not end so")
        demand(all(silence.ended != "closed" for silence in fold.done), "report.silence", "nobody is said to hang up")
        Stages(self._call, fold.timeline.done).check(explain(records), fold.done)
        until = min(records[-1].at, self._call.left_at - _STEP_SECONDS)
        if self._call.listener_keeps_pace and (heard := played_before(until, self._call.heard())):
            pieces = sp.only(sp.Playback, fold.timeline.done)
            self._playback(
                played_before(until, [(piece.id, (piece.start, piece.end)) for piece in pieces]), heard, until
            )
            self._silences(fold.done, [stretch for _, stretch in heard], until)
            self._controls(records, steered, heard, until)
            self._playback_waits(heard, until)

    def _first_given(self, response_ids: Container[str]) -> float | None:
        chunks = zip(self._app.chunk_times, self._app.chunks, strict=True)
        return next((at for at, chunk in chunks if chunk.data and chunk.response_id in response_ids), None)

    def _playback(self, pieces: list[tuple[str, Stretch]], heard: list[tuple[str, Stretch]], until: float) -> None:
        for id in sorted({id for id, _ in (*heard, *pieces)}):
            truly, shown = ([stretch for whose, stretch in each if whose == id] for each in (heard, pieces))
            may_hide = _UNLOGGED_BREAK_SECONDS * any(is_near(end, until) for _, end in shown)
            is_as_long = -0.02 < _seconds(shown) - _seconds(truly) < 0.02 + may_hide  # a converter keeps samples back
            is_in_place = _seconds(truly) - _overlap(truly, shown) < _UNLOGGED_BREAK_SECONDS * max(1, len(shown))
            demand(is_as_long and is_in_place, "report.playback", f"{id} was heard in {truly}, not in {shown}")

    def _playback_waits(self, heard: list[tuple[str, Stretch]], until: float) -> None:
        """One ends with the last sound, or with the end of a response that might have had more."""
        news = [record.at for record in self._app.records if not isinstance(record.event, ev.FrameRecorded)]
        for began, ended in (wait for wait in self._app.playback_waits if wait[1] < until):
            quiet_at = max((end for _, (start, end) in heard if start < ended - ROUNDING_SECONDS), default=0)
            demand(quiet_at < ended + 0.02, "audio.wait", f"a wait ended at {ended:g}, and the sound at {quiet_at:g}")
            due = max(began, quiet_at, *(at for at in news if at < ended + ROUNDING_SECONDS))
            is_timely = ended < due + _UNLOGGED_BREAK_SECONDS + 0.02 or "call_id" in self._call.settings
            demand(is_timely, "audio.wait", f"a wait ended at {ended:g}, with no sound or news since {due:g}")

    def _silences(self, silences: list[Silence], sounds: list[Stretch], until: float) -> None:
        quiet = [(silence.start, silence.start + silence.seconds) for silence in silences]
        for stretch in quiet:
            is_quiet = _overlap([stretch], sounds) < _UNLOGGED_BREAK_SECONDS + ROUNDING_SECONDS
            demand(is_quiet, "report.silence", f"{stretch} holds some of {sounds}")
        if any(isinstance(record.event, ev.SpeechStarted) for record in self._app.records):
            return  # the caller's speech is no silence either
        if "call_id" in self._call.settings:  # nor are words that the caller hears though the app gets no audio
            cuts = self._app.interruptions
            spoken = (r for r in self._call.truth.responses if r.words)
            unseen = (
                r
                for r in spoken
                if not any(frame.read for frame, _ in r.audio)
                or any(read(r.shown, cut) and not read(r.words[-1][0], cut) for cut in cuts)
            )
            times = ([frame.read_at for frame, _ in response.words if frame.read] for response in unseen)
            sounds = sounds + [(each[0], each[-1]) for each in times if each]
        for id, wait, reply in self._waits:
            is_unanswered = reply.status == "closed" and not (reply.response_ids or self._call.truth.responses)
            if (at := until if is_unanswered else self._first_given(reply.response_ids)) and wait.at < at <= until:
                missed = at - wait.at - _overlap([(wait.at, at)], quiet + sounds)
                demand(missed < _UNLOGGED_BREAK_SECONDS, "report.silence", f"{quiet} lacks {missed:g} s for {id}")

    def _controls(
        self, records: list[turnlog.Record], steered: list[Control], heard: list[tuple[str, Stretch]], until: float
    ) -> None:
        directions = [(id, reply) for id, wait, reply in self._waits if wait.to and wait.to.direction]
        shown = {control.id: control for control in steered}
        cuts = (record.event for record in records if isinstance(record.event, ev.PlaybackCut))
        only_tail_was_cut = {cut.response_id for cut in cuts if 0 < cut.audio_ms - cut.heard_ms < 40}  # a converter's
        voiced = {began.response_id for began in self._call.logged(ev.AudioBegan)}
        for id, reply in directions:
            control = shown.get(id)
            demand(control and control.status == reply.status, "report.control", f"{id} was {reply.status}: {control}")
            last = next((chunk for chunk in self._app.chunks[::-1] if chunk.response_id in reply.response_ids), None)
            pieces = [stretch for whose, stretch in heard if last and whose == last.response_id]
            if last and pieces and pieces[-1][1] < until and last.response_id not in only_tail_was_cut:
                later = reply.response_ids[reply.response_ids.index(last.response_id) + 1 :]
                is_whole = reply.status == "answered" and not last.clear and voiced.isdisjoint(later)
                is_whole &= _seconds(pieces) > last.end_ms / 1000 - 0.02
                demand(shown[id].heard_in_full is is_whole, "report.control", f"{control} was heard in {pieces}")

    def _first_sounds(self, latency: Latency, records: list[turnlog.Record]) -> None:
        """Filler, or a response that was lost or failed, is no part of the reply, but its audio has ended the wait."""
        shown = {span.id: span for span in latency.replies}
        ends = [record.event for record in records if isinstance(record.event, ev.ResponseEnded)]
        broken = [end.response_id for end in ends if end.status in ("lost", "failed")]
        began = {r.event.response_id: r.at for r in records if isinstance(r.event, ev.AudioBegan)}
        cuts = [(r.at, r.event) for r in records if isinstance(r.event, ev.PlaybackCut) and self._app.played]
        filler = {sent.id for sent in self._app.inputs if sent.during}
        broken += [id for asked, _, reply in self._waits if asked in filler for id in reply.response_ids]
        broken += [end.response_id for end in ends if filler.intersection(end.answers)]  # its wait may have raised
        for id, wait, reply in self._waits:
            span, given_at = shown.get(id), self._first_given(reply.response_ids)
            demand(not span or is_near(span.start, wait.at), "report.latency", f"{span} was sent at {wait.at:g}")
            if given_at is not None and reply.status == "answered" and not reply.inferred:
                ids = (*reply.response_ids, *broken)
                firsts = [at for id in ids for at in (began.get(id), self._first_given([id])) if at is not None]
                firsts += [at for at, cut in cuts if cut.response_id in ids and cut.audio_ms]  # given, and cleared
                is_right = span and any(is_near(span.start + span.seconds, at) for at in firsts if at <= given_at)
                demand(is_right, "report.latency", f"{id} was first answered at {given_at:g}: {span}")

    def _ends_of_speech(self, latency: Latency) -> None:
        """Where a frame marks the end of the caller's turn, their wait counts from there."""
        call = self._call
        marks = [at for at, frame in call.world.reads if _END_OF_SPEECH.search(str(frame.payload)[:200])]
        clears = [at for at, frame in call.world.reads if "input_audio_buffer.cleared" in str(frame.payload)[:200]]
        is_marked = len(call.world.providers) == 1 and marks and not call.push_to_talk
        stopped = {event.turn_id for event in call.logged(ev.SpeechStopped)}
        for span in (span for span in latency.replies if is_marked and span.id.startswith("turn_")):
            is_guess = span.inferred and span.id in stopped and call.provider in ("openai", "azure")
            demand(not is_guess, "report.latency", f"a frame marked the start of {span}")
            if any(span.start < at + ROUNDING_SECONDS and at < span.start + span.seconds for at in marks):
                is_right = any(is_near(span.start, at) for at in (*marks, *clears))
                demand(is_right, "report.latency", f"speech ended at {marks}: {span}")

    def _steering(self, steered: list[Control]) -> None:
        shown = [(control.kind, round(control.start, 2), control.text) for control in steered]
        for kind, at, text in self._app.controls:
            demand((kind, round(at, 2), text) in shown, "report.control", f"{kind} at {at:g} is not in {shown}")
        by_id = {control.id: control for control in steered}
        for sent in (sent for sent in self._app.inputs if sent.text is None):
            facts = by_id[sent.id].facts if sent.id in by_id else None
            is_right = facts and (facts.get("audio", False), facts["interruptible"]) == (sent.given, not sent.guarded)
            demand(is_right if sent.direction else not facts, "report.control", f"{sent} is shown with {facts}")

    def _asides(self, steered: list[Control]) -> None:
        if lived := Counter((str(reply.status), reply.text) for reply in self._app.asides):
            shown = Counter((each.status, each.answer) for each in steered if each.kind == "aside")
            is_right = (lived - shown).total() <= shown["closed", ""]  # an answer can come as the log ends
            demand(is_right, "report.control", f"the asides were {lived}, not {shown}")

    def _tools(self, latency: Latency, summary: Summary) -> None:
        shown, listed = {span.id: span for span in latency.tools}, {tool.id: tool.seconds for tool in summary.tools}
        for id, (start, end) in self._runs.items():
            span = shown.get(id)
            is_right = span and is_near(span.start, start) and is_near(span.seconds, end - start)
            demand(is_right, "report.latency", f"{id} ran from {start:g} to {end:g}: {span}")
            demand(listed.get(id) == shown[id].seconds, "report.summary", f"{span} is listed as {listed.get(id)} s")

    def _summary(self, summary: Summary) -> None:
        app, usage = self._app, self._app.session.usage
        turns = {turn.id: turn.status for turn in summary.turns}
        for shown, lived in (
            ((summary.input_tokens, summary.output_tokens), (usage.input_tokens, usage.output_tokens)),
            ([turns.get(id) for id, _, _ in self._waits], [reply.status for _, _, reply in self._waits]),
            (bool(summary.error), bool(app.error)),
        ):
            demand(shown == lived, "report.summary", f"{shown}, but the app had {lived}")
        given = Counter(reply.status for reply in app.replies)  # an error ends that stream before its last replies
        demand(summary.replies == given or app.error, "report.summary", f"{summary.replies}, but the app had {given}")


def _figures(summary: Summary, silences: list[Silence], records: list[turnlog.Record]) -> None:
    """Those by which `turnlog stats` finds the worst calls. The silences have been checked against the listener."""
    longest = max((silence.seconds for silence in silences), default=0)
    worst = next((silence for silence in silences if silence.seconds == longest), None)
    stages = sorted(worst.stages if worst else (), key=lambda stage: -stage.seconds)
    links = [r.event for r in records if isinstance(r.event, ev.ConnectionOpened | ev.ConnectionDropped)]
    reasons = [getattr(then, "reason", "") for first, then in pairwise(links) if isinstance(first, ev.ConnectionOpened)]
    for shown, right in (
        ((summary.longest_silence, summary.silence_start), (longest, worst and worst.start)),
        ([summary.silence_stage] * bool(stages), [stage.kind for stage in stages[:1]]),
        (summary.silent_seconds, round(sum(silence.seconds for silence in silences), 4)),
        (summary.drops, sum(reason not in ("rollover", "suspended") for reason in reasons)),
        ((summary.seconds, summary.outcome), (records[-1].at, getattr(records[-1].event, "reason", ""))),
    ):
        demand(shown == right, "report.summary", f"{shown} should be {right} in {summary}")


def _seconds(stretches: Iterable[Stretch]) -> float:
    return sum(end - start for start, end in stretches)


def _overlap(stretches: Iterable[Stretch], others: list[Stretch]) -> float:
    return sum(max(0, min(end, to) - max(start, since)) for start, end in stretches for since, to in others)
