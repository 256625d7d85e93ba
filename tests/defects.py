"""Mistakes that a realtime client could plausibly make, each with the invariant that must expose it.

A defect stands in for one method of the product. It gets the real method first, then that method's arguments.
"""

import dataclasses
import math
from collections.abc import Callable
from contextlib import contextmanager

import anyio
import pytest
from msgspec.structs import replace

from turnlog import Session, UnsupportedError
from turnlog._api import waiting
from turnlog._api.asides import Asides
from turnlog._runtime.captions import Captions
from turnlog._runtime.journal import Journal
from turnlog._runtime.redials import Redials
from turnlog._runtime.runtime import Runtime
from turnlog._tools.runner import Runner
from turnlog.adapters.gemini.prompts import Prompts
from turnlog.adapters.gemini.replies import Replies
from turnlog.adapters.gemini.speech import Speech as GeminiSpeech
from turnlog.adapters.live.voice import Voice
from turnlog.adapters.overloads import Overloads
from turnlog.adapters.realtime.adapter import RealtimeAdapter
from turnlog.adapters.realtime.responses import Responses
from turnlog.adapters.realtime.speech import Speech as RealtimeSpeech
from turnlog.core.adapter import Adapter
from turnlog.core.audio.given import GivenAudio
from turnlog.core.audio.playback import Playback
from turnlog.core.audio.speaker import Speaker
from turnlog.core.engine import engine
from turnlog.core.engine.connection import LEAVING
from turnlog.core.engine.director import Director
from turnlog.core.engine.engine import Engine
from turnlog.core.engine.follower import Follower
from turnlog.core.engine.intake import Intake
from turnlog.core.engine.keypad import Keypad
from turnlog.core.engine.liveness import Liveness
from turnlog.core.engine.repeats import Repeats
from turnlog.core.engine.resending import Resending
from turnlog.core.engine.rollover import Rollover
from turnlog.core.engine.sender import Sender
from turnlog.core.engine.watchdog import Watchdog
from turnlog.core.log import events as ev
from turnlog.core.log.values import Message, ToolOutput
from turnlog.core.state.ledger import Ledger
from turnlog.core.state.outbox import Outbox
from turnlog.projections import exports, heard, silences, state, summary
from turnlog.projections.history import History
from turnlog.projections.obligations import Obligations
from turnlog.projections.playout import Playout
from turnlog.projections.stages import Scene
from turnlog.projections.steering import Steering
from turnlog.projections.timeline import Timeline


@dataclasses.dataclass(frozen=True)
class Defect:
    code: str
    provider: str
    owner: type
    method: str
    faulty: Callable

    def __str__(self):
        return f"{self.code}-{self.provider}-{self.faulty.__name__}"

    @contextmanager
    def planted(self):
        real = getattr(self.owner, self.method)

        def stand_in(*args, **kwargs):
            return self.faulty(real, *args, **kwargs)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self.owner, self.method, stand_in)
            for kind in getattr(real, "kinds", ()):  # a fold finds its handlers in a table
                patch.setitem(self.owner._handlers, kind, stand_in)
            yield


DEFECTS = []


def defect(code, providers, owner, method):
    def register(faulty):
        DEFECTS.extend(Defect(code, provider, owner, method, faulty) for provider in providers.split())
        return faulty

    return register


# History


@defect("history.prefix", "openai", History, "_release")
def history_is_kept_sorted_by_time(real, history):
    real(history)
    history._entries.sort(key=lambda entry: entry.at)


@defect("history.order", "openai gemini gpt-live", History, "_response_ended")
def a_response_takes_its_place_when_it_ends(real, history, event):
    if response := history._open.get(event.response_id):
        history._pending.remove(response)
        history._pending.append(response)
    real(history, event)


@defect("history.order", "gemini gpt-live", History, "_speech_joined")
def a_spoken_turn_goes_ahead_of_the_open_response(real, history, event):
    waiting = len(history._pending)
    real(history, event)
    if len(history._pending) > waiting:
        history._pending.insert(0, history._pending.pop())


