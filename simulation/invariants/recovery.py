"""The caller's silence after a fault is bounded, and their words are sent again, once."""

import math
from collections import Counter
from itertools import dropwhile

import turnlog
from turnlog.simulation.invariants.evidence import (
    ACKNOWLEDGING,
    Observed,
    demand,
    heard_transcript,
    read,
    read_since,
    words,
)

ev = turnlog.events

FROZEN_SECONDS = 4  # until another connection serves; `wait.late` bounds the answer from there
ALONE_SECONDS = 6  # more, if no standby can be dialled
REDIAL_SECONDS = 2.6
LAST_CHANCE_SECONDS = 45  # of failing connections, after which a dial is given all its time
STALLED_SECONDS = 8

_TURN_MARKS = tuple(f"input_audio_buffer.{kind}" for kind in ("speech_started", "committed", "cleared"))
_COMES_OF_SOUND = (
    ev.TranscriptExtended,
    ev.TranscriptRevised,
    ev.TranscriptEnded,
    ev.SpeechAbandoned,
    ev.ResponseStarted,
    ev.CallAssembled,
    ev.InputQueued,
)


def _is_loss(call: Observed, record: turnlog.Record) -> bool:
    """A turn that was answered is not. Nor is one that has words and something behind it: it keeps its place."""
    if not (isinstance(end := record.event, ev.TranscriptEnded) and end.status == "given_up"):
        return False
    events = (earlier.event for earlier in call.app.records[: record.seq])
    since = [*dropwhile(lambda event: getattr(event, "turn_id", None) != end.turn_id, events)]
    if any(isinstance(e, ev.ResponseEnded) and e.status == "completed" and end.turn_id in e.answers for e in since):
        return False
    pieces = (event for event in since if isinstance(event, ev.TranscriptExtended | ev.TranscriptRevised))
    has_words = any(piece.text and piece.turn_id == end.turn_id for piece in pieces)
    return not (has_words and any(isinstance(e, ev.InputJoined | ev.TextGenerated | ev.AudioBegan) for e in since))


def _hosted_call_runs(call: Observed) -> bool:
    """A new connection would lose it."""
    done = {item.call_id for item in call.truth.items}
    responses = (response for response in call.truth.responses if not call.is_gone(response))
    return any(made.hosted and made.id not in done for response in responses for made in response.calls)


def _button_is_held(call: Observed) -> bool:
    """The provider has noticed speech that the app has yet to commit, so no question is being held up."""
    since = max(call.world.losses, default=0)
    frames = (frame.payload for _, frame in reversed(call.world.reads) if read_since(since, frame))
    marks = (kind for frame in frames if isinstance(frame, dict) and (kind := frame.get("type")) in _TURN_MARKS)
    return call.push_to_talk and next(marks, None) == _TURN_MARKS[0]


