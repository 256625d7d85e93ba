"""Each exemption is needed: two histories of a provider differ in what matters, and give the client the same frames."""

import json
import re

import pytest

from turnlog.simulation.findings import script as do
from turnlog.simulation.findings.finding import GEMINI_2_5
from turnlog.simulation.invariants import EXEMPTIONS
from turnlog.simulation.servers.realtime.responses import TurnedDown
from turnlog.simulation.servers.truth import Item
from turnlog.simulation.world.call import Call

TWINS = {}


def twins(model, **settings):
    """The script plays one history or the other, and returns the fact in which they differ."""
    return lambda script: TWINS.setdefault(script.__name__, (script, model, settings))


def frames(call):
    """With their times. Ids and bills are drawn from a counter of the simulator's, so only their shape counts."""
    text = json.dumps([(at, frame.payload) for at, frame in call.world.reads], default=repr)
    text = re.sub(r'("\w*(?:[tT]oken\w*|id)": )"?[\w-]+"?', r"\1_", text)
    return re.sub(r"handle-\d+", "handle", text)


def prompts(call):
    return [item.text for item in call.truth.responses[-1].answers]


def speak(call, text):
    call.send_audio()
    call.provider.user_starts(text)
    call.provider.user_stops()


def reply(call, text):
    call.provider.begin()
    call.provider.say(text)
    call.provider.finish()


def type_during_speech(call, overtaken):
    call.send_audio()
    call.hold_sends()
    call.send("Typed", respond=False)
    if not overtaken:
        call.deliver_send()


@twins(GEMINI_2_5)
def unseen_start(call, overtaken):
    type_during_speech(call, overtaken)
    speak(call, "Spoken")
    call.release()
    call.provider.transcribe()
    return [fact.text for fact in call.server.conversation if isinstance(fact, Item)]


def pause(call, seconds, begins_anew):
    call.advance(0.2)
    call.provider.begin()
    call.provider.say("One")
    if begins_anew:
        call.provider.finish()
    call.advance(seconds)
    if begins_anew:
        call.provider.begin()
    call.provider.say(" two")
    return len(call.truth.responses)


@twins("gpt-live")
def long_silence(call, begins_anew):
    return pause(call, 5, begins_anew)


@twins(GEMINI_2_5, options={"proactivity": {"proactiveAudio": True}})
def long_silence_in_the_callers_speech(call, two_turns):
    call.send_audio()
    call.provider.user_starts("One" if two_turns else "One two")
    call.provider.transcribe()
    if two_turns:
        call.provider.user_stops()
        call.provider.begin()
        call.provider.ignore()
    call.advance(3)
    if two_turns:
        call.provider.user_starts("two")
    call.provider.transcribe()
    return [item.text for item in call.truth.items]


@twins("gpt-live")
def short_pause(call, begins_anew):
    return pause(call, 0.4, begins_anew)


@twins("gpt-live", variants={"gpt-live": {"idle_frames": False}})
def short_pause_by_the_providers_clock_which_stands_while_our_audio_is_held(call, begins_anew):
    call.advance(0.2)
    call.provider.begin()
    call.provider.say("One")
    if begins_anew:
        call.provider.finish()
    call.hold_sends()
    for _ in range(3):
        call.advance(0.7)
    call.release()
    if begins_anew:
        call.provider.begin()
    call.provider.say(" two")
    return len(call.truth.responses)


@twins("gpt-live", variants={"gpt-live": {"audio_leads": True, "idle_frames": False}})
def short_pause_in_audio_that_leads_its_word(call, begins_anew):
    call.advance(0.2)
    call.provider.speak_unprompted()
    call.hold_frames()
    if begins_anew:
        call.provider.finish()
        call.provider.begin()
    call.provider.say("Two")
    call.deliver_frame()
    call.drop()
    return len(call.truth.responses)


