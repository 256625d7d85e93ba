"""The listener gets all the audio of a reply up to a cut, none after it, and the provider is told where that was.

A *cut* is a barge-in or an `interrupt()`. It silences every response that the client knows of by then. After a few
other things, such as a guardrail's objection, audio may stop but need not, so what is owed to the listener has a least
and a most. The listener plays what it is given back to back, from the moment it comes.
"""

import math
from itertools import takewhile

from msgspec import structs

import turnlog
from turnlog.projections.entries import AssistantEntry, CutEntry
from turnlog.simulation.invariants import endings, exemptions
from turnlog.simulation.invariants.evidence import (
    ACKNOWLEDGING,
    Observed,
    demand,
    given_up,
    is_near,
    read,
    read_since,
    read_tick,
    words,
)
from turnlog.simulation.invariants.responses import entries_of
from turnlog.simulation.servers import sound
from turnlog.simulation.servers.truth import Frame, Response

ev = turnlog.events
_CONVERTER_MS = 40  # the most that one keeps back
_LEAST_READ_AHEAD_SECONDS = 4.9  # past that, given audio is handed over in parts, and later responses wait behind it


class Listener:
    """For one process's `audio()`."""

    def __init__(self, call: Observed) -> None:
        self._call = call
        self._format = call.app.session.output_format
        self._tick, self._chunks, self._records = call.world.tick, len(call.app.chunks), len(call.app.records)
        self._least = self._most = 0.0  # milliseconds that have been received, and not yet given
        self._playing: list[tuple[float, turnlog.AudioChunk]] = []  # since the last cut, each with its start time
        self._quiet_at = 0.0
        self._unsure: list[int] = []  # ticks at which a barge-in may or may not have found a reply guarded
        self._reports = len(call.app.played)
        # An attached call sends its last seconds again during the handshake, when `audio()` has no reader yet.
        self._replayed = {began.response_id for began in call.logged(ev.AudioBegan) if call.goes_on_without_us}
        call.left_at = math.inf

    def each_step(self) -> None:
        call, app = self._call, self._call.app
        since, self._tick = self._tick + 1, call.world.tick
        chunks, self._chunks = app.chunks[self._chunks :], len(app.chunks)
        logged, self._records = [record.event for record in app.records[self._records :]], len(app.records)
        _judged_first(call, chunks)
        barge_ins = [frame for frame in call.truth.barge_ins if read_since(since, frame)]
        if not any(chunk.clear for chunk in chunks):
            call.ignored_barge_ins.update(frame for frame in barge_ins if _ends_what_was_cut(call, frame))
            barge_ins = [frame for frame in barge_ins if frame not in call.ignored_barge_ins]
        guarded = (sent.wait for sent in app.inputs if sent.guarded and sent.wait)
        if barge_ins and any(not wait.done or wait.ended_at >= barge_ins[0].read_at for wait in guarded):
            blocked = {event.subject_id for event in logged if isinstance(event, ev.Blocked)}
            stopped = {event.response_id for event in logged if isinstance(event, ev.PlaybackCut)}
            is_obeyed = bool(stopped - blocked)  # `steer.heard` judges that
            since_cut = takewhile(lambda event: not isinstance(event, ev.PlaybackCut), reversed(logged))
            guard_came_later = any(isinstance(event, ev.ResponseStarted) and event.given for event in since_cut)
            if not is_obeyed or len(barge_ins) > 1 or guard_came_later:
                call.ignored_barge_ins.update(barge_ins)
                self._unsure += [call.world.tick] * is_obeyed
                barge_ins = []
        cancelled = (r.ended for r in call.truth.responses if r.status == "cancelled" and call.ignored_barge_ins)
        self._unsure += [call.world.tick] * read_since(since, *cancelled)  # its end may tell of the barge-in again
        interruptions = [tick for tick in app.interruptions if tick >= since]
        cuts = [*map(read_tick, barge_ins), *interruptions]
        may_cut = any(tick >= since for tick in (*call.doubts, *self._unsure))
        if app.speech_was_blocked and any(isinstance(event, ev.Blocked) for event in logged):
            may_cut = True
            call.falls_with_speech.append(call.world.tick + 0.5)
        may_cut |= bool(app.played) and any(sent.given or sent.guarded for sent in app.inputs)  # its reports stopped
        cleared = any(chunk.clear for chunk in chunks)
        holds_audio = call.guardrail and call.guardrail.hold_audio  # then a cut may find nothing to clear
        was_cut = cleared or bool(holds_audio and any(isinstance(event, ev.PlaybackCut) for event in logged))
        may_cut = may_cut or (was_cut and exemptions.may_seem_a_barge_in(call, max([since - 1, *cuts]) + 1))
        may_cut = may_cut or (was_cut and not cleared and _held_voice_was_talked_over(call))
        is_audible = self._playing or chunks
        if barge_ins and is_audible and not (cleared or interruptions) and exemptions.cut_was_unnamed(call, since):
            cuts, may_cut = [], True
        demand(cuts or may_cut or not cleared, "audio.clear", "playback was cleared, and nothing had cut in")
        given = [*zip(app.chunk_times[len(app.chunks) - len(chunks) :], chunks, strict=True)]
        if cuts or cleared:
            self._least, self._most = 0, 0 if cuts else self._most
            at = barge_ins[0].read_at if barge_ins else call.world.loop.time()
            at = min([at, *(when for when, chunk in given if chunk.clear)])  # a step can go on past it
            streams = any(chunk.response_id.startswith("given") for chunk in chunks)  # and may let others play
            for number, (sooner, chunk) in enumerate(given if cleared else ()):  # a stream goes on while time passes
                if sooner < at and (streams or not cuts):
                    self._play(sooner, chunk)
                    self._most = 0 if cuts else self._most
                    given[number] = (sooner, structs.replace(chunk, clear=True))  # not to be played twice
            played_ms = app.interruptions[interruptions[0]] if interruptions else None
            self._stop(at, played_ms, cleared, [event for event in logged if isinstance(event, ev.PlaybackCut)])
        if cuts and cleared:  # what came in this very step, and was cleared in it, has not been played
            del given[: max(number for number, chunk in enumerate(chunks) if chunk.clear)]
        for response in call.truth.responses:
            for frame, ms in response.audio:
                if read_since(max([since, *cuts]), frame):
                    self._receive(response, frame, ms)
        self._least *= not may_cut
        for at, chunk in given:
            self._play(at, chunk)
        demand(self._most > -1, "audio.extra", f"the listener got {-self._most:g} ms too much")
        if app.session.state == "closing":
            call.left_at = min(call.left_at, call.world.loop.time())
        is_streaming = app.streaming or (app.session.state == "closing" and any(sent.given for sent in app.inputs))
        is_far_ahead = self._quiet_at > call.world.loop.time() + _LEAST_READ_AHEAD_SECONDS
        is_streaming = is_streaming or (is_far_ahead and any(sent.given and not sent.reply for sent in app.inputs))
        may_keep_back = self._converted or is_streaming or holds_audio
        if not may_keep_back:
            self.all_was_given()
            self._most = 0

    def left(self) -> None:
        """Its process has suspended the call, and what it had not played by then is not in what the next one seeds."""
        call = self._call
        if self._playing and len(call.app.chunks) == self._chunks:
            events = (record.event for record in call.app.records[self._records :])
            self._stop(call.app.records[-1].at, None, True, [e for e in events if isinstance(e, ev.PlaybackCut)])

    @property
    def _converted(self) -> bool:
        return self._call.converts(self._format)

    def all_was_given(self) -> None:
        # A converter keeps its last samples back, and they go with a connection that drops.
        demand(
            self._least < 1 + _CONVERTER_MS * len(self._call.world.losses) * self._converted,
            "audio.missing",
            f"the listener never got {self._least:g} ms",
        )

    def _receive(self, response: Response, frame: Frame, ms: int) -> None:
        call, began, now = self._call, read_tick(response.shown), read_tick(frame)
        if response.id and call.timeouts and (given_up_at := given_up(call).get(response.id)):
            self._most += ms * is_near(frame.read_at, given_up_at)  # a closing socket may still have brought it
            return  # it was given up, and told to stop
        objections = call.objections_to(response)
        if objections and exemptions.paused_after_objected_words(call, response, frame):
            objections = []
        if cuts := [tick for tick in (*call.cuts, *objections) if began < tick < now]:
            anew = call.is_split(response) or exemptions.speech_may_have_moved_on(call, response, max(cuts), frame)
            self._most += ms * anew
            return
        doubtful = began < max(call.falls_with_speech, default=0) or any(
            began < tick < now for tick, _ in call.app.flagged
        )
        doubtful |= any(began <= tick for tick in self._unsure)
        if call.app.hung_up_at is not None and call.app.session.state in ("closing", "closed"):
            doubtful |= frame.read_at >= min(call.left_at, call.world.loop.time())  # too late to be played
        self._most += ms
        self._least += 0 if doubtful or exemptions.runs_on_from_interrupted_speech(call, response) else ms

    def _play(self, at: float, chunk: turnlog.AudioChunk) -> None:
        if chunk.clear:
            if not chunk.data:  # the session's own, which also ends what came earlier in this step
                self._playing, self._quiet_at = [], 0
            return
        ms, start = len(chunk.data) / self._format.bytes_per_ms, max(at, self._quiet_at)
        self._playing.append((start, chunk))
        self._quiet_at = start + ms / 1000
        if chunk.response_id.startswith("given"):
            return  # `steer.given` counts it
        is_sound = sound.is_loud(chunk.data, self._format.encoding)  # GPT-Live also sends its pauses
        if is_sound or (self._converted and ms < _CONVERTER_MS):
            second_half = chunk.data[len(chunk.data) // 4 * 2 :]  # a converter puts a sound's end into the pause
            self._least = max(0, self._least - ms)
            self._most -= ms * (not self._converted or sound.is_loud(second_half, self._format.encoding))
            spoken = sound.hum(round(ms), self._format.encoding, self._format.rate)
            demand(self._converted or chunk.data == spoken, "audio.extra", f"{chunk.response_id} sounds wrong")

    def _stop(self, at: float, played_ms: int | None, cleared: bool, logged: list[ev.PlaybackCut]) -> None:
        given, heard = self._positions(min(at, self._call.left_at))
        self._playing, self._quiet_at = [], 0
        cuts = {cut.response_id: cut.heard_ms for cut in logged}
        if played_ms is not None:  # it is the app's word on the first that is not over
            first = next((id for id in given if id in cuts or heard[id] <= given[id] - 1), None)
            for number, id in enumerate([*given][[*given].index(first) :] if first else ()):
                is_over = id not in cuts and heard[id] > given[id] - 1  # given audio, behind a response that waits
                heard[id] = heard[id] * is_over if number else min(played_ms, given[id])
        for id, ms in given.items():
            demand(cleared or heard[id] > ms - 1, "audio.clear", f"{id} was cut at {heard[id]:g} ms, with no clear")
            logged_ms = heard[id] if id in self._replayed else cuts.get(id, ms)
            demand(abs(logged_ms - heard[id]) <= 1, "audio.cut", f"{heard[id]:g} ms of {id} was heard, not {logged_ms}")

    def _positions(self, at: float) -> tuple[dict[str, float], dict[str, float]]:
        """By response: how much was given, and how much of it was heard. Once the app reports, its word counts."""
        given: dict[str, float] = {}
        heard: dict[str, float] = {}
        reports = [chunk for chunk in self._call.app.played[self._reports :] if not chunk.clear]
        reported = next((n for n, (_, chunk) in enumerate(self._playing) if reports and chunk is reports[-1]), -1)
        for number, (start, chunk) in enumerate(self._playing):
            id, ms = chunk.response_id, len(chunk.data) / self._format.bytes_per_ms
            share = ms * (number <= reported) if reports else min(ms, max(0, at - start) * 1000)
            given[id], heard[id] = given.get(id, 0) + ms, heard.get(id, 0) + share
        return given, heard


def _judged_first(call: Observed, chunks: list[turnlog.AudioChunk]) -> None:
    """With `hold_audio`, no word is played that a check has not seen to its end."""
    guardrail, played = call.guardrail, {chunk.response_id for chunk in chunks if chunk.data}
    if not (played and guardrail and guardrail.hold_audio and guardrail.mode == "block" and "response" in guardrail.on):
        return
    judged = {word for job in call.app.checks if job.outcome.done() for word in words(job.subject)}
    for entry in entries_of(call):
        if entry.id in played and not entry.given:
            own = (r for r in call.truth.responses if r.words and r.words[-1][1].strip() in entry.text)
            is_whole = entry.status != "open" or any(read(response.ended) for response in own)
            is_judged = is_whole and judged.issuperset(words(entry.text))
            demand(is_judged, "audio.unchecked", f"{entry.text!r} was played before its verdict")


def _ends_what_was_cut(call: Observed, barge_in: Frame) -> bool:
    """Gemini's word that a turn is interrupted, where the listener has had nothing of that turn since a cut."""
    tick = read_tick(barge_in)
    turn = next((r for r in reversed(call.truth.responses) if read(r.shown, tick)), None)
    if turn is None or "'interrupted': True" not in str(barge_in.payload):
        return False
    objections = call.objections_to(turn, *(item for item in turn.answers if item.kind == "speech"))
    return any(read_tick(turn.shown) < at < tick for at in call.cuts) or any(at < tick for at in objections)


def cancels(call: Observed) -> None:
    """Once an `interrupt()` has arrived, a provider that can be stopped is no longer generating."""
    if call.app.interruptions and (pipe := call.world.pipe) and not pipe.up and call.provider in ACKNOWLEDGING:
        for response in call.truth.responses:
            goes_on = response.status == "open" and not response.told_to_stop
            goes_on &= read(response.shown, max(call.app.interruptions))
            demand(not goes_on, "audio.uncancelled", f"{response.id} was interrupted, and is still being generated")
            plays_on = response.is_playing and read(response.playbacks[-1], max(call.app.interruptions))
            plays_on &= not call.is_gone(response)
            plays_on &= pipe.server.open
            demand(not plays_on, "audio.uncancelled", f"{response.id} was interrupted, and the caller still hears it")


def context(call: Observed) -> None:
    """The cuts in history have been checked against the listener, so here they can say what was heard."""
    server = call.world.server
    heard = {entry.response_id: entry.heard_ms for entry in call.state.history if isinstance(entry, CutEntry)}
    taken, abandoned = {entry.id: entry.audio_ms for entry in entries_of(call)}, given_up(call)
    heard = {id: taken.get(id, 0) for id in abandoned} | heard
    for response in server.conversation if call.truncates else ():
        if isinstance(response, Response) and response.connection == server.connection:
            generated = sum(ms for _, ms in response.audio)
            kept, wanted = generated - response.truncated_ms, heard.get(response.id or "", generated)
            right = abs(kept - wanted) <= 1 or not generated or endings.reported_as_empty(response)
            may_go_on = response.id in abandoned and response is call.truth.responses[-1]  # xAI may never end it
            right |= may_go_on and "response.done" not in str(response.ended and response.ended.payload)
            demand(right, "audio.context", f"the provider keeps {kept} ms of {response.id}, and {wanted} was heard")


def lengths(call: Observed) -> None:
    """By id, where the wire has ids. A crash takes the count of an open response with it."""
    recorded = {entry.id: entry for entry in call.state.history if isinstance(entry, AssistantEntry)}
    cuts = call.logged(ev.PlaybackCut)
    for response in call.truth.responses:
        received = sum(ms for frame, ms in response.audio if frame.read)
        for cut in (cut for cut in cuts if cut.response_id == response.id):
            demand(cut.audio_ms <= received + 1, "audio.length", f"{cut} has more than was received")
        if (entry := recorded.get(response.id or "")) and read(response.ended) and not entry.inferred:
            demand(abs(entry.audio_ms - received) <= 1, "audio.length", f"{entry.id} had {received} ms: {entry}")


def text_was_cut(call: Observed, played_chars: int) -> None:
    """Called after an app that speaks the text itself has said how far it got."""
    entries = [entry for entry in entries_of(call) if entry.id in (response.id for response in call.truth.responses)]
    if entries and call.settings.get("output") == "text" and call.app.session.state in ("connected", "reconnecting"):
        cuts = [cut.heard_chars or 0 for cut in call.logged(ev.PlaybackCut) if cut.response_id == entries[-1].id]
        heard = min([len(entries[-1].text), *cuts])
        demand(heard <= played_chars, "audio.cut", f"{played_chars} characters were heard, not {heard}")


def _held_voice_was_talked_over(call: Observed) -> bool:
    """GPT-Live has no frame for a barge-in, and what the listener has yet to get of that speech is dropped."""
    began = [read_tick(r.shown) for r in call.truth.responses if call.is_live_speech(r) and read(r.shown)]
    speech = [item.shown for item in call.truth.items if item.kind == "speech"]
    return any(read_since(tick, *speech) for tick in began[-2:])