@defect("history.order", "gemini", GeminiSpeech, "keep_place")
def no_place_is_kept_for_a_trailing_transcript(real, speech, unprompted):
    return False


@defect("history.turn_missing", "openai", History, "_transcript_ended")
def a_turn_without_a_final_transcript_is_dropped(real, history, event):
    if event.status == "final":
        real(history, event)
    else:
        history._speech_abandoned(ev.SpeechAbandoned(event.turn_id))


@defect("history.phantom_turn", "openai", Ledger, "record")
def speech_that_was_never_committed_becomes_a_turn(real, ledger, event):
    if isinstance(event, ev.SpeechAbandoned):
        real(ledger, ev.SpeechJoined(event.turn_id))
        real(ledger, ev.TranscriptEnded(event.turn_id, "given_up"))
    real(ledger, event)


@defect("history.transcript_lost", "gemini gpt-live", History, "_transcript_extended")
def each_piece_of_a_transcript_replaces_the_last(real, history, event):
    history._transcript_revised(event)


@defect("history.rejected_kept", "openai", History, "_input_settled")
def a_refused_text_stays_in_history(real, history, event):
    real(history, ev.InputJoined(event.id) if isinstance(event, ev.InputRejected) else event)


@defect("history.tool_pairing", "gemini", History, "_input_settled")
def a_result_that_was_never_sent_is_left_out(real, history, event):
    if not isinstance(event, ev.InputDiscarded):
        real(history, event)


@defect("history.not_restored", "openai gemini gpt-live", engine, "seed_for")
def a_seed_omits_tool_results(real, *arguments):
    seed, trimmed = real(*arguments)
    return [(id, said) for id, said in seed if not isinstance(said, ToolOutput)], trimmed


@defect("history.unconfirmed", "openai gemini gpt-live", History, "_input_settled")
def whatever_was_sent_counts_as_delivered(real, history, event):
    real(history, ev.InputJoined(event.id) if isinstance(event, ev.InputJoined | ev.InputDiscarded) else event)


@defect("history.misrestored", "openai gpt-live", engine, "seed_for")
def the_models_words_are_seeded_as_the_users(real, *arguments):
    seed, trimmed = real(*arguments)
    return [(id, replace(said, role="user") if isinstance(said, Message) else said) for id, said in seed], trimmed


@defect("history.misrestored", "openai gemini", engine, "seed_for")
def a_seed_has_its_messages_newest_first(real, *arguments):
    seed, trimmed = real(*arguments)
    messages = [pair for pair in seed if isinstance(pair[1], Message)]
    return [messages.pop() if isinstance(said, Message) else (id, said) for id, said in seed], trimmed


@defect("history.misrestored", "openai", heard, "as_heard")
def a_seed_has_words_that_were_never_heard(real, history, part):
    return real([entry for entry in history if entry.kind != "cut"], part)


@defect("history.blocked_sent", "openai", Outbox, "_blocked")
def a_blocked_input_is_sent_all_the_same(real, outbox, event):
    outbox.held.discard(event.subject_id)


# Responses


@defect("response.reordered", "openai gemini gpt-live", History, "_text")
def words_are_recorded_in_reverse(real, history, event):
    real(history, event)
    if response := history._open.get(event.response_id):
        pieces = response.parts[event.channel, event.part]
        pieces.insert(0, pieces.pop() + " ")


@defect("response.missing", "openai", History, "_is_blank")
def an_interrupted_response_is_thrown_away(real, history, entry):
    return getattr(entry, "status", None) == "interrupted" or real(history, entry)


@defect("response.truncated", "gemini", Replies, "text")
def words_after_a_tool_call_are_ignored(real, replies, text, source):
    if not replies.generation().calls:
        real(replies, text, source)


