"""Findings that obligations rule out, since only its own answer settles one."""

import turnlog
from turnlog.simulation.findings import script as do
from turnlog.simulation.findings.finding import (
    ALL,
    GEMINI,
    GEMINI_2_5,
    GEMINI_3_1,
    GEMINI_3_8,
    GEMINI_THINKING,
    GPT_LIVE,
    OPENAI_AND_AZURE,
    REALTIME,
    XAI,
    Finding,
    expect,
)
from turnlog.simulation.world.call import Call

UNASKED_RESPONSE = Finding(
    "8763c #3",
    ALL,
    "rec",
    happens="A response that nobody asked for ends while a text, or a tool round, is waiting for its own answer.",
    mechanism="A response's end lists the causes that it answered, and settles only obligations that wait on those.",
    unless=("unmarked_speech", "unseen_prompt", "merged_prompts", "out_of_turn", "long_silence"),
)


@UNASKED_RESPONSE.scenario([*ALL, GEMINI_2_5])
def text_is_sent_during_the_reply_to_speech(call: Call) -> None:
    do.talk(call)
    do.start_reply(call)
    do.say(call)
    sent = do.ask(call)
    wait = call.wait()
    for move in ("backend_begin", "backend_finish", "talk_on", "say"):  # it runs on past any work for the text
        if do.can(call, move):
            getattr(call.provider, move)()
    do.end_reply(call)
    expect("the waits, after the other response", (do.outcome(sent), do.outcome(wait)), (None, None))
    reply = do.answer(call)
    expect("the waits", (do.outcome(sent), do.outcome(wait)), (("answered", reply),) * 2)


@UNASKED_RESPONSE.scenario([*OPENAI_AND_AZURE, *GPT_LIVE])
def speech_is_answered_while_a_result_awaits_its_answer(call: Call) -> None:
    sent = do.ask(call)
    do.respond_with_calls(call)
    do.start_talking(call)
    do.tool_returns(call)
    call.provider.user_stops()
    do.transcribe(call)
    call.provider.begin()
    do.say(call)
    do.end_reply(call)
    expect("the wait, after the other response", do.outcome(sent), None)
    reply = do.answer(call)
    expect("the wait ends on its own answer", sent.reply and sent.reply.text.split()[-1], reply)


@UNASKED_RESPONSE.scenario([*REALTIME, *GPT_LIVE])
@UNASKED_RESPONSE.scenario([*ALL, GEMINI_2_5], tool={"background": True})
def speech_is_answered_during_a_tool_round(call: Call) -> None:
    sent = do.ask(call)
    do.respond_with_calls(call)
    do.talk(call)
    do.answer(call)
    expect("the wait, after the other response", do.outcome(sent), None)
    do.tool_returns(call)
    reply = do.answer(call)
    expect("the wait", do.outcome(sent), ("answered", reply))


FIRST_REQUEST_RACED = Finding(
    "SIM-24",
    REALTIME,
    "sim",
    happens="The provider starts a response of its own while the call's first request is in transit.",
    mechanism="A request has its name in its metadata. A response without one goes first to speech that explains it.",
    unless=("unnamed_delegation",),
)


@FIRST_REQUEST_RACED.scenario(OPENAI_AND_AZURE, both_ways=["echoes_metadata", "refusal_names_request"])
@FIRST_REQUEST_RACED.scenario(XAI, both_ways=["echoes_metadata"])
def voice_detection_gets_in_first(call: Call) -> None:
    call.send_audio()
    call.hold_sends()
    sent = do.ask(call)
    do.talk(call)
    call.provider.begin()
    do.say(call)
    call.release()
    do.end_reply(call)
    expect("the wait, after the provider's own response", do.outcome(sent), None)
    reply = do.answer(call)
    expect("the wait", do.outcome(sent), ("answered", reply))


DROP_WHILE_OWED = Finding(
    "SIM-1",
    ALL,
    "sim",
    happens="The socket is lost before a reply has begun, or in the middle of it.",
    mechanism="Obligations outlive a connection, and the next one is asked again. Speech with no words is sent again.",
)


@DROP_WHILE_OWED.scenario([*ALL, GEMINI_2_5], each={"under_way": (False, True)})
def the_reply_is_asked_for_again(call: Call, under_way: bool) -> None:
    sent = do.ask(call)
    if under_way:
        do.start_reply(call)
        do.say(call)
    call.drop()
    expect("the wait, after the drop", do.outcome(sent), None)
    reply = do.answer(call)
    expect("the wait", do.outcome(sent), ("answered", reply))
    expect("what the new connection was given", do.received(call, sent.text), [sent.text])


