"""Findings that state per response id rules out."""

from turnlog.simulation.findings import script as do
from turnlog.simulation.findings.finding import (
    GEMINI,
    GEMINI_2_5,
    GEMINI_3_8,
    GPT_LIVE,
    OPENAI_AND_AZURE,
    REALTIME,
    XAI,
    Finding,
    expect,
)
from turnlog.simulation.world.call import Call

STRAY_END = Finding(
    "8801",
    REALTIME,
    "live",
    happens="A `response.done` turns up during the next response: late after a cancel, or for a second time.",
    mechanism="An end and a bill go to the id that they name. An id is billed once, and the ledger admits one end.",
)


@STRAY_END.scenario(OPENAI_AND_AZURE, each={"seconds_late": (0, 8)})
@STRAY_END.scenario(XAI, variant={"barge_in_completes": False}, each={"seconds_late": (0, 8)})
def a_cancelled_response_ends_late(call: Call, seconds_late: float) -> None:
    sent = do.ask(call)
    call.provider.begin()
    cut = do.say(call)
    call.provider.delay_next_done()
    speech = do.talk(call)
    call.provider.begin()
    before = do.say(call)
    call.advance(seconds_late)
    call.provider.release_done()
    expect("the first reply", do.outcome(sent), ("interrupted", cut))
    expect("the bills so far", do.charged(call), do.billed(call.truth.responses[0]))
    after = do.say(call)
    call.provider.finish()
    expect("history", do.story(call.session.history), [sent.text, cut, speech, f"{before} {after}"])
    expect("the statuses", [entry.status for entry in do.responses(call)], ["interrupted", "completed"])
    expect("the bills", do.charged(call), do.billed(*call.truth.responses))


@STRAY_END.scenario()
def an_end_comes_twice(call: Call) -> None:
    first, reply = do.ask(call), do.answer(call)
    second = do.ask(call)
    call.provider.begin()
    before = do.say(call)
    call.provider.repeat_done()
    expect("the second reply", do.outcome(second), None)
    after = do.say(call)
    call.provider.finish()
    expect("history", do.story(call.session.history), [first.text, reply, second.text, f"{before} {after}"])
    expect("the bills", (do.charged(call), call.session.usage.responses), (do.billed(*call.truth.responses), 2))


LATE_CANCEL = Finding(
    "SIM-10",
    REALTIME,
    "sim",
    happens="The app's cancel is still in transit when the response finishes by itself.",
    mechanism="A cancel names its response and ends nothing locally. Only the provider's own end sets the status.",
)


@LATE_CANCEL.scenario()
def a_cancel_arrives_during_the_next_response(call: Call) -> None:
    call.send_audio()
    sent = do.ask(call)
    call.provider.begin()
    before = do.say(call)
    call.hold_sends()
    call.interrupt()
    after = do.say(call)
    call.provider.finish()
    speech = do.talk(call)
    call.provider.begin()
    call.release()
    reply = do.say(call)
    call.provider.finish()
    expect("history", do.story(call.session.history), [sent.text, f"{before} {after}", speech, reply])
    expect("the statuses", [entry.status for entry in do.responses(call)], ["completed", "completed"])


@LATE_CANCEL.scenario(OPENAI_AND_AZURE)
@LATE_CANCEL.scenario(XAI, both_ways=["cancels_by_id"])
def the_app_interrupts_with_the_end_in_transit(call: Call) -> None:
    first = do.ask(call)
    call.provider.begin()
    call.hold_frames()
    finished = do.say(call)
    call.provider.finish()
    call.interrupt()
    second = do.ask(call)
    call.release()
    reply = do.answer(call)
    expect("history", do.story(call.session.history), [first.text, finished, second.text, reply])
    expect("the replies", (do.outcome(first), do.outcome(second)), (("answered", finished), ("answered", reply)))


TALKS_PAST_CALL = Finding(
    "8760",
    GEMINI,
    "rec",
    happens="The model makes a non-blocking call, and then speaks or calls again within the same turn.",
    mechanism="A non-blocking call does not end its generation: all output up to `turnComplete` has one response id.",
)


