"""Mistakes that a realtime client could plausibly make, each with the invariant that must expose it.

A defect stands in for one method of the product. It gets the real method first, then that method's arguments.
"""

from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
from msgspec.structs import replace

from turnlog._journal import Journal
from turnlog._runner import Runner
from turnlog.adapters.gemini.exchanges import Exchanges
from turnlog.adapters.gemini.speech import Speech as GeminiSpeech
from turnlog.adapters.live.voice import Voice
from turnlog.adapters.realtime.adapter import RealtimeAdapter
from turnlog.adapters.realtime.responses import Responses
from turnlog.core import events as ev
from turnlog.core.engine import Engine
from turnlog.core.ledger import Ledger
from turnlog.core.outbox import Outbox
from turnlog.core.values import Message, ToolOutput
from turnlog.projections.history import History
from turnlog.projections.obligations import Obligations


@dataclass(frozen=True)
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


@defect("history.order", "gemini", GeminiSpeech, "before_generation")
def no_place_is_kept_for_a_trailing_transcript(real, speech):
    pass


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


@defect("history.not_restored", "openai gemini gpt-live", Engine, "_seed")
def a_seed_omits_tool_results(real, engine, adapter):
    return [(id, said) for id, said in real(engine, adapter) if not isinstance(said, ToolOutput)]


# Responses


@defect("response.missing", "openai", History, "_is_blank")
def an_interrupted_response_is_thrown_away(real, history, entry):
    return getattr(entry, "status", None) == "interrupted" or real(history, entry)


@defect("response.truncated", "gemini", Exchanges, "text")
def words_after_a_tool_call_are_ignored(real, exchanges, text, source):
    if not exchanges.generation().called:
        real(exchanges, text, source)


@defect("response.duplicated", "openai", Responses, "_whole_text")
def the_final_text_is_added_to_its_own_pieces(real, responses, response, key, text):
    response.texts.pop(key, None)
    real(responses, response, key, text)


@defect("response.mixed", "gemini", Exchanges, "results_complete")
def the_answer_to_a_result_continues_the_calling_response(real, exchanges, caller, call_ids):
    if exchanges.current:
        exchanges.current.answers += call_ids
    else:
        real(exchanges, caller, call_ids)


@defect("lifecycle", "openai", Ledger, "record")
def an_interrupted_response_is_ended_twice(real, ledger, event):
    real(ledger, event)
    if isinstance(event, ev.ResponseEnded) and event.status == "interrupted":
        ledger.log.append(event)


# Usage


@defect("usage.total", "gpt-live", Engine, "receive")
def frames_are_dropped_once_closing_has_begun(real, engine, frame):
    if not engine.closing:
        real(engine, frame)


@defect("usage.total", "openai", Responses, "_bill")
def a_repeated_end_is_billed_again(real, responses, id, bill):
    responses._billed.clear()
    real(responses, id, bill)


@defect("usage.attribution", "openai", Responses, "_bill")
def usage_goes_to_the_latest_response(real, responses, id, bill):
    events = responses._adapter.events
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


@defect("wait.early", "gemini", Exchanges, "turn_complete")
def every_turn_complete_settles_all_that_is_due(real, exchanges, content, bill):
    if exchanges.current:
        exchanges.current.answers += [cause for prompt in exchanges.due for cause in prompt.causes]
    real(exchanges, content, bill)


@defect("wait.early", "gemini", Exchanges, "_start")
def a_generation_takes_up_all_prompts(real, exchanges, prompt, answers):
    return real(exchanges, prompt, answers + [cause for other in exchanges.due for cause in other.causes])


@defect("wait.early", "gemini", Exchanges, "await_output")
def a_prompt_is_given_up_after_half_a_second_of_silence(real, exchanges):
    exchanges._adapter.after("output", 0.5, exchanges._no_output)


@defect("wait.early", "gemini", Exchanges, "_finish")
def filler_is_taken_for_the_answer(real, exchanges, generation, content, cut):
    real(exchanges, generation, replace(content, interaction_status=None), cut)


@defect("wait.early", "gpt-live", Voice, "_sound")
def speech_settles_work_that_the_backend_has_in_hand(real, voice):
    speech = real(voice)
    speech.answers += voice._adapter.backend.in_hand()
    return speech


@defect("wait.early", "gpt-live", Ledger, "record")
def a_backends_end_settles_the_wait_before_it_is_spoken(real, ledger, event):
    by_backend = isinstance(event, ev.ResponseEnded) and event.status == "completed" and not event.inferred
    real(ledger, replace(event, final=True) if by_backend else event)


@defect("wait.early", "gpt-live", Voice, "__init__")
def a_breath_ends_the_speech(real, voice, adapter):
    real(voice, adapter)
    voice._quiet = 0.5


@defect("wait.hang", "openai gemini gpt-live", Outbox, "_dropped")
def a_reply_lost_with_its_connection_is_not_asked_for_again(real, outbox, event):
    asked = outbox.asked.copy()
    real(outbox, event)
    outbox.asked = asked


@defect("wait.hang", "gemini", Exchanges, "_no_output")
def every_prompt_is_expected_to_get_a_turn_of_its_own(real, exchanges):
    pass


@defect("wait.hang", "gpt-live", Voice, "_stayed_silent")
def the_voice_is_expected_always_to_speak(real, voice):
    pass


# The wire


@defect("wire.order", "openai", Outbox, "_dropped")
def unacknowledged_sends_are_put_back_in_reverse(real, outbox, event):
    outbox.waiting, outbox.in_flight = dict(reversed(outbox.in_flight.items())) | outbox.waiting, {}
    real(outbox, event)


@defect("wire.duplicate", "openai", Engine, "_seed")
def unacknowledged_sends_are_both_seeded_and_sent_again(real, engine, adapter):
    waiting = engine.ledger.outbox.waiting
    return real(engine, adapter) + [(id, said) for id, said in waiting.items() if isinstance(said, Message)]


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


@defect("api.unexpected_error", "openai", Engine, "interrupt")
def interrupt_assumes_that_a_response_is_open(real, engine, played_ms=None):
    engine.adapter.cancel([*engine.ledger.lifecycle.responses][-1])
    real(engine, played_ms)


@defect("replay.differs", "openai", Journal, "add")
def the_log_loses_the_records_of_the_close(real, journal, records):
    if not any(isinstance(record.event, ev.SessionEnded) for record in records):
        real(journal, records)