@twins("gpt-live", variants={"gpt-live": {"idle_frames": False}})
def long_silence_that_only_the_providers_times_show(call, begins_anew):
    call.advance(0.2)
    call.hold_frames()
    count = pause(call, 0.8, begins_anew)
    call.release()
    return count


@twins("gpt-live", profile={"fork": True})
def long_silence_before_a_fork(call, has_finished):
    call.advance(0.2)
    call.provider.begin()
    call.provider.say("One")
    if has_finished:
        call.provider.finish()
    call.advance(5)
    call.provider.expire()
    return len(call.server.conversation)


@twins("gpt-live", call_id="rtc_1", variants={"gpt-live": {"idle_frames": False}})
def long_silence_of_work_that_went_on_while_we_were_away(call, has_ended):
    call.send("Question")
    call.provider.backend_begin()
    call.hold_frames()
    if has_ended:
        call.provider.backend_finish("Found")
    call.outage(20)
    call.advance(30)
    return call.truth.responses[0].status


@twins("gpt-live")
def unmarked_speech(call, takes_it_up):
    call.advance(0.2)
    call.send("Question")
    call.provider.backend_begin()
    call.provider.begin()
    call.provider.say("One")
    call.provider.backend_finish("Found")
    (call.provider.say if takes_it_up else call.provider.talk_on)(" two")
    return prompts(call)


@twins("gpt-live", call_id="rtc_1", variants={"gpt-live": {"idle_frames": False, "sentences": False}})
def unmarked_speech_that_runs_on_into_work(call, begins_anew):
    call.hold_sends()
    call.send("Question")
    call.provider.speak_unprompted()
    call.release()
    call.provider.backend_begin()
    if begins_anew:
        call.provider.finish()
        call.provider.begin()
    call.provider.say(" two")
    return len(call.truth.responses)


@twins("vertex:gemini-live-2.5-flash-native-audio", tool={"background": True}, either="answer_per_result")
def second_answer(call, _):
    call.send("Question")
    call.provider.begin()
    call.provider.call([("lookup", {"key": "a"}), ("lookup", {"key": "b"})])
    call.provider.finish()
    call.provider.complete_turn()
    call.tool_returns(0, "A")
    call.tool_returns(0, "B")
    reply(call, "Answer")
    return prompts(call)


@twins(GEMINI_2_5, either="every_turn_completes")
def merged_prompts(call, _):
    call.send("First")
    call.advance(11)
    call.send("Second")
    reply(call, "Answer")
    return prompts(call)


@twins(GEMINI_2_5)
def unmarked_transcript(call, two_turns):
    speak(call, "One" if two_turns else "One two")
    call.provider.transcribe()
    reply(call, "Answer")
    call.provider.overtake_transcript()
    speak(call, "two") if two_turns else call.send_audio()
    call.provider.transcribe()
    return [item.text for item in call.truth.items]


@twins(GEMINI_2_5, turn_detection={"type": "server_vad", "interrupt_response": False})
def unmarked_transcript_during_a_reply_that_speech_cannot_cut(call, two_turns):
    speak(call, "One" if two_turns else "One two")
    call.provider.transcribe()
    call.provider.begin()
    call.provider.say("Answer")
    speak(call, "two") if two_turns else call.send_audio()
    call.provider.transcribe()
    return [item.text for item in call.truth.items]


def push_again_after_a_stall(call, said_again):
    call.server.next_speech = "Hello"
    call.send_audio()
    call.commit_audio()
    call.provider.transcribe_rest()
    call.advance(35)
    call.server.next_speech = "Hello" if said_again else "Goodbye"
    call.send_audio()


@twins("gemini:gemini-3.8-live", turn_detection=None)
def unmarked_transcript_of_a_stalled_turn(call, said_again):
    push_again_after_a_stall(call, said_again)
    call.hold_frames()
    if not said_again:
        call.provider.repeat_transcript()
    call.commit_audio()
    if said_again:
        call.provider.transcribe_rest()
    call.release()
    return [item.text for item in call.truth.items]


