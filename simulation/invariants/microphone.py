"""The caller's audio goes out at once and unaltered, unless the app has muted or batched it."""

import base64
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import turnlog
from turnlog.core.engine.connection import OPEN
from turnlog.simulation.invariants.evidence import Observed, demand
from turnlog.simulation.servers import sound

ev = turnlog.events
_LEAST_KEPT_MS = 29_500
_COMES_OF_A_TURN = (
    ev.ResponseStarted,
    ev.TranscriptExtended,
    ev.TranscriptRevised,
    ev.TranscriptEnded,
    ev.InputRejected,
)
_AUDIO = re.compile(rb'{"(?:type":"[\w.]*input_audio\w*\.append","audio|realtimeInput":{"audio":.*"data)":"([^"]*)"')


@contextmanager
def watching(call: Observed, loud: bool) -> Iterator[None]:
    """Round a step in which the app sends audio."""
    world, engine, pipe = call.world, call.app.session._engine, call.world.pipe
    backlog = engine.microphone.size or engine.microphone.batch_bytes or (pipe and pipe.up)
    if watched := pipe and call.app.muted and not backlog:
        world.server.microphone()
    sounds, frames, tasks = len(world.sounds), len(world.written), len(call.app.tasks)
    is_guarded = any(sent.guarded and sent.wait and not sent.wait.done for sent in call.app.inputs)
    yield
    has_returned = call.app.tasks[tasks].done() or engine.microphone.size or call.app.process
    demand(has_returned, "audio.microphone", "the app has to wait, though nothing is queued")
    if watched and world.pipe is pipe:
        audio, encoding, _ = world.server.microphone()
        is_loud = sound.is_loud(audio[len(audio) // 2 & ~1 :], encoding)
        demand(not is_loud, "steer.mute", "the provider heard the caller")
    if loud and not backlog and pipe and pipe is world.pipe and len(world.written) > frames:
        may_be_silent = call.app.muted or is_guarded or call.app.hung_up_at is not None or call.provider == "gpt-live"
        is_heard = len(world.sounds) > sounds or engine.microphone.size  # now, or once the provider takes audio
        demand(is_heard or may_be_silent, "steer.mute", "the caller was silenced")
    if loud and len(call.microphone) < engine.microphone.batch_bytes and not call.state.owed:  # a request ends a batch
        demand(len(world.sounds) == sounds, "audio.microphone", "less than a batch went at once")
    is_full = pipe and pipe is world.pipe and pipe.is_congested
    demand(not is_full or len(world.sounds) == sounds, "audio.microphone", "it was written to a socket that is full")
    is_open = (link := engine.connection) and link.phase is OPEN and not link.congested
    may_be_ahead = call.app.steers or len(call.microphone) > 500 * engine.setup.input_format.bytes_per_ms
    is_paced = call.provider == "gpt-live" and may_be_ahead  # it takes audio only at its own pace
    if is_open and not (call.push_to_talk or is_paced):
        is_gated = call.provider == "gemini" and bool(call.made)  # some models take none during a call
        demand(is_gated or not engine.microphone.size, "audio.microphone", "the caller's voice is being held back")


@contextmanager
def watching_video(call: Observed) -> Iterator[None]:
    """Round a step in which the app sends a frame. Some models take none during a call."""
    link, before = call.app.session._engine.connection, len(call.world.written)
    takes_it = call.provider == "gemini" and not (call.made or call.app.handed_to)
    is_due = takes_it and link and link.phase is OPEN and not link.congested and call.app.session.state == "connected"
    yield
    has_gone = any(b'"video"' in frame for frame in call.world.written[before:])
    demand(has_gone or not is_due, "audio.microphone", "a frame of video was left out")


def pauses(call: Observed) -> None:
    """Neither Gemini's voice detection nor GPT-Live's voice moves on when audio just stops."""
    app, world, end = call.app, call.world, min(call.app.records[-1].at, call.left_at)
    if len(world.providers) > 1 or call.logged(ev.ConnectionDropped) or "call_id" in call.settings or world.congestions:
        return
    last = max((number for number, frame in enumerate(world.written) if _AUDIO.match(frame)), default=None)
    if call.provider == "gpt-live":
        demand(last or end < 1, "audio.microphone", "nothing kept the model's clock running")
    elif call.provider == "gemini" and last and not (call.push_to_talk or call.made or call.pauses or app.steers):
        was_told = any(b"audioStreamEnd" in frame for frame in world.written[last:])
        demand(was_told or end < call.sounds[-1] + 2, "audio.microphone", "it was not told that the audio had stopped")


def _audio_of(frames: Iterable[bytes]) -> bytes:
    return b"".join(base64.b64decode(found[1]) for frame in frames if (found := _AUDIO.match(frame)))


def resent_whole(call: Observed) -> None:
    """What goes again has sound. With push-to-talk, a first turn of which nothing has come goes from its very start."""
    app, format = call.app, call.app.session.input_format
    for seq, resent in [(r.seq, r.event) for r in app.records if isinstance(r.event, ev.SpeechResent)][:1]:
        demand(call.sounds or call.world.sounds, "audio.resent", f"{resent} has no sound")
        events = [record.event for record in app.records[:seq]]
        is_first = not any(isinstance(event, _COMES_OF_A_TURN) for event in events)
        is_first &= sum(isinstance(event, ev.ConnectionDropped) for event in events) == 1
        if call.push_to_talk and is_first and not (app.steers or call.clears or call.converts(format)):
            size = len(_audio_of(frame for connection, frame in call.world.sounds if connection == 0))
            sent_ms = min(size / format.bytes_per_ms, _LEAST_KEPT_MS)
            demand(resent.ms > sent_ms - 1, "audio.resent", f"{resent} lacks some of {sent_ms:g} ms")


def samples(call: Observed) -> None:
    """Audio that is not converted or muted goes out sample for sample, or the log says how much did not."""
    app, format, providers = call.app, call.app.session.input_format, call.world.providers
    if call.converts(format) or app.steers or app.process or not call.microphone:
        return
    written = _audio_of(call.world.written)
    discarded = sum(record.event.ms for record in app.records if isinstance(record.event, ev.AudioDiscarded))
    missing = (len(call.microphone) - len(written)) / format.bytes_per_ms
    demand(missing <= discarded + 1, "audio.microphone", f"{missing:g} ms never went, and the log has {discarded}")
    if len(providers) == 1 and providers != ["gpt-live"]:  # or some goes twice, or silence fills its gaps
        demand(call.microphone.startswith(written), "audio.microphone", "the provider got other samples")


def recordings(call: Observed) -> None:
    """`record="audio"` keeps both sides sample for sample, and no length in the log exceeds what there was."""
    app, kept = call.app, call.logged(ev.AudioRecorded)
    is_unaltered = not (app.steers or app.process)
    if call.settings.get("record") == "audio" and not app.process:
        played = iter((each.response_id, each.data) for each in kept if each.response_id)
        has_all = all((c.response_id, c.data) in played for c in app.chunks if c.data)  # a clear can overtake others
        demand(has_all, "log.report", "audio that was played is not kept")
        heard = b"".join(each.data for each in kept if not each.response_id)
        demand(heard == call.microphone or not is_unaltered, "log.report", "another microphone is kept")
    most_ms = len(call.microphone) / app.session.input_format.bytes_per_ms + 1
    lengths = [each.ms for each in call.logged(ev.SpeechResent)] + [each.ms for each in call.logged(ev.AudioDiscarded)]
    demand(max(lengths, default=0) <= most_ms or not is_unaltered, "log.report", f"{lengths} ms is more than was sent")