@defect("response.duplicated", "openai", Responses, "_whole_text")
def the_final_text_is_added_to_its_own_pieces(real, responses, response, key, text):
    response.texts.pop(key, None)
    real(responses, response, key, text)


@defect("response.mixed", "gemini", Replies, "_end_caller")
def the_answer_to_a_result_continues_the_calling_response(real, replies):
    pass


@defect("lifecycle", "openai", Ledger, "record")
def an_interrupted_response_is_ended_twice(real, ledger, event):
    real(ledger, event)
    if isinstance(event, ev.ResponseEnded) and event.status == "interrupted":
        ledger.log.append(event)


# Replies


@defect("reply.text", "openai gemini", Obligations, "_reply")
def a_reply_has_only_its_last_response(real, obligations, status, batch):
    return real(obligations, status, [dataclasses.replace(debt, responses=debt.responses[-1:]) for debt in batch])


@defect("reply.text", "openai gemini gpt-live", Obligations, "_reply")
def a_reply_has_its_words_in_reverse(real, obligations, status, batch):
    reply = real(obligations, status, batch)
    return replace(reply, text=" ".join(reversed(reply.text.split())))


@defect("reply.text", "openai gemini gpt-live", Obligations, "_reply")
def a_reply_has_all_that_was_ever_said(real, obligations, status, batch):
    said = [*obligations._history.responses]
    return real(obligations, status, [dataclasses.replace(debt, responses=said) for debt in batch])


@defect("reply.text", "xai", RealtimeSpeech, "take_committed_speech")
def speech_that_our_response_took_up_is_answered_again(real, speech):
    return ()


@defect("reply.status", "openai gemini", Obligations, "_outcome")
def a_reply_that_was_cut_off_counts_as_answered(real, obligations, event, generation):
    status, error = real(obligations, event, generation)
    return "answered" if status == "interrupted" else status, error


@defect("reply.status", "openai gemini gpt-live", Obligations, "_reply")
def an_answer_is_reported_as_failed(real, obligations, status, batch):
    return real(obligations, "failed" if status == "answered" else status, batch)


@defect("reply.status", "openai xai", Obligations, "_reply")
def an_answer_to_speech_is_reported_as_interrupted(real, obligations, status, batch):
    is_to_speech = status == "answered" and all(debt.kind == "speech" for debt in batch)
    return real(obligations, "interrupted" if is_to_speech else status, batch)


@defect("reply.inferred", "gpt-live", Obligations, "_reply")
def a_guess_is_passed_off_as_certain(real, obligations, status, batch):
    return replace(real(obligations, status, batch), inferred=False)


@defect("reply.lost", "openai gemini", Ledger, "drop")
def speech_is_lost_with_its_connection_though_it_has_words(real, ledger, *arguments):
    if turns := tuple(cause for cause in ledger.conversation.causes() if cause.startswith("turn_")):
        ledger.record(ev.ReplyGivenUp(turns, "lost"))
    real(ledger, *arguments)


# Audio


@defect("audio.missing", "openai gemini gpt-live", Speaker, "add")
def the_first_chunk_of_a_response_is_dropped(real, speaker, id, data):
    is_first = id not in speaker._ledger.audio_ms
    real(speaker, id, data)
    del speaker.chunks[len(speaker.chunks) - is_first :]


@defect("audio.extra", "openai gemini gpt-live", Speaker, "add")
def audio_goes_on_after_a_cut(real, speaker, id, data):
    real(speaker, id, data)
    if (response := speaker._ledger.lifecycle.responses.get(id)) and response.cut:
        speaker._play(id, data)


@defect("audio.clear", "openai gpt-live", Speaker, "cut")
def the_listener_is_not_told_of_a_cut(real, speaker, played_ms):
    cuts = real(speaker, played_ms)
    speaker.chunks[:] = [chunk for chunk in speaker.chunks if not chunk.clear]
    return cuts