@twins("gemini:gemini-3.8-live", turn_detection=None)
def unmarked_transcript_ahead_of_a_commit(call, said_again):
    push_again_after_a_stall(call, said_again)
    do.play(call, "notice_speech transcribe_rest" if said_again else "repeat_transcript")
    call.commit_audio()
    return [item.text for item in call.truth.items]


@twins(GEMINI_2_5, turn_detection=None, variants={"gemini": {"every_turn_completes": False}})
def unmarked_transcript_of_two_pushed_turns(call, is_the_seconds):
    call.server.next_speech = "One" if is_the_seconds else "One two"
    call.send_audio()
    call.commit_audio()
    call.provider.transcribe()
    call.server.next_speech = "two" if is_the_seconds else "three"
    call.send_audio()
    call.commit_audio()
    call.provider.transcribe()
    return [item.text for item in call.truth.items]


@twins(GEMINI_2_5, turn_detection=None, variants={"gemini": {"every_turn_completes": False}})
def unmarked_transcript_during_the_next_pushed_turn(call, is_the_seconds):
    call.server.next_speech = "One" if is_the_seconds else "One two"
    call.send_audio()
    do.play(call, "notice_speech transcribe")
    call.commit_audio()
    call.server.next_speech = "two" if is_the_seconds else "three"
    call.send_audio()
    do.play(call, "notice_speech transcribe")
    return [item.text for item in call.truth.items]


@twins(GEMINI_2_5, turn_detection=None)
def unseen_start_of_pushed_speech(call, overtaken):
    type_during_speech(call, overtaken)
    do.play(call, "notice_speech transcribe")
    call.release()
    return [fact.kind for fact in call.server.conversation if isinstance(fact, Item)]


@twins(GEMINI_2_5, tool={"background": True})
def unnamed_cut(call, by_the_caller):
    call.send_audio()
    call.send("Question")
    call.provider.begin()
    call.provider.call([("lookup", {"key": "a"})])
    call.provider.say("Looking")
    call.hold_sends()
    call.tool_returns(0, "A")
    call.provider.user_starts("Stop") if by_the_caller else call.release()
    return len(call.truth.barge_ins)


@twins("xai", variants={"xai": {"barge_in_completes": True}})
def unnamed_cut_before_the_first_word(call, by_the_caller):
    call.send_audio()
    call.send("Question")
    call.provider.begin()
    if not by_the_caller:
        call.provider.finish_empty()
    call.provider.user_starts("Stop")
    return call.truth.responses[0].status


@twins("xai", variants={"xai": {"barge_in_completes": True}})
def unnamed_cut_whose_speech_shows_late(call, by_the_caller):
    call.send_audio()
    call.send("Question")
    call.provider.begin()
    call.hold_frames()
    if not by_the_caller:
        call.provider.finish_empty()
    call.provider.user_starts("Stop")
    while not call.truth.responses[0].ended.read:
        call.deliver_frame()
    call.advance(0.3)
    call.release()
    return call.truth.responses[0].status


@twins(GEMINI_2_5, options={"proactivity": {"proactiveAudio": True}})
def out_of_turn(call, declines):
    call.send("First")
    call.provider.begin()
    if declines:
        call.provider.ignore()
    call.advance(11)
    call.send("Second")
    if declines:
        call.provider.begin()
    call.provider.say("Answer")
    return prompts(call)


@twins("azure-gpt-live:gpt-live-1", variants={"gpt-live": {"azure": True}})
def unnamed_delegation(call, for_speech):
    call.advance(0.2)
    call.hold_sends()
    call.send("Typed")
    while len(call.world.pipe.up) > 1:  # all but the request arrives
        call.deliver_send()
    call.provider.user_starts("Spoken")
    call.provider.user_stops()
    if for_speech:
        call.provider.delegate()
    else:
        call.release()
        call.provider.backend_begin()
    return prompts(call)


