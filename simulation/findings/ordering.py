"""Findings that an explicit start event, and history in the provider's order, rule out."""

import turnlog
from turnlog.projections import entries as en
from turnlog.simulation.findings import script as do
from turnlog.simulation.findings.finding import (
    ALL,
    GEMINI_2_5,
    GEMINI_3_1,
    GEMINI_3_8,
    GPT_LIVE,
    OPENAI_AND_AZURE,
    REALTIME,
    XAI,
    Finding,
    expect,
)
from turnlog.simulation.world.call import Call

_ENDINGS = {"ending": ("close", "limit", "drop")}
_LIMITS = turnlog.Limits(seconds=5)


def _cut_the_call(call: Call, ending: str) -> None:
    if ending == "limit":
        call.advance(5.5)
        expect("the session's error", type(call.app.error), turnlog.LimitError)
    else:
        call.close() if ending == "close" else call.drop()
    call.release()
    call.advance(3.1 * (ending == "drop"))  # in which the next connection could have heard the speech again


TEXT_AFTER_START = Finding(
    "SIM-2a",
    ALL,
    "rec",
    happens="The app sends text when a response is known to have begun, but has said nothing yet.",
    mechanism="A response takes its place in history at its start event, and an input only when it joins.",
    unless=("unseen_start", "short_pause"),
)


@TEXT_AFTER_START.scenario([*REALTIME, *GPT_LIVE])
def text_is_sent_between_start_and_content(call: Call) -> None:
    first = do.ask(call)
    do.start_work(call)
    [began] = call.session.pending
    second = do.ask(call)
    call.heal()
    order = [getattr(entry, "id", None) for entry in call.session.history[:3]]
    expect("the order", order, [first.id, getattr(began, "id", ""), second.id])
    expect("the second reply", do.status(second), "answered")


@TEXT_AFTER_START.scenario([GEMINI_2_5, GEMINI_3_1, GEMINI_3_8], each={"in_transit": (False, True)})
def text_is_sent_before_a_start_that_has_no_frame(call: Call, in_transit: bool) -> None:
    first = do.ask(call)
    call.provider.begin()
    if in_transit:
        call.hold_frames()
        words = do.say(call)
    call.advance(0.3)
    second = do.ask(call)
    words = words if in_transit else do.say(call)
    call.release()
    do.end_reply(call)
    reply = do.answer(call)
    expect("history", do.story(call.session.history), [first.text, words, second.text, reply])
    expect("the replies", [sent.reply and sent.reply.text for sent in (first, second)], [words, reply])


WAIT_BEFORE_CONTENT = Finding(
    "SIM-2b",
    ALL,
    "rec",
    happens="The app begins to wait when the provider has started a reply by itself that has no content yet.",
    mechanism="An obligation opens when speech starts, or when a response starts that answers nothing owed.",
    unless=("long_silence", "unmarked_speech", "unmarked_transcript"),
)


@WAIT_BEFORE_CONTENT.scenario([*ALL, GEMINI_2_5])
def a_wait_begins_before_the_reply_to_speech(call: Call) -> None:
    do.talk(call)
    do.start_reply(call)
    wait = call.wait()
    expect("the wait, before any content", do.outcome(wait), None)
    reply = do.say(call)
    expect("the wait, before the end", do.outcome(wait), None)
    do.end_reply(call)
    expect("the wait", do.outcome(wait), ("answered", reply))


@WAIT_BEFORE_CONTENT.scenario(GPT_LIVE)
def a_wait_begins_during_a_delegation(call: Call) -> None:
    do.talk(call)
    do.start_work(call)
    wait = call.wait()
    call.advance(15)
    call.provider.backend_finish()
    expect("the wait, before any speech", do.outcome(wait), None)
    reply = do.answer(call)
    expect("the wait", do.outcome(wait), ("answered", reply))


LATE_TRANSCRIPT = Finding(
    "E",
    ALL,
    "live",
    happens="The words of a spoken turn arrive when what followed that turn is already known.",
    mechanism="An entry appears only once all before it are final. Text that comes later still is a new entry.",
)


@LATE_TRANSCRIPT.scenario([*ALL, GEMINI_2_5])
def the_transcript_trails_the_reply(call: Call) -> None:
    speech = do.start_talking(call)
    call.provider.user_stops()
    do.start_reply(call)
    reply = do.say(call)
    expect("history, while the turn is open", call.session.history, ())
    do.transcribe(call)
    do.end_reply(call)
    expect("history", do.story(call.session.history), [speech, reply])


@LATE_TRANSCRIPT.scenario([*ALL, GEMINI_2_5])
def the_transcript_trails_the_end_of_the_reply_and_a_text(call: Call) -> None:
    speech = do.start_talking(call)
    call.provider.user_stops()
    do.start_reply(call)
    reply = do.say(call)
    call.provider.finish()
    if do.can(call, "overtake_transcript"):
        call.provider.overtake_transcript()
    context = do.queued(call.send(respond=False))
    do.transcribe(call)
    call.heal()
    expect("history", do.story(call.session.history), [speech, reply, context.text])
    expect("a cut", any(chunk.clear for chunk in call.app.chunks), False)


@LATE_TRANSCRIPT.scenario(REALTIME)
def the_transcript_comes_after_the_wait_for_it(call: Call) -> None:
    speech = do.start_talking(call)
    call.provider.user_stops()
    reply = do.answer(call)
    call.advance(15)
    snapshot = call.session.history
    expect("history, without the transcript", do.story(snapshot), ["", reply])
    do.transcribe(call)
    *earlier, last = call.session.history
    expect("the earlier entries", tuple(earlier), snapshot)
    expect("the new entry", isinstance(last, en.TranscriptEntry) and last.text, speech)
    expect("the export", turnlog.to_messages(call.session.history)[0], {"role": "user", "content": speech})