@defect("audio.cut", "openai gemini gpt-live", Playback, "_heard")
def audio_is_taken_to_play_at_half_speed(real, playback, track):
    heard = real(playback, track)
    return heard // 2 if heard < int(track.received_ms) else heard


@defect("audio.context", "xai", RealtimeAdapter, "truncate")
def the_provider_is_not_told_what_was_heard(real, adapter, id, heard_ms):
    pass


@defect("audio.uncancelled", "openai xai", RealtimeAdapter, "cancel")
def a_response_is_never_cancelled(real, adapter, id):
    pass


# Usage


@defect("usage.total", "gpt-live", Engine, "receive")
def frames_are_dropped_once_closing_has_begun(real, engine, frame):
    if engine.connection.phase is not LEAVING:
        real(engine, frame)


@defect("usage.total", "openai", Responses, "_bill")
def a_repeated_end_is_billed_again(real, responses, id, bill):
    responses._billed.clear()
    real(responses, id, bill)


@defect("usage.attribution", "openai", Responses, "_bill")
def usage_goes_to_the_latest_response(real, responses, id, bill):
    events = responses._port.events
    before = len(events)
    real(responses, id, bill)
    events[before:] = [replace(event, response_id=[*responses._recent][-1]) for event in events[before:]]


@defect("usage.requests", "gpt-live", Ledger, "record")
def a_report_of_seconds_counts_as_a_response(real, ledger, event):
    if isinstance(event, ev.UsageReported):
        event = replace(event, usage=replace(event.usage, responses=1))
    real(ledger, event)


# Waits


@defect("wait.early", "xai", Obligations, "_response_ended")
def obligations_are_counted_and_not_matched(real, obligations, event):
    oldest = tuple(obligations.causes())[: len(event.answers) or 1]
    real(obligations, replace(event, answers=oldest + event.answers))


@defect("wait.early", "openai gemini", Obligations, "_response_ended")
def a_cut_response_ends_every_wait_as_interrupted(real, obligations, event):
    real(obligations, replace(event, answers=tuple(obligations.causes())) if event.status == "interrupted" else event)


@defect("wait.early", "openai gemini", Obligations, "_response_ended")
def a_reply_cut_off_by_a_drop_is_passed_off_as_interrupted(real, obligations, event):
    real(obligations, replace(event, status="interrupted", final=True) if event.status == "lost" else event)


@defect("wait.early", "gemini gpt-live", Obligations, "_speech_started")
def speech_is_owed_nothing_until_its_reply_starts(real, obligations, event):
    pass


@defect("wait.early", "openai gemini gpt-live", Obligations, "_called")
def a_wait_ends_at_a_tool_call(real, obligations, event):
    obligations._open(event.call_id, "tool")


@defect("wait.early", "gemini", Replies, "turn_complete")
def every_turn_complete_settles_all_that_is_due(real, replies, content, bill):
    if replies.current:
        replies.current.answers += [cause for prompt in replies._prompts.due for cause in prompt.causes]
    real(replies, content, bill)


@defect("reply.inferred", "gemini", Prompts, "take")
def a_generation_takes_up_all_prompts(real, prompts, **how):
    prompt, answers = real(prompts, **how)
    return prompt, answers + [cause for other in prompts.due for cause in other.causes]


@defect("wait.early", "gemini", Prompts, "patience")
def a_prompt_is_given_up_after_half_a_second_of_silence(real, prompts):
    return 0.5


@defect("wait.early", "gemini", Replies, "_finish")
def filler_is_taken_for_the_answer(real, replies, generation, content):
    real(replies, generation, replace(content, interaction_status=None))


@defect("wait.early", "gpt-live", Voice, "_sound")
def speech_settles_work_that_the_backend_has_in_hand(real, voice, **how):
    speech = real(voice, **how)
    speech.answers += voice._in_hand()
    return speech