@DROP_WHILE_OWED.scenario([*REALTIME, *GEMINI], each={"heard_again": (False, True)})
def speech_without_words_is_sent_again(call: Call, heard_again: bool) -> None:
    do.start_talking(call)
    call.provider.user_stops()
    wait = call.wait()
    call.drop()
    if heard_again:
        call.provider.user_starts()
        call.provider.user_stops()
    settled = ("answered", do.answer(call)) if heard_again else ("lost", "")
    call.advance(3.1)
    expect("the wait", do.outcome(wait), settled)


@DROP_WHILE_OWED.scenario(reconnect=False)
def there_is_no_reconnect(call: Call) -> None:
    sent = do.ask(call)
    call.drop()
    expect("the wait", do.outcome(sent), turnlog.ConnectionLostError)


DIES_WITH_REQUEST = Finding(
    "SIM-15",
    ALL,
    "rec",
    happens="An error, such as a usage limit, ends the session while a request is queued behind a response.",
    mechanism="The log's last event settles every obligation that is open, and a waiter waits on nothing else.",
)


@DIES_WITH_REQUEST.scenario([*ALL, GEMINI_2_5], limits=turnlog.Limits(tokens=1))
def a_bill_passes_the_limit(call: Call) -> None:
    first = do.ask(call)
    do.start_work(call)
    if do.can(call, "say"):
        do.say(call)
    second, wait = do.ask(call), call.wait()
    do.end_reply(call)
    expect("the first wait is over", do.outcome(first) is not None, True)
    expect("the other waits", (do.outcome(second), do.outcome(wait)), (turnlog.LimitError,) * 2)
    expect("what is owed", call.session.owed, ())


@DIES_WITH_REQUEST.scenario([*ALL, GEMINI_2_5])
def the_quota_runs_out(call: Call) -> None:
    first = do.ask(call)
    do.start_work(call)
    second, wait = do.ask(call), call.wait()
    call.provider.exhaust_quota()
    expect("the first wait is over", do.outcome(first) is not None, True)
    expect("the other waits", (do.outcome(second), do.outcome(wait)), (turnlog.ProviderError,) * 2)
    expect("what is owed", call.session.owed, ())


TYPED_CUT = Finding(
    "SIM-13",
    GEMINI,
    "sim",
    happens="Typed text cuts a turn that has not spoken or awaits results, and that turn's `turnComplete` follows.",
    mechanism="A `turnComplete` after `interrupted` closes the turn that was cut, and leaves the newest prompt due.",
    unless=("merged_prompts", "unseen_prompt"),
)


@TYPED_CUT.scenario([GEMINI_3_1, GEMINI_3_8])
def text_cuts_a_turn_that_awaits_results(call: Call) -> None:
    do.ask(call)
    do.respond_with_calls(call)
    sent = do.ask(call)
    expect("the wait, after the cut turn", do.outcome(sent), None)
    reply = do.answer(call)
    expect("the wait", do.outcome(sent), ("answered", reply))


@TYPED_CUT.scenario(
    [GEMINI_3_1, GEMINI_3_8],
    both_ways=["every_turn_completes"],
    options={"generationConfig": {"thinkingConfig": {"includeThoughts": True}}},
)
def text_cuts_a_turn_that_has_not_spoken(call: Call) -> None:
    first = do.ask(call)
    call.provider.begin()
    second = do.ask(call)
    call.provider.think()  # the second text leaves only once the turn has shown
    expect("the wait, after the cut turn", do.outcome(second), None)
    reply = do.answer(call)
    expect("the waits", (do.outcome(first), do.outcome(second)), (("answered", reply),) * 2)


RESULT_CUTS_IN = Finding(
    "SIM-33",
    GEMINI,
    "rec",
    happens="A non-blocking result interrupts the model, which closes its turn before it answers the result.",
    mechanism="A cut that only a result explains is no barge-in: the turn's causes pass on to the next response.",
    unless=("unnamed_cut", "second_answer"),
)


@RESULT_CUTS_IN.scenario([GEMINI_2_5, GEMINI_3_8], tool={"background": True})
def a_result_interrupts_the_model(call: Call) -> None:
    sent = do.ask(call)
    call.provider.begin()
    do.make_calls(call)
    filler = do.say(call)
    wait = call.wait()
    do.tool_returns(call)
    expect("the waits, after the cut turn", (do.outcome(sent), do.outcome(wait)), (None, None))
    reply = do.answer(call)
    expect("the waits", (do.outcome(sent), do.outcome(wait)), (("answered", f"{filler} {reply}"),) * 2)