class Recovery:
    def __init__(self, call: Observed) -> None:
        self._call = call
        self._records = 0
        self._resent: dict[str, int] = {}  # by turn, the connection that it began on
        self._connections = (0, 0)
        self._reachable_since = self._due_since = self._last_dial_took = 0.0
        self._down_at = -1.0  # the last time at which a provider was
        self._dials_hung = self._all_were_down = self._hears_again = False
        self._sounds = self._written = 0
        self._untouched: tuple[int, float] | None = None  # the connection and time of a sound that nothing has come of
        self._to_resend: int | None = None  # the latest connection that broke just after one

    def each_step(self) -> None:
        call, world, now = self._call, self._call.world, self._call.world.loop.time()
        if len(call.sounds) > self._sounds and len(world.sounds) > self._written:
            self._untouched = (self._connections[0] - 1, call.sounds[-1])
        self._sounds, self._written = len(call.sounds), len(world.sounds)
        for record in call.app.records[self._records :]:
            self._follow_sound(record)
            if isinstance(record.event, ev.ConnectionOpened):
                self._last_dial_took = record.at - world.dialled_at
            if isinstance(event := record.event, ev.SpeechResent):
                later = (r.event for r in call.app.records[record.seq :] if isinstance(r.event, ev.ConnectionDropped))
                losses = len(world.losses) - sum(drop.reason != "dial_failed" for drop in later)
                used = [on for on, _ in world.sounds] + [i.connection for i in call.truth.items if i.kind == "speech"]
                broken = max((on for on in used if on < losses), default=losses - 1)  # not an unused standby
                self._resent |= dict.fromkeys(event.turn_ids, broken)
            elif isinstance(event, ev.SpeechAbandoned) and event.continued_as and event.turn_id in self._resent:
                self._was_heard_again(event.turn_id, self._resent.pop(event.turn_id))
        self._records = len(call.app.records)
        self._down_at = now if world.down else self._down_at
        self._dials_hung |= any(world.down.values())
        self._all_were_down |= len(world.down) > 1
        has_fallback = len(call.models) > 1 and not (world.unavailable or call.app.process) and len(world.down) == 1
        has_fallback &= bool(call.app.session._engine.setup.fallbacks)  # one that refused for good is gone
        in_trouble = (
            world.failing_dials or world.holding_sends or world.holding_frames or (world.down and not has_fallback)
        )
        if in_trouble or self._connections != (len(world.providers), len(world.losses)):
            self._connections, self._reachable_since = (len(world.providers), len(world.losses)), now
        self._reachable_since = max(self._reachable_since, world.dial_failed_at)  # that may fall between two looks
        if call.settings.get("reconnect", True) is True and call.app.session.state in ("connected", "reconnecting"):
            self._check_silence(now)

    def _follow_sound(self, record: turnlog.Record) -> None:
        event, at = record.event, record.at
        if isinstance(event, ev.ConnectionDropped) and self._untouched:
            connection, sent_at = self._untouched
            self._to_resend = connection if at - sent_at < 1 and event.reason != "rollover" else self._to_resend
        # A turn that began with audio which was sent again cannot be sent whole a third time.
        is_touched = isinstance(event, _COMES_OF_SOUND) and (self._hears_again or not _is_loss(self._call, record))
        if isinstance(event, ev.ConnectionDropped) or is_touched:
            self._untouched = None
        if isinstance(event, ev.SpeechResent | ev.TranscriptEnded):
            self._hears_again = isinstance(event, ev.SpeechResent)

    def nothing_lost(self) -> None:
        """Called at rest. If a link broke just after a sound that nothing had come of, a later one has that sound."""
        call = self._call
        keeps_speech = getattr(reconnect := call.settings.get("reconnect", True), "resend", reconnect)
        if self._to_resend is not None and keeps_speech and not (call.app.process or call.app.ended):
            was_resent = any(on > self._to_resend for on, _ in call.world.sounds)
            broke_again = len(call.world.losses) > self._to_resend + 1  # and it is sent again only once
            demand(was_resent or broke_again, "audio.resent", "what the caller said as the link broke was lost")

    def _check_silence(self, now: float) -> None:
        call, pipe, waited = self._call, self._call.world.pipe, now - self._reachable_since
        asked = [wait for wait in call.app.waits if wait.to and wait.to.text and not wait.done]
        is_busy = any(not job.outcome.done() for job in (*call.app.runs, *call.app.checks)) or call.tool.approval
        self._due_since = self._due_since if asked and not is_busy else now
        if call.app.session.state == "reconnecting" and now - call.world.dialled_at < min(3 * self._last_dial_took, 11):
            return  # a provider that was slow to dial may be so again
        if not pipe:
            # A dial to a model that this process has not reached has longer each time.
            opened = sum(isinstance(record.event, ev.ConnectionOpened) for record in call.app.records)
            all_failed = self._all_were_down or call.world.dial_failed_at > -math.inf
            is_new = call.app.process or call.world.unavailable or (all_failed and opened < len(call.models))
            is_untried = self._dials_hung and len(call.models) > 1 and is_new
            drops = (record.at for record in call.app.records if isinstance(record.event, ev.ConnectionDropped))
            is_last_chance = self._dials_hung and now - next(drops, now) > LAST_CHANCE_SECONDS
            demand(
                waited < REDIAL_SECONDS + 0.5 + (10 if is_last_chance else 6 * bool(is_untried)),
                "silence.outage",
                f"a provider has been there for {waited:g} s",
            )
        elif pipe.server.ready and call.app.session.state == "connected" and not (pipe.pings or pipe.ponged):
            demand(waited < 1, "silence.frozen", "no ping has shown how prompt this link's pongs are")
        elif pipe.frozen_at is not None and pipe.server.ready:
            # Gemini has no frame that it answers at once, so only output that is due can show a freeze.
            since = max(pipe.frozen_at, self._due_since if call.provider == "gemini" else 0, self._reachable_since)
            no_standby = call.world.unavailable or self._down_at >= pipe.frozen_at
            is_timely = now - since < FROZEN_SECONDS + ALONE_SECONDS * bool(no_standby) or (
                call.provider == "gemini" and (call.world.withholds_pongs or not pipe.ponged)
            )
            demand(is_timely, "silence.frozen", f"the link has been frozen for {now - since:g} s")
        elif call.provider in ACKNOWLEDGING and (open := pipe.server.generating) and not open.calls:
            behind = [w for w in asked if read(open.shown, w.tick) and not call.app.steers and not call.guardrail]
            sounds = sum(ms for response in call.truth.responses for _, ms in response.audio) / 1000
            since = max(
                call.world.reads[-1][0] + sounds, self._due_since, self._reachable_since, *(w.at for w in behind[:1])
            )
            is_late = (
                behind
                and not _hosted_call_runs(call)
                and now - since >= STALLED_SECONDS
                and "user_stops" not in pipe.server.possible_moves()
                and not _button_is_held(call)
            )
            demand(not is_late, "silence.stalled", f"{open.id} holds a question up")

    def _was_heard_again(self, turn_id: str, connection: int) -> None:
        """The simulated provider makes up new words for it, so the first hearing is taken out of the truth."""
        call = self._call
        self._to_resend = max(connection, self._to_resend or 0)
        own = [record.event for record in call.app.records if getattr(record.event, "turn_id", None) == turn_id]
        said = {word for event in own for word in words(getattr(event, "text", None) or "")}
        shown = [i for i in call.truth.items if i.kind == "speech" and i.connection == connection and read(i.shown)]
        if call.world.providers[connection] in ACKNOWLEDGING:
            unfinished = [
                item
                for item in shown
                if {*heard_transcript(item)} <= said and bool(said) <= bool(heard_transcript(item))
            ]
            shown = unfinished[-1:] * any(isinstance(event, ev.SpeechJoined) for event in own)
        early = (i for i in call.truth.items if i.kind == "speech" and said.intersection(heard_transcript(i)))
        for item in {*shown, *early}:
            if said.intersection(heard_transcript(item)) or not heard_transcript(item):
                item.shown, item.transcripts = None, []
                call.heard_again.add(item)


def resent_once(call: Observed) -> None:
    """A converter's last samples are a frame of their own at a commit or a clear, or go with the next silence."""
    given = len(call.sounds) + call.pauses + sum(sent.text is None for sent in call.app.inputs)
    mutes = sum(event.on for event in call.logged(ev.MicrophoneMuted)) * call.push_to_talk  # each commits
    given += (call.clears + mutes) * isinstance(call.settings.get("audio_format"), turnlog.AudioFormat)
    counts = Counter(connection for connection, _ in call.world.sounds)
    once = max(counts.values(), default=0) <= given + 1 and counts.total() <= 2 * given + len(counts)
    demand(
        once or "mic_batch_ms" in call.settings or not call.sounds,
        "audio.resent",
        f"{given} sounds were sent as {counts}",
    )