@defect("wait.early", "gpt-live", Ledger, "record")
def a_backends_end_settles_the_wait_before_it_is_spoken(real, ledger, event):
    by_backend = isinstance(event, ev.ResponseEnded) and event.status == "completed" and not event.inferred
    real(ledger, replace(event, final=True) if by_backend else event)


@defect("wait.early", "gpt-live", Voice, "_count_silence")
def a_breath_ends_the_speech(real, voice):
    voice._port.after("quiet", 0.5, voice.end_speech)


@defect("wait.hang", "openai gemini gpt-live", Outbox, "_dropped")
def a_reply_lost_with_its_connection_is_not_asked_for_again(real, outbox, event):
    asked = outbox.asked.copy()
    real(outbox, event)
    outbox.asked = asked


@defect("wait.hang", "gemini", Replies, "_stayed_silent")
def every_prompt_is_expected_to_get_a_turn_of_its_own(real, replies):
    pass


@defect("wait.hang", "gpt-live", Voice, "_stayed_silent")
def the_voice_is_expected_always_to_speak(real, voice):
    pass


@defect("wait.late", "gemini gpt-live", Adapter, "after")
def every_silence_is_waited_out_three_times(real, adapter, name, seconds, *action):
    real(adapter, name, seconds * 3, *action)


# The wire


@defect("wire.order", "openai", Outbox, "_dropped")
def unacknowledged_sends_are_put_back_in_reverse(real, outbox, event):
    outbox.waiting, outbox.in_flight = dict(reversed(outbox.in_flight.items())) | outbox.waiting, {}
    real(outbox, event)


@defect("wire.duplicate", "openai", engine, "seed_for")
def unacknowledged_sends_are_both_seeded_and_sent_again(real, ledger, *arguments):
    seed, trimmed = real(ledger, *arguments)
    return seed + [(id, said) for id, said in ledger.outbox.waiting.items() if isinstance(said, Message)], trimmed


@defect("wire.setup", "openai gemini", Adapter, "reconfigure")
def an_update_never_leaves(real, adapter, setup):
    pass


@defect("audio.length", "openai", Speaker, "_accept")
def only_the_last_piece_of_audio_counts(real, speaker, response_id, data):
    if response_id in speaker._ledger.audio_ms:
        speaker._ledger.audio_ms[response_id] = 0.001
    real(speaker, response_id, data)


@defect("wire.lost", "openai", Outbox, "_dropped")
def unacknowledged_sends_are_forgotten_at_a_drop(real, outbox, event):
    outbox.in_flight.clear()
    real(outbox, event)


@defect("wire.refused", "openai", RealtimeAdapter, "takes_request")
def a_reply_is_requested_during_another(real, adapter):
    return not (adapter.requests.outstanding or adapter.requests.paused)


# Tools, errors and the log


@defect("tool.once", "openai", Runner, "recover")
def a_resumed_call_runs_its_unfinished_tools_again(real, runner):
    for call in runner._rounds.unfinished.values():
        call.started = False
    real(runner)


@defect("tool.approval", "openai gemini gpt-live", Runner, "_await_approval")
async def approval_is_skipped(real, runner, call, seconds):
    pass


@defect("api.unexpected_error", "openai", Engine, "interrupt")
def interrupt_assumes_that_a_response_is_open(real, engine, *position):
    engine.connection.adapter.cancel([*engine.ledger.lifecycle.responses][-1])
    real(engine, *position)


@defect("fold.differs", "openai", Engine, "interrupt")
def an_interruption_is_noted_beside_the_log(real, engine, *position):
    real(engine, *position)
    for response in engine.ledger.lifecycle.responses.values():
        response.answers = ()


@defect("replay.differs", "openai", Journal, "add")
def the_log_loses_the_records_of_the_close(real, journal, records):
    if not any(isinstance(record.event, ev.SessionEnded) for record in records):
        real(journal, records)


# Steering


@defect("steer.direction", "openai", RealtimeAdapter, "direct")
def a_direction_replaces_the_standing_instructions(real, adapter, id, direction):
    adapter.requests.send((id,), {"instructions": direction.words or direction.instructions})