ONE_ANSWER_TO_BATCH = Finding(
    "SIM-19",
    GEMINI,
    "sim",
    happens="One answer covers three non-blocking results, or two of them and the speech that cut in.",
    mechanism="The results of one response make one prompt, and a prompt that is cut passes its causes to the next.",
)
THINKING_BATCH = Finding(
    "SIM-17",
    GEMINI,
    "sim",
    happens="An extended-thinking model, which has no blocking calls, gives parallel calls a single answer.",
    mechanism="Obligations are matched by id and never counted, so one response can answer a whole batch.",
)
ONE_REPLY_TO_RESULTS = Finding(
    "SIM-6",
    GPT_LIVE,
    "sim",
    happens="The voice speaks once about several tool results, of one delegation or of more.",
    mechanism="Whatever the backend has finished with is due to be spoken, and the next speech answers all of it.",
)


@ONE_ANSWER_TO_BATCH.scenario([GEMINI_2_5, GEMINI_3_8], both_ways=["answer_per_result"], tool={"background": True})
@THINKING_BATCH.scenario([GEMINI_THINKING])
@ONE_REPLY_TO_RESULTS.scenario()
def three_results_get_one_answer(call: Call) -> None:
    sent = do.ask(call)
    do.respond_with_calls(call, 3)
    for _ in range(3):
        do.tool_returns(call)
    expect("the wait, before the answer", do.outcome(sent), None)
    reply = do.answer(call)
    expect("the wait", do.outcome(sent), ("answered", reply))
    expect("what is owed", call.session.owed, ())


@ONE_ANSWER_TO_BATCH.scenario([GEMINI_2_5, GEMINI_3_8], both_ways=["every_turn_completes"], tool={"background": True})
def two_results_are_answered_with_speech(call: Call) -> None:
    sent = do.ask(call)
    do.respond_with_calls(call, 2)
    do.tool_returns(call)
    do.tool_returns(call)
    do.talk(call)
    reply = do.answer(call)
    call.advance(4)  # a merge that leaves no trace shows only in the silence after the answer
    expect("the wait", do.outcome(sent), ("answered", reply))
    expect("what is owed", call.session.owed, ())


@ONE_REPLY_TO_RESULTS.scenario()
def two_delegations_get_one_reply(call: Call) -> None:
    sent = do.ask(call)
    do.respond_with_calls(call)
    do.talk(call)
    call.provider.delegate()  # it queues behind the round
    wait = call.wait()
    for second_is_to_come in (True, False):
        do.tool_returns(call)
        call.provider.backend_begin()
        call.provider.backend_finish()
        if second_is_to_come:
            do.respond_with_calls(call)
    reply = do.answer(call)
    expect("the waits", (do.outcome(sent), do.outcome(wait)), (("answered", reply),) * 2)
    expect("what is owed", call.session.owed, ())


ONE_REPLY_TO_TEXTS = Finding(
    "SIM-7",
    GPT_LIVE,
    "sim",
    happens="The app sends several texts before the voice speaks, and it speaks once.",
    mechanism="Each text is due to be spoken once the backend has finished with it, and the next speech answers all.",
)


@ONE_REPLY_TO_TEXTS.scenario()
def three_texts_get_one_reply(call: Call) -> None:
    first, *questions = [do.ask(call) for _ in range(4)]  # the first is asked for at once, and the rest together
    alone, reply = do.answer(call), do.answer(call)
    expect("the first wait", do.outcome(first), ("answered", alone))
    expect("the waits", [do.outcome(sent) for sent in questions], [("answered", reply)] * 3)
    expect("what is owed", call.session.owed, ())


BACKEND_FAILS = Finding(
    "SIM-9",
    GPT_LIVE,
    "sim",
    happens="The backend asks for tools, and then its response fails.",
    mechanism="A failed backend response voids its calls. Their results go into history, and not to the provider.",
)
_FAILURES = ("backend_fail", "backend_fail_after_error", "backend_stop_short", "backend_fail_without_terminal")


@BACKEND_FAILS.scenario(each={"failure": _FAILURES})
def the_backend_fails_after_its_calls(call: Call, failure: str) -> None:
    sent = do.ask(call)
    do.start_work(call)
    keys = do.make_calls(call, 2)
    early = do.tool_returns(call)
    getattr(call.provider, failure)()
    call.advance(0.1)
    expect("the wait", do.outcome(sent), ("failed", ""))
    late = do.tool_returns(call)
    expect("history", do.story(call.session.history), [sent.text, " ".join(keys), early, late])
    expect("what is owed", call.session.owed, ())
    expect("a reply was asked for", do.can(call, "backend_begin"), False)


FINDINGS = (
    UNASKED_RESPONSE,
    FIRST_REQUEST_RACED,
    DROP_WHILE_OWED,
    DIES_WITH_REQUEST,
    TYPED_CUT,
    RESULT_CUTS_IN,
    ONE_ANSWER_TO_BATCH,
    THINKING_BATCH,
    ONE_REPLY_TO_RESULTS,
    ONE_REPLY_TO_TEXTS,
    BACKEND_FAILS,
)
