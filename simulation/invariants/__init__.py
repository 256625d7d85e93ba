"""The invariants, and when each is checked. They are judged against the simulated servers' truth."""

from contextlib import AbstractContextManager

import turnlog
from turnlog.projections.entries import Entry
from turnlog.simulation.invariants import (
    bills,
    calls,
    conduct,
    diagnostics,
    exports,
    hearing,
    history,
    imports,
    listener,
    microphone,
    moves,
    overloads,
    recovery,
    replies,
    reports,
    responses,
    screening,
    seeds,
    spans,
    spoken,
    steering,
    tools,
    waits,
    wire,
)
from turnlog.simulation.invariants.evidence import EXEMPTIONS, Observed, Violation, demand
from turnlog.simulation.invariants.folds import Refold

__all__ = ["CODES", "EXEMPTIONS", "Judge", "Violation"]

_NAMES = {
    "history": "prefix order turn_missing phantom_turn transcript_lost rejected_kept tool_pairing unconfirmed"
    " not_restored misrestored blocked_sent",
    "response": "missing truncated duplicated mixed reordered call status",
    "reply": "text status inferred lost retry blocked announced",
    "audio": "missing extra clear cut context uncancelled length resent microphone wait unchecked words",
    "silence": "frozen outage stalled",
    "usage": "total attribution requests model",
    "wait": "early late hang timeout owed",
    "wire": "order duplicate lost refused setup unchecked turn",
    "call": "moved ended limit deaf",
    "log": "report code reference",
    "import": "history usage",
    "tool": "once approval status",
    "report": "playback silence latency explain summary control span",
    "export": "messages transcript script",
    "steer": "direction given heard filler context keys mute hang_up handoff aside summary idle caption",
}
CODES = (
    *(f"{group}.{name}" for group, names in _NAMES.items() for name in names.split()),
    *("lifecycle", "api.unexpected_error", "api.unsupported", "fold.differs", "replay.differs"),
)