@defect("steer.given", "openai gemini", GivenAudio, "add")
def the_end_of_given_audio_is_left_out(real, given, id, data):
    real(given, id, data[:-80])


@defect("steer.heard", "openai gemini", Speaker, "has_audio_of")
def audio_counts_as_heard_once_it_has_come(real, speaker, response_id):
    return False


@defect("steer.filler", "openai", Director, "_drop_filler")
def filler_is_left_out_while_its_tool_runs(real, director, call_ids, awaited):
    return real(director, director._ledger.rounds.calls, awaited)


@defect("steer.context", "openai", History, "_queued")
def context_is_left_out_of_history(real, history, event):
    if getattr(event.content, "role", None) != "context":
        real(history, event)


@defect("steer.keys", "openai gpt-live", Keypad, "press")
def only_the_last_key_is_kept(real, keypad, pressed):
    keypad._keys = ""
    real(keypad, pressed)


@defect("steer.mute", "openai gemini", Engine, "silenced")
def a_muted_microphone_is_passed_on(real, engine, data):
    return data


@defect("steer.hang_up", "openai gpt-live", Director, "hangs_up")
def a_hang_up_does_not_wait(real, director):
    return True


@defect("steer.handoff", "openai gemini", Adapter, "serves")
def a_new_voice_is_sent_to_the_old_connection(real, adapter, setup):
    return real(adapter, replace(setup, voice=adapter.setup.voice))


@defect("steer.aside", "openai", Asides, "_bill")
def an_aside_is_free(real, *arguments):
    pass


@defect("steer.summary", "openai gemini", state, "in_context")
def a_summary_is_added_and_replaces_nothing(real, history, summary):
    return real(history, summary and replace(summary, covers=0))


@defect("steer.idle", "openai", waiting, "for_idle")
async def idleness_is_only_a_timer(real, runtime, seconds):
    await anyio.sleep(seconds)


@defect("audio.wait", "openai", Playback, "finishes_at")
def a_reply_counts_as_played_once_it_is_generated(real, playback, paused):
    end = real(playback, paused)
    return end if end == math.inf else None


@defect("steer.caption", "openai", Captions, "advance")
def captions_follow_generation(real, captions, *, ended):
    return real(captions, ended=True)


# Recovery


@defect("silence.frozen", "openai gemini gpt-live", Liveness, "standby_opened")
def a_standby_shows_nothing(real, *arguments):
    pass


@defect("silence.outage", "openai", Redials, "_backoff")
def a_caller_holds_the_line_through_the_whole_backoff(real, redials, failures, longest):
    return real(redials, failures, 8)


@defect("silence.stalled", "openai", Watchdog, "is_stalled")
def a_stall_is_left_to_the_reply_timeout(real, *arguments):
    return False


@defect("audio.resent", "openai gemini", Resending, "_take_unsafe")
def speech_goes_with_its_connection(real, *arguments):
    pass


@defect("audio.resent", "openai", Resending, "opened")
def speech_is_sent_again_twice(real, resending, setup):
    resending._again *= 3
    real(resending, setup)


# Reports and exports


@defect("report.playback", "openai gemini", Playout, "cut")
def what_was_cut_is_shown_as_played(real, *arguments):
    pass


@defect("report.silence", "openai", silences, "_sounds")
def a_response_is_sound_from_its_start(real, response, still_owed_since):
    return [(response.start, end) for _, end in real(response, still_owed_since)]


@defect("report.latency", "openai", Timeline, "_response_started")
def a_wait_is_measured_to_the_start_of_a_response(real, timeline, event):
    real(timeline, event)
    timeline._note_waits(timeline.responses[event.response_id])


@defect("report.explain", "openai", Scene, "_wait_in_app")
def a_tool_is_blamed_until_its_result_is_answered(real, scene, cause):
    return ("tool", "the tool lookup") if cause in scene.rounds.calls else real(scene, cause)