@twins("azure-gpt-live:gpt-live-1", variants={"gpt-live": {"azure": True}}, call_id="rtc_1")
def unnamed_delegation_after_a_drop(call, request_arrives):
    call.hold_sends()
    call.send("First")
    while len(call.world.pipe.up) > (0 if request_arrives else 1):
        call.deliver_send()
    call.fail_next_send()
    call.send("Second")
    call.release()
    call.provider.backend_begin()
    return prompts(call)


@twins("xai", variants={"xai": {"echoes_metadata": False, "cancels_by_id": True}})
def unnamed_delegation_behind_an_error_that_names_nothing(call, turned_down):
    """Either the provider starts again after our cancel, or it drops its early reply and our request comes late."""
    call.send_audio()
    call.hold_sends()
    call.request_reply()
    call.provider.user_starts()
    if turned_down:
        call.provider.turn_down_next_request("internal_error")
        call.deliver_send()
    else:
        call.server.emit_refusal(TurnedDown("internal_error", "The request was not taken."), None)
    do.play(call, "begin_early delay_next_done")
    call.interrupt()
    if turned_down:
        call.deliver_send()
    call.provider.user_stops()
    if not turned_down:
        call.server.responses.cancel(call.server.responses.active, "turn_detected")
        call.deliver_send()
    call.provider.begin()
    return call.truth.responses[-1].requested


@twins(GEMINI_2_5)
def unseen_prompt(call, to_speech):
    call.send_audio()
    call.hold_sends()
    call.send("Typed")
    speak(call, "Spoken") if to_speech else call.release()
    reply(call, "Answer")
    return prompts(call)


@twins(GEMINI_2_5, options={"proactivity": {"proactiveAudio": True}}, guardrail={"on": ["input"], "timeout": 600})
def unseen_prompt_that_was_given_up_while_ours_was_held(call, declines):
    call.send("First")
    call.send("Second")
    call.check_passes()
    call.provider.begin()
    if declines:
        call.provider.ignore()
    call.advance(12)
    call.hold_sends()
    call.check_passes()
    if declines:
        call.release()
        call.provider.begin()
    call.provider.say("Answer")
    return prompts(call)


@twins("gemini", reconnect=False)
def unacknowledged_send(call, lost):
    if lost:
        call.hold_sends()
    call.send("Typed")
    call.drop()
    return [item.text for item in call.truth.items]


@twins("gemini")
def no_warning(call, forgets):
    call.provider.issue_handle()
    if forgets:
        call.provider.forget_handles()
    return len(call.server.sessions.handles)


@twins("gpt-live", call_id="rtc_1", variants={"gpt-live": {"idle_frames": False}})
def no_warning_of_a_call_that_was_made_while_we_were_away(call, makes_it):
    call.send("Question")
    call.provider.backend_begin()
    call.hold_frames()
    if makes_it:
        call.provider.call()
    call.outage(20)
    call.advance(30)
    return len(call.judge.made)


@twins("openai")
def crossed_on_the_wire(call, is_over):
    call.send("Question")
    call.provider.begin()
    call.provider.say("Answer")
    call.hold_frames()
    if is_over:
        call.provider.finish()
    call.interrupt()
    return [refusal.reason.partition(":")[0] for refusal in call.truth.refusals]


@pytest.mark.parametrize("exemption", sorted({*EXEMPTIONS, *TWINS}))
def test_two_histories_give_the_same_frames(exemption):
    script, model, settings = TWINS[exemption]
    seen, facts = [], []
    for way in (False, True):
        given = dict(settings)
        if unknown := given.pop("either", None):
            given["variants"] = {model.partition(":")[0]: {unknown: way}}
        with Call(model, **given) as call:
            facts.append(script(call, way))
            seen.append(frames(call))
    assert seen[0] == seen[1]
    assert facts[0] != facts[1]