class Judge(Observed):
    _snapshot: tuple[Entry, ...] = ()
    _session: turnlog.Session | None = None
    _recovery: recovery.Recovery | None = None
    _refusals = _runs = _reads = _replies = 0  # how many have been checked

    def all_sends_arrived(self) -> bool:
        return not wire.undelivered(self)

    def begin(self) -> None:
        """A process has a session."""
        self._session, self._recovery = self.app.session, self._recovery or recovery.Recovery(self)
        self._refold, self._listener = Refold(self._session), listener.Listener(self)

    def each_step(self) -> None:
        app, before, self._snapshot = self.app, self._snapshot, self.state.history
        # Not with `demand`: these messages would be built at every step.
        if app.unexpected:
            raise Violation("api.unexpected_error", repr(app.unexpected))
        if self._snapshot[: len(before)] != before:
            raise Violation("history.prefix", f"{before} became {self._snapshot}")
        if self._recovery:
            self._recovery.each_step()
        wire.refusals(self, self._refusals)
        self._refusals = len(self.truth.refusals)
        if app.flagged:
            conduct.blocked_stays_unanswered(self)
        if len(app.runs) != self._runs:
            self._runs = len(app.runs)
            tools.runs(self)
        if len(self.world.reads) != self._reads:
            self._reads = len(self.world.reads)
            counted = self.exemptions.copy()  # `after_close` counts these again
            responses.contents(self)
            self.exemptions = counted
        for reply in app.replies[self._replies :]:
            replies.in_order(self, reply)
            replies.says_why(reply)
        self._replies = len(app.replies)
        for wait in app.waits:
            if wait.reply and not wait.checked:
                wait.checked = True
                if wait.reply.status in ("closed", "timed_out"):  # `wait.timeout` and `call.ended` judge those
                    if wait.to and not (wait.to.given or wait.reply.inferred):
                        replies.own_text(self, wait.to, wait.at, wait.reply)
                    continue
                if wait.to and wait.to.direction:
                    steering.own_reply(self, wait.to, wait, wait.reply)
                if wait.to and (wait.to.given or steering.is_dropped_filler(self, wait.to, wait, wait.reply)):
                    continue
                waits.early(self, wait, wait.reply)
                replies.in_order(self, wait.reply)
                if wait.to:
                    replies.own_status(self, wait.to, wait.at, wait.reply)
                    replies.own_text(self, wait.to, wait.at, wait.reply)
        if self._session is not app.session:
            self.begin()
        if not app.ended:
            self._refold.check(app.records, "fold.differs")
            self._listener.each_step()
            listener.cancels(self)
            waits.owed(self)
            conduct.no_wait_outlasts_the_timeout(self)

    def suspended(self) -> None:
        self._listener.left()

    def watching_microphone(self, loud: bool) -> AbstractContextManager[None]:
        return microphone.watching(self, loud)

    def watching_video(self) -> AbstractContextManager[None]:
        return microphone.watching_video(self)

    def after_text_cut(self, played_chars: int) -> None:
        listener.text_was_cut(self, played_chars)

    @property
    def faults_so_far(self) -> int:
        """Of the kinds that need no step of their own, such as a lasting overload or a connection's time limit."""
        truth = self.truth
        failures = sum(response.status == "failed" for response in truth.responses)
        failures += len(self.logged(turnlog.events.Blocked))  # for flagged speech that has had no reply yet
        return failures + len(truth.turned_down) + len(truth.refused) + len(truth.conversations)

    def after_question(self, word: str, chunks_before: int) -> None:
        conduct.still_answers(self, word, chunks_before)

    def while_idle(self, seconds: float) -> None:
        waits.late(self, seconds)

    def at_rest(self) -> None:
        self.ended_in_outage, self.is_at_rest, state = self.app.ended, True, self.state
        waits.hangs(self)
        steering.hang_up(self)
        conduct.limits(self)
        if not self.app.ended:
            demand(not state.owed, "wait.hang", f"{state.owed} is owed, with nothing to come")
            demand(not state.pending, "history.turn_missing", f"{state.pending} never became final")
            self._listener.all_was_given()
            listener.context(self)
            wire.setup(self)
            wire.settled(self)
            calls.second_chance(self)
            if self._recovery:
                self._recovery.nothing_lost()
            steering.handoff(self)
            steering.summary(self)
            if len(self.truth.conversations) > 1:
                seeds.complete(self)
                seeds.faithful(self)

    def after_close(self) -> None:
        for check in (
            *(responses.lifecycle, responses.contents, replies.lost, listener.lengths),
            *(history.turns, history.doubled_speech, history.transcripts, history.rejections),
            *(history.tool_pairing, history.order, history.nothing_blank, replies.announced),
            *(seeds.nothing_blocked, seeds.errors_withheld, wire.delivery, wire.confirmations),
            *(tools.runs, tools.hosted_runs, tools.outcomes, bills.totals, bills.by_response, bills.by_model),
            *(moves.causes, moves.at_pauses, conduct.ending, conduct.timeouts, conduct.checked_first),
            *(overloads.hidden, overloads.paced),
            *(responses.statuses, microphone.samples, moves.heeds_warnings),
            *(diagnostics.codes, diagnostics.reports, diagnostics.connections, replies.contents, conduct.asked_first),
            *(conduct.heeds_endings, diagnostics.references, responses.stops, wire.voice_was_told),
            *(calls.recorded, calls.streamed, responses.losses, responses.channels, history.speech_statuses),
            *(conduct.verdicts, conduct.takes_turns, conduct.says_goodbye, history.others_messages),
            *(microphone.recordings, microphone.pauses, tools.delegations),
            *(screening.speech_first, moves.handoffs, conduct.waits_for_release, replies.announced_once),
            *(hearing.words_before_cuts, hearing.phone_line, hearing.given_audio_waits),
            *(diagnostics.refusals, wire.behind_directions, microphone.resent_whole, replies.guesses),
            *(recovery.resent_once, exports.messages, exports.transcript, spoken.own_replies, wire.asked_once),
            *(steering.directions, steering.notes, steering.asides, steering.idles, steering.captions),
        ):
            check(self)
        session = self.app.session
        records = list(turnlog.replay(session.log).records())
        Refold(session).check(records, "replay.differs")
        if self.state is session:  # after a failed resume, `state` replays the log each time that it is read
            if "history" not in self.settings:  # the app gives history again
                exports.script(self, records)
            if self.settings.get("record") == "frames":
                imports.rebuilt(self)
            spans.check(self, records)
        if not self.app.process:
            reports.Reports(self).check(records)