TALKED_OVER = Finding(
    "SIM-11",
    ALL,
    "rec",
    happens="The user begins to talk over a response, and the turn is committed only once that response is over.",
    mechanism="A spoken turn is placed when it joins the conversation, behind the response that started before.",
    unless=("unseen_start", "unmarked_transcript", "short_pause"),
)


_EITHER_WAY = {"transcript_leads": (False, True)}
_NO_BARGE_IN = {"type": "server_vad", "interrupt_response": False}


@TALKED_OVER.scenario([*ALL, GEMINI_2_5], each=_EITHER_WAY)
@TALKED_OVER.scenario([*OPENAI_AND_AZURE, GEMINI_3_8], turn_detection=_NO_BARGE_IN, each=_EITHER_WAY)
@TALKED_OVER.scenario(XAI, variant={"barge_in_completes": False}, each=_EITHER_WAY)
def the_user_starts_during_a_response(call: Call, transcript_leads: bool) -> None:
    sent = do.ask(call)
    do.start_reply(call)
    talked_over = do.say(call)
    call.advance(0.4)
    speech = do.start_talking(call)
    if transcript_leads:
        do.transcribe(call)
    if do.can(call, "say"):  # where nothing cuts it, the response goes on under the user's voice
        talked_over += f" {do.say(call)}"
    for move in ("finish", "complete_turn"):
        if do.can(call, move):
            getattr(call.provider, move)()
    call.advance(0.8)
    call.provider.user_stops()
    do.transcribe(call)
    reply = do.answer(call)
    expect("history", do.story(call.session.history), [sent.text, talked_over, speech, reply])


ENDS_BEFORE_TRANSCRIPT = Finding(
    "SIM-25",
    REALTIME,
    "rec",
    happens="The call closes, fails or drops between a turn's commit and the end of its transcript.",
    mechanism="After a drop the audio is sent again. A turn that is not heard again is closed with what text it has.",
)


@ENDS_BEFORE_TRANSCRIPT.scenario(limits=_LIMITS, each={**_ENDINGS, "words_heard": (0, 1)})
def the_call_is_cut_before_the_transcript(call: Call, ending: str, words_heard: int) -> None:
    speech = do.start_talking(call)
    call.provider.user_stops()
    for _ in range(words_heard):
        call.provider.transcribe()
    _cut_the_call(call, ending)
    expect("the turns", do.turns(call), [(" ".join(speech.split()[:words_heard]), "incomplete")])


ENDS_AFTER_COMMIT = Finding(
    "SIM-34",
    REALTIME,
    "sim",
    happens="The call drops, closes or passes a limit between `commit_audio()` and the end of its reply.",
    mechanism="After a drop a commit is sent again with its audio. At an end it stays in history, perhaps unconfirmed.",
)


@ENDS_AFTER_COMMIT.scenario(turn_detection=None, limits=_LIMITS, each={**_ENDINGS, "acknowledged": (True, False)})
def the_call_is_cut_after_a_commit(call: Call, ending: str, acknowledged: bool) -> None:
    if not acknowledged:
        call.hold_frames()
    commit, _ = do.push_to_talk(call)
    call.provider.begin()
    _cut_the_call(call, ending)
    if ending == "drop":
        reply = do.answer(call)
        do.transcribe(call)
        expect("the reply, and the turns", (do.outcome(commit), len(do.turns(call))), (("answered", reply), 1))
        return
    expect("the turns", do.turns(call), [("", "incomplete" if acknowledged else "unconfirmed")])
    expect("the reply", do.outcome(commit), {"close": ("closed", ""), "limit": turnlog.LimitError}[ending])


CLEARED_SPEECH = Finding(
    "SIM-37",
    XAI,
    "sim",
    happens="The app clears the buffer in mid-speech, but xAI has added that turn already and transcribes it.",
    mechanism="A clear abandons only a turn that has not joined. One that has stays open for its transcript.",
)


@CLEARED_SPEECH.scenario()
def speech_is_cleared_after_it_joined(call: Call) -> None:
    speech = do.start_talking(call)
    call.clear_audio()
    do.transcribe(call)
    expect("the turns", do.turns(call), [(speech, "complete")])
    expect("what is owed", call.session.owed, ())


STOP_WITHOUT_COMMIT = Finding(
    "SIM-38",
    OPENAI_AND_AZURE,
    "sim",
    happens="Voice detection reports a stop but commits nothing. The user goes on, under a new item id.",
    mechanism="A stop does not put a turn in history. The next start abandons it and takes over what it was owed.",
)


@STOP_WITHOUT_COMMIT.scenario()
def the_user_pauses_and_goes_on(call: Call) -> None:
    before = do.start_talking(call)
    wait = call.wait()
    call.provider.user_pauses()
    after = do.talk(call)
    reply = do.answer(call)
    expect("history", do.story(call.session.history), [f"{before} {after}", reply])
    expect("what is pending or owed", (*call.session.pending, *call.session.owed), ())
    expect("the wait", do.outcome(wait), ("answered", reply))


FINDINGS = (
    TEXT_AFTER_START,
    WAIT_BEFORE_CONTENT,
    LATE_TRANSCRIPT,
    TALKED_OVER,
    ENDS_BEFORE_TRANSCRIPT,
    ENDS_AFTER_COMMIT,
    CLEARED_SPEECH,
    STOP_WITHOUT_COMMIT,
)