@defect("report.summary", "openai", summary, "_turns")
def only_turns_that_got_a_sound_are_listed(real, *arguments):
    return [turn for turn in real(*arguments) if turn.latency is not None]


@defect("report.control", "openai", Steering, "_end")
def words_that_were_generated_count_as_heard(real, steering, control, status=""):
    control.heard_in_full = True
    real(steering, control, status)


@defect("export.messages", "openai", exports, "as_heard")
def the_export_has_what_was_generated(real, history):
    return real(entry for entry in history if entry.kind != "cut")


@defect("export.transcript", "openai", exports, "_spoken")
def the_transcript_leaves_out_what_was_not_heard(real, entry, cut):
    return cut.heard_text if cut else real(entry, cut)


@defect("export.script", "gemini", Timeline, "_speech_joined")
def a_turn_with_no_start_is_no_speech(real, *arguments):
    pass


# The session's own decisions


@defect("call.moved", "openai", RealtimeAdapter, "can_update")
def every_update_takes_a_new_connection(real, adapter, setup):
    return False


@defect("call.moved", "gemini", Rollover, "next_step")
def a_planned_move_waits_for_no_pause(real, rollover, *args):
    return "switch"


@defect("reply.announced", "openai", Obligations, "_has_content")
def a_cough_is_announced_as_a_reply(real, obligations, reply):
    return True


@defect("history.phantom_turn", "openai", History, "_is_blank")
def a_response_with_nothing_in_it_is_an_entry(real, history, entry):
    return False


@defect("call.ended", "openai", RealtimeAdapter, "diagnose")
def a_server_that_goes_away_is_taken_to_hang_up(real, adapter, code, reason):
    ending = real(adapter, code, reason)
    return ending._replace(next="hang_up") if code == 1001 else ending


@defect("call.ended", "openai", RealtimeAdapter, "diagnose")
def a_lost_socket_is_taken_for_a_refusal(real, adapter, code, reason):
    ending = real(adapter, code, reason)
    return ending._replace(next="give_up") if code == 1006 else ending


@defect("call.deaf", "openai gemini", Sender, "send_audio")
def audio_is_dropped_once_a_response_has_begun(real, sender, audio):
    return sender._ledger.connections.proven or real(sender, audio)


@defect("call.limit", "openai", Runtime, "_check_limits")
def tokens_are_not_counted_against_the_limit(real, runtime):
    pass


@defect("reply.retry", "openai gpt-live", Overloads, "wait_after")
def a_rate_limit_is_not_waited_out(real, overloads, *error):
    return None


@defect("wait.timeout", "openai", Watchdog, "check")
def nothing_times_out(real, watchdog, *times):
    return None


@defect("reply.blocked", "openai", Obligations, "_blocked")
def a_blocked_subject_is_still_owed_its_reply(real, obligations, event):
    obligations._unchecked.discard(event.subject_id)


@defect("wire.unchecked", "openai", Ledger, "_hold")
def a_result_is_not_held_for_its_verdict(real, ledger, kind, id):
    if kind != "tool_result":
        real(ledger, kind, id)


@defect("audio.microphone", "openai", RealtimeAdapter, "send_audio")
def the_microphone_is_sent_backwards(real, adapter, data):
    real(adapter, data[::-1])


@defect("audio.microphone", "openai", Sender, "_goes_with_audio")
def the_microphone_waits_behind_a_clear_that_waits_its_turn(real, sender, mark):
    return False


@defect("response.status", "openai", Responses, "_end")
def a_cancelled_response_counts_as_completed(real, responses, response, status, *args, **kwargs):
    real(responses, response, "completed" if status == "interrupted" else status, *args, **kwargs)


@defect("response.call", "openai", History, "_call")
def a_broken_call_leaves_no_trace(real, history, event):
    if isinstance(event, ev.CallAssembled) or event.arguments is not None:
        real(history, event)