@TALKS_PAST_CALL.scenario([GEMINI_2_5, GEMINI_3_8], tool={"background": True})
def the_turn_goes_on_after_a_call(call: Call) -> None:
    sent = do.ask(call)
    call.provider.begin()
    turn = [do.say(call), *do.make_calls(call), do.say(call), *do.make_calls(call)]
    do.end_reply(call)
    results = [do.tool_returns(call), do.tool_returns(call)]
    reply = do.answer(call)
    expect("history", do.story(call.session.history), [sent.text, " ".join(turn), *results, reply])


WORDS_CROSS_RESULT = Finding(
    "8760-accepted",
    GEMINI,
    "sim",
    happens="Words that follow a non-blocking call cross its result on the wire.",
    mechanism="Sending a non-blocking result ends no response, and the calling one holds its place in history.",
)


@WORDS_CROSS_RESULT.scenario([GEMINI_2_5, GEMINI_3_8], tool={"background": True}, each={"turn_ended": (False, True)})
def words_are_in_transit_as_the_result_leaves(call: Call, turn_ended: bool) -> None:
    sent = do.ask(call)
    call.provider.begin()
    [key] = do.make_calls(call)
    call.hold_frames()
    in_transit = do.say(call)
    if turn_ended:
        do.end_reply(call)
    result = do.tool_returns(call)
    call.release()
    reply = do.answer(call)
    expect("history", do.story(call.session.history), [sent.text, f"{key} {in_transit}", result, reply])
    expect("the reply", do.outcome(sent), ("answered", f"{in_transit} {reply}"))


SPEECH_ACROSS_ROUND = Finding(
    "SIM-18",
    GPT_LIVE,
    "rec",
    happens="The backend makes a call while the voice is speaking, about that work or about something else.",
    mechanism="Speech and backend work are separate responses. A call goes to the work of its delegation id.",
    unless=("long_silence", "unmarked_speech"),
)


@SPEECH_ACROSS_ROUND.scenario()
def speech_runs_across_a_tool_round(call: Call) -> None:
    speech = do.talk(call)
    do.start_work(call)
    call.provider.begin()
    words = [do.say(call)]
    [key] = do.make_calls(call)
    call.provider.backend_finish()
    words.append(do.say(call))
    result = do.tool_returns(call)
    call.provider.backend_begin()
    call.provider.backend_finish()
    words.append(do.say(call))
    do.end_reply(call)
    expect("history", do.story(call.session.history), [speech, key, " ".join(words), result])


@SPEECH_ACROSS_ROUND.scenario()
def a_further_call_comes_during_another_reply(call: Call) -> None:
    sent = do.ask(call)
    do.respond_with_calls(call)
    do.talk(call)
    call.provider.begin()
    aside = do.say(call)
    do.tool_returns(call)
    call.provider.backend_begin()
    do.make_calls(call)
    do.end_reply(call)
    call.heal()
    callers = {entry.id: len(entry.tool_calls) for entry in do.responses(call) if entry.tool_calls}
    expect("who made the calls", callers, {made.id: 1 for made in call.truth.responses if made.calls})
    expect("the other reply is an entry of its own", aside in do.story(call.session.history), True)
    expect("the calls of the first reply", sent.reply and len(sent.reply.tool_calls), 2)


AUDIO_AFTER_REPEAT = Finding(
    "SIM-36",
    XAI,
    "sim",
    happens="With push-to-talk, the app sends audio after a `response.done` has come twice.",
    mechanism="Audio is held only while a reply is open or expected, and an id that has ended never opens again.",
)


@AUDIO_AFTER_REPEAT.scenario(turn_detection=None)
def audio_follows_a_repeated_end(call: Call) -> None:
    _, first_speech = do.push_to_talk(call)
    first_reply = do.answer(call)
    call.provider.repeat_done()
    call.server.microphone()
    commit, speech = do.push_to_talk(call)
    expect("the audio reached the provider at once", bool(call.server.microphone()[0]), True)
    reply = do.answer(call)
    do.transcribe(call)
    expect("the reply", do.outcome(commit), ("answered", reply))
    expect("history", do.story(call.session.history), [first_speech, first_reply, speech, reply])


FINDINGS = (STRAY_END, LATE_CANCEL, TALKS_PAST_CALL, WORDS_CROSS_RESULT, SPEECH_ACROSS_ROUND, AUDIO_AFTER_REPEAT)
