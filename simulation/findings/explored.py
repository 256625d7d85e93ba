"""Findings of turnlog's own exploration, as the scripts that it shrank them to. `registry.py` shows how to add one."""

from turnlog.projections.entries import UserEntry
from turnlog.simulation.findings import script as do
from turnlog.simulation.findings.finding import (
    GEMINI,
    GEMINI_2_5,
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

_found: list[Finding] = []


def _finding(providers: tuple[str, ...], happens: str, mechanism: str) -> Finding:
    _found.append(Finding(f"X-{len(_found) + 1}", providers, "sim", happens, mechanism, has_trigger=False))
    return _found[-1]


@_finding(
    REALTIME,
    "A guardrail blocks a response that made a call, and the connection drops before the call's result arrives.",
    "A new connection is not told of a blocked response, so its calls are voided before the seed is made.",
).scenario(guardrail={})
def a_blocked_call_meets_a_drop(call: Call) -> None:
    call.send()
    call.check_passes()
    do.play(call, "begin call")
    call.hold_sends()
    call.provider.finish()
    call.check_flags()
    call.drop()


@_finding(
    OPENAI_AND_AZURE,
    "Speech stops with no commit, and the app commits it. The acknowledgement looks like the provider's own commit.",
    "A commit that is neither acknowledged nor refused in time is matched with the turn that was committed since.",
).scenario()
def the_apps_commit_looks_like_the_providers(call: Call) -> None:
    call.send_audio()
    do.play(call, "user_starts user_pauses")
    call.commit_audio()


@_finding(
    REALTIME,
    "A new connection refuses the seeded text whose reply is still owed.",
    "That reply is settled as refused. An answer that never saw the text does not count.",
).scenario()
def the_seed_of_an_owed_text_is_refused(call: Call) -> None:
    sent = call.send()
    call.hold_frames()
    call.drop()
    call.provider.refuse_next_item()
    call.heal()
    expect("the reply", sent and sent.reply and sent.reply.status, "refused")


@_finding(
    XAI,
    "Push-to-talk: after speech was answered, the text ahead of a request is refused, so the request is dropped.",
    "Only an acknowledged item counts as something new. Until then a clear precedes the request.",
).scenario(turn_detection=None)
def a_refused_text_leaves_nothing_new(call: Call) -> None:
    call.send_audio()
    call.provider.refuse_next_item()
    call.commit_audio()
    call.provider.take_commit()
    call.send()


@_finding(
    XAI,
    "A reply that began before the user stopped is cancelled, and the provider starts another at the commit.",
    "After the provider's own commit a reply is expected unless one is running, and requests wait for it.",
).scenario()
def an_early_reply_is_cancelled(call: Call) -> None:
    call.send_audio()
    do.play(call, "user_starts begin_early")
    call.interrupt()
    call.hold_sends()
    call.send()
    do.play(call, "user_stops begin call")


@_finding(
    GEMINI,
    "Speech is answered with a blocking call, so the turn's last response answers the call and not the speech.",
    "A turn's end makes final the transcripts of all that any of its responses answered.",
).scenario([GEMINI_2_5, GEMINI_3_8])
def speech_is_answered_with_a_call(call: Call) -> None:
    call.send_audio()
    do.play(call, "user_starts user_stops begin call")


@_finding(
    GEMINI,
    "Typed text cuts an extended-thinking model after its filler, so the turn's end never says `IN_PROGRESS`.",
    "On these models a cut turn is interrupted even after `generationComplete`.",
).scenario([GEMINI_THINKING])
def filler_is_cut(call: Call) -> None:
    sent = call.send()
    do.play(call, "begin say finish_filler")
    call.send()
    expect("the first reply", sent and sent.reply and sent.reply.status, "interrupted")


@_finding(
    GEMINI,
    "Push-to-talk: an update needs a new connection, which waits for the open turn, whose commit waits for the update.",
    "An update holds nothing back while a turn is open.",
).scenario([GEMINI_2_5], turn_detection=None)
def an_update_comes_in_mid_turn(call: Call) -> None:
    call.send_audio()
    call.update()
    call.commit_audio()


@_finding(
    GPT_LIVE,
    "Filler speech begins while a tool round is incomplete.",
    "Only a request marks a cause as asked for. A response that merely seems to answer it does not.",
).scenario()
def filler_begins_in_a_tool_round(call: Call) -> None:
    call.send()
    do.play(call, "backend_begin call_several backend_finish")
    call.tool_returns()
    do.play(call, "begin say")


@_finding(
    GPT_LIVE,
    "Our request for new work queues behind a delegation that then makes a call.",
    "A continuation does not wait for an outstanding request, which is waiting for it.",
).scenario()
def new_work_queues_behind_a_round(call: Call) -> None:
    call.send_audio()
    call.hold_sends()
    call.send()
    do.play(call, "user_starts user_stops delegate")
    call.release()
    call.provider.call()


@_finding(
    GPT_LIVE,
    "On Azure, which echoes no id, a delegation begins while both a request and a spoken turn could explain it.",
    "It is taken for the request's. The spoken turn stays owed, and any speech can settle that.",
).scenario(["gpt-live"], variant={"azure": True}, profile={"azure": True})
def a_delegation_has_two_explanations(call: Call) -> None:
    call.send_audio()
    call.send()
    call.provider.user_starts()


@_finding(
    GEMINI,
    "The process is killed while history keeps a place for a transcript that might trail the reply.",
    "The log shows that no speech began there, so the place is given up like any turn that never had words.",
).scenario([GEMINI_2_5])
def a_kept_place_meets_a_crash(call: Call) -> None:
    call.send()
    call.send_audio()
    do.play(call, "begin think")
    call.crash()


@_finding(
    GEMINI,
    "The result of an earlier, cut round is sent while a later blocking round is open.",
    "A result never counts as something that will cut the turn, so the open round's answer is expected first.",
).scenario([GEMINI_3_8])
def two_rounds_are_open_at_once(call: Call) -> None:
    call.send()
    do.play(call, "begin call")
    call.request_reply()
    do.play(call, "begin call")


@_finding(
    GEMINI,
    "The user speaks between an extended-thinking model's filler and its answer, and one reply covers both.",
    "The promised answer is waited for without a limit only until another reply has ended.",
).scenario([GEMINI_THINKING])
def speech_follows_filler(call: Call) -> None:
    call.send()
    call.send_audio()
    do.play(call, "begin say finish_filler complete_turn user_starts")


@_finding(
    GPT_LIVE,
    "The user speaks again just after the model took the turn, and the app has interrupted that reply.",
    "Words that begin after the reply did, and after a gap, are a new turn with an obligation of its own.",
).scenario()
def a_second_turn_follows_the_reply_closely(call: Call) -> None:
    call.send_audio()
    do.play(call, "user_starts transcribe user_stops begin say")
    call.interrupt()
    call.send_audio()
    call.provider.user_starts()
    expect("owed", [owed.kind for owed in call.session.owed], ["speech"])


@_finding(
    GPT_LIVE,
    "The app interrupts and sends text. The voice need not stop, and could answer within the speech that was silenced.",
    "The request waits until the silenced speech has paused, so the answer is a response of its own and is heard.",
).scenario()
def an_answer_follows_silenced_speech(call: Call) -> None:
    call.send_audio()
    call.provider.speak_unprompted()
    call.interrupt()
    sent = call.send()
    heard = len(call.app.chunks)
    do.play(call, "say finish")
    call.advance(1.5)
    do.play(call, "backend_begin backend_finish begin say finish")
    call.advance(3)
    answer = sent.reply.response_ids[-1] if sent and sent.reply else None
    expect("what is heard", {chunk.response_id for chunk in call.app.chunks[heard:] if chunk.data}, {answer})


@_finding(
    GPT_LIVE,
    "A request crosses a call on the wire, and its refusal is read only after the call has been answered.",
    "A request remembers that a call crossed it, and is then made again.",
).scenario()
def a_refusal_comes_after_the_barrier_lifted(call: Call) -> None:
    call.send_audio()
    do.play(call, "user_starts user_stops")
    call.hold_sends()
    asked = call.request_reply()
    do.play(call, "delegate call backend_finish")
    call.tool_returns()
    call.heal()
    expect("the reply", asked and asked.reply and asked.reply.status, "answered")


@_finding(
    XAI,
    "A connection's first item is refused with an error that names no frame, and the reply behind it is slow to begin.",
    "An error whose parameter is an item is never taken for a refusal of the request.",
).scenario()
def an_items_error_is_not_the_requests(call: Call) -> None:
    call.provider.refuse_next_item()
    call.send()
    call.advance(3.5)
    call.send()


@_finding(
    GEMINI,
    "An extended-thinking model says that more is coming, and then sends nothing.",
    "That promise lengthens the silence that settles a reply, and does not switch it off.",
).scenario([GEMINI_THINKING])
def a_promised_answer_never_comes(call: Call) -> None:
    call.send()
    do.play(call, "begin say finish_filler complete_turn begin ignore")


@_finding(
    GEMINI,
    "Push-to-talk: a tool's result cuts a turn before the transcript of the latest commit has come.",
    "A turn with no text that is passed on to the next reply stays open for its transcript.",
).scenario([GEMINI_3_8], variant={"answer_per_result": True}, turn_detection=None, tool={"background": True})
def a_result_cuts_in_ahead_of_a_transcript(call: Call) -> None:
    call.send_audio()
    call.commit_audio()
    do.play(call, "begin call_several")
    call.send_audio()
    call.tool_returns()
    call.tool_returns()
    call.provider.begin()


@_finding(
    GEMINI,
    "A commit is still queued at a crash, and after the resume it takes audio that was sent later.",
    "A resumed commit keeps its place ahead of new audio.",
).scenario(turn_detection=None, guardrail={})
def a_queued_commit_meets_a_crash(call: Call) -> None:
    call.send()
    call.commit_audio()
    call.crash()
    call.send_audio()


@_finding(
    GEMINI,
    "Push-to-talk: results cut the reply to a commit, and its transcript comes only after that turn is complete.",
    "Where the app marks the turns, a transcript is never a new one. It goes to the turn that got none.",
).scenario([GEMINI_3_8], variant={"answer_per_result": True}, turn_detection=None, tool={"background": True})
def a_transcript_comes_after_its_turn(call: Call) -> None:
    call.send_audio()
    call.send()
    do.play(call, "begin call_several call_several")
    call.tool_returns(0)
    call.tool_returns(3)
    call.provider.begin()
    call.commit_audio()
    do.play(call, "call finish")
    call.heal()
    spoken = [entry for entry in call.session.history if isinstance(entry, UserEntry) and entry.spoken]
    expect("spoken turns", len(spoken), 1)


@_finding(
    GPT_LIVE,
    "The backend fails while the voice is speaking of its work, and the app then waits.",
    "A response that outlives the causes that it was for is owed in its own right.",
).scenario()
def speech_outlives_a_failed_backend(call: Call) -> None:
    call.send()
    do.play(call, "backend_begin begin say finish backend_fail speak_unprompted")
    expect("the wait is over", call.wait().done, False)


@_finding(
    GPT_LIVE,
    "A delegation fails in a further response, with a call of its first still open and another delegation queued.",
    "A failed delegation awaits no continuation, so the request for that call's result is not taken for one.",
).scenario()
def a_result_follows_its_failed_delegation(call: Call) -> None:
    call.send()
    call.advance(2.5)
    do.play(call, "backend_begin call user_starts backend_finish call_in_further_response user_stops delegate")
    call.provider.backend_fail_without_terminal()
    call.tool_returns()
    do.play(call, "backend_begin call_several")


@_finding(
    GPT_LIVE,
    "The backend finishes while the user talks over the voice, whose last words then trail off.",
    "The tail of speech that is being talked over answers nothing that has become due.",
).scenario()
def work_finishes_under_a_barge_in(call: Call) -> None:
    call.send_audio()
    do.play(call, "speak_unprompted user_starts")
    asked = call.request_reply()
    do.play(call, "backend_begin backend_finish talk_on")
    call.heal()
    expect("the reply", asked and asked.reply and asked.reply.status, "answered")


@_finding(
    OPENAI_AND_AZURE,
    "The app commits speech that had paused, while the end of the response that it cut is seconds late.",
    "A reply that the provider is expected to start always has a timer, which waits out any active response.",
).scenario()
def a_commit_meets_a_late_end(call: Call) -> None:
    call.request_reply()
    call.provider.delay_next_done()
    call.send_audio()
    do.play(call, "user_starts user_pauses")
    call.commit_audio()
    call.advance(3.2)


@_finding(
    REALTIME,
    "Text is sent during a tool round, and one response answers both. The round began with words of its own.",
    "Each input's reply is made of the responses that took that input up, also when several are settled together.",
).scenario()
def text_joins_a_tool_round(call: Call) -> None:
    first = do.ask(call)
    call.provider.begin()
    before = do.say(call)
    call.provider.call()
    second = do.ask(call)
    call.tool_returns()
    call.provider.finish()
    after = do.answer(call)
    expect(
        "the replies", [do.outcome(first), do.outcome(second)], [("answered", f"{before} {after}"), ("answered", after)]
    )


@_finding(
    GEMINI,
    "The provider cancels a call after its task has been started, and before that task's first step.",
    "The last look at what stops a call is in the same step as the call of the tool's function.",
).scenario(turn_detection=None)
def a_call_is_cancelled_as_its_task_starts(call: Call) -> None:
    call.hold_frames()
    call.send()
    call.provider.begin()
    call.congest()
    call.send_audio()
    call.provider.call_several()
    call.release()
    expect("the runs", call.app.runs, [])


@_finding(
    XAI,
    "The caller cuts in on a response that has only begun a call, which is reported as completed with no output.",
    "A call counts as output too, so the response is interrupted, and no request is made over the caller.",
).scenario()
def a_barge_in_cuts_a_wordless_call(call: Call) -> None:
    asked = do.ask(call)
    do.play(call, "begin start_call")
    do.start_talking(call)
    expect("the reply", do.outcome(asked), ("interrupted", ""))


@_finding(
    GPT_LIVE,
    "With `delegate=`, two texts are sent while the caller speaks over the voice, which then delegates them.",
    "A delegation takes over every prompt that the voice has not answered, typed or spoken.",
).scenario(delegate=True)
def two_texts_are_delegated_together(call: Call) -> None:
    call.send_audio()
    do.play(call, "speak_unprompted finish user_starts user_stops")
    asked = [do.ask(call), do.ask(call)]
    call.provider.delegate()
    call.advance(12)
    expect("the replies so far", [each.reply for each in asked], [None, None])


FINDINGS = tuple(_found)