# Importing


@defect("import.history", "openai gemini gpt-live", Repeats, "sift")
def a_seed_is_taken_for_new_messages(real, repeats, commands):
    return [False] * len(commands)


@defect("import.usage", "gpt-live", Follower, "received")
def the_end_of_a_backends_work_is_not_read(real, follower, frame):
    if b'"response.completed"' not in frame:
        real(follower, frame)


# What is told of a call


@defect("wait.owed", "openai", Obligations, "_open")
def every_obligation_is_shown_as_an_input(real, obligations, id, kind):
    real(obligations, id, "input" if kind == "speech" else kind)


@defect("report.span", "openai", Timeline, "_response_started")
def the_apps_own_audio_shows_that_a_dropped_connection_works(real, timeline, event):
    real(timeline, event)
    timeline.connection.works = True


@defect("log.report", "openai", Intake, "record")
def rate_limits_are_not_logged(real, intake, event, connection):
    if not isinstance(event, ev.RateLimitsReported):
        real(intake, event, connection)


@defect("log.code", "openai", Intake, "record")
def an_error_has_its_message_for_a_code(real, intake, event, connection):
    if isinstance(event, ev.CallRejected):
        event = replace(event, error=replace(event.error, code=event.error.message))
    real(intake, event, connection)


@defect("tool.once", "xai", Ledger, "_lose_hosted_calls")
def the_providers_own_tool_is_taken_not_to_have_run(real, ledger):
    for call in [call for call in ledger.rounds.unfinished.values() if call.hosted]:
        ledger.finish_call(call.id, "not_run", {})


@defect("audio.unchecked", "openai", Speaker, "__init__")
def audio_is_never_held(real, speaker, ledger, format, *, hold_audio, **others):
    real(speaker, ledger, format, hold_audio=False, **others)


@defect("log.reference", "openai", Intake, "record")
def a_bill_names_a_response_that_never_was(real, intake, event, connection):
    if isinstance(event, ev.UsageReported) and event.response_id:
        event = replace(event, response_id=event.response_id.upper())
    real(intake, event, connection)


@defect("tool.status", "openai", Engine, "finish_call")
def a_tool_that_timed_out_is_said_not_to_have_run(real, engine, id, status, output):
    real(engine, id, "not_run" if status == "timed_out" else status, output)


@defect("usage.model", "gpt-live", Intake, "record")
def the_backends_tokens_are_billed_to_the_voice(real, intake, event, connection):
    real(intake, replace(event, model=None) if isinstance(event, ev.UsageReported) else event, connection)


@defect("wire.turn", "openai", RealtimeSpeech, "holds_requests")
def a_reply_is_asked_for_while_the_caller_speaks(real, speech):
    return real(speech) and not speech.open


@defect("wire.turn", "gemini", Prompts, "hold_back")
def prompts_go_as_they_come(real, prompts, **_):
    return False


@defect("audio.words", "openai", History, "_cut")
def a_cut_keeps_all_the_words(real, history, event):
    real(history, replace(event, heard_chars=10_000))


@defect("audio.cut", "azure", Speaker, "play_remotely")
def a_phone_line_is_taken_to_play_nothing(real, speaker, news):
    real(speaker, news)
    speaker.playback.remote.clear()


@defect("steer.given", "openai", GivenAudio, "_caller_is_speaking")
def the_apps_audio_talks_over_the_caller(real, given, id):
    return False


@defect("usage.total", "xai", Intake, "record")
def a_kind_of_token_that_was_never_billed_is_counted(real, intake, event, connection):
    if isinstance(event, ev.UsageReported):
        event = replace(event, usage=replace(event.usage, cached_image_tokens=1))
    real(intake, event, connection)


@defect("api.unsupported", "gemini", Session, "send_video_frame")
async def video_is_said_not_to_be_supported(real, session, frame):
    raise UnsupportedError(f"{session.model} does not support video frames.")
