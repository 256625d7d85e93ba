"""Commits, spoken turns, and the replies that the provider starts by itself."""

import pytest
from realtime_support import (
    FINAL,
    HEARD,
    NEXT_TURN,
    SPEECH_ITEM,
    SPOKEN,
    TURN,
    UNANSWERED,
    ask,
    commit,
    created,
    done,
    error,
    of_response,
    play,
    ready,
    sent,
    speaks,
    speech,
    transcript,
)

from turnlog import events as ev
from turnlog.core.adapter import BargedIn, KeyPressed, RemotePlayback
from turnlog.core.log.values import Clear, Commit, Problem, Request, Usage

XAI = "xai:grok-voice-latest"
EMPTY = Problem("input_audio_buffer_commit_empty", "there was no speech to commit")
NO_REPLY = "the provider started no reply"
STARTED, STOPPED, COMMITTED = SPOKEN
PUSHED = [ev.SpeechStarted(TURN), ev.SpeechJoined(TURN), ev.SpeechStopped(TURN), ev.InputJoined("c", turn_id=TURN)]
ASKED = ev.ReplyRequested(("c",))


def clear(adapter):
    adapter.send("x", Clear())


def commit_again(adapter):
    speaks(adapter)
    adapter.send("d", Commit())


def spoken(item):
    return [speech(step, item) for step in ("speech_started", "speech_stopped", "committed")]


DETECTED = {
    "a commit in mid-speech takes the turn, and no reply starts by itself": (
        [speaks, STARTED, commit, COMMITTED],
        [*HEARD[:2], *PUSHED[1:], ev.RequestLapsed((TURN,), "the app committed first")],
    ),
    "a commit that nothing answers is refused, whatever was committed before": (
        [*SPOKEN, created(), speaks, commit, 5],
        [*HEARD, ev.ResponseStarted("r", (TURN,)), ev.InputRejected("c", UNANSWERED, True)],
    ),
    "a commit that crossed the provider's own does not hold up the request for its reply": (
        [speaks, STARTED, STOPPED, commit, COMMITTED, 3, 2],
        [*HEARD, ev.InputJoined("c", turn_id=TURN), ev.RequestLapsed((TURN,), NO_REPLY)],
    ),
    "a repeated commit takes what was in the buffer": (
        [*SPOKEN, speaks, COMMITTED, commit],
        [*HEARD, ev.InputRejected("c", EMPTY)],
    ),
    "a refusal of no commit of ours is passed over": ([error(EMPTY.code)], []),
    "a refusal names the later of two commits": (
        [speaks, commit, commit_again, error("odd", event_id="d")],
        [ev.InputRejected("d", Problem("odd"))],
    ),
    "a refused commit leaves the reply to detected speech expected": (
        [*SPOKEN, speaks, commit, error(EMPTY.code), created()],
        [*HEARD, ev.InputRejected("c", Problem(EMPTY.code)), ev.ResponseStarted("r", (TURN,))],
    ),
    "a clear empties the buffer": ([speaks, clear, commit], [ev.InputJoined("x"), ev.InputRejected("c", EMPTY)]),
    "the reply to a turn behind another response has its time from that one's end": (
        [created(), *SPOKEN, 3, 2, done(), 2.9, created("s")],
        [ev.ResponseStarted("r"), *HEARD, ev.ResponseEnded("r", "completed"), ev.ResponseStarted("s", (TURN,))],
    ),
    "where commits are announced, a reply does not stand for one": (
        [*SPOKEN, created(), done(), *spoken("v")[:2], created("s")],
        [
            *HEARD,
            ev.ResponseStarted("r", (TURN,)),
            ev.ResponseEnded("r", "completed", (TURN,)),
            ev.SpeechStarted(NEXT_TURN, True),
            BargedIn(),
            ev.SpeechStopped(NEXT_TURN),
            ev.ResponseStarted("s"),
        ],
    ),
    "a cough is owed no reply": (
        [*SPOKEN, transcript("completed", transcript=""), 3],
        [
            *HEARD,
            ev.TranscriptEnded(TURN, "final", ""),
            ev.ReplyGivenUp((TURN,), "silent", inferred=True),
            ev.RequestLapsed((), NO_REPLY),
        ],
    ),
    "a transcript that fails says why": (
        [*SPOKEN, transcript("failed", error={"code": "odd"})],
        [*HEARD, ev.TranscriptEnded(TURN, "failed", error=Problem("odd"))],
    ),
    "or does not": ([*SPOKEN, transcript("failed")], [*HEARD, ev.TranscriptEnded(TURN, "failed")]),
    "the transcript of a turn that was superseded makes no new turn": (
        [STARTED, speech("speech_started", "v"), FINAL],
        [*HEARD[:2], ev.SpeechStarted(NEXT_TURN, True), ev.SpeechAbandoned(TURN, NEXT_TURN), BargedIn()],
    ),
    "speech that only its item shows is owed no reply, and its transcript is waited for": (
        [SPEECH_ITEM, 10],
        [ev.SpeechStarted(TURN), ev.SpeechJoined(TURN), ev.TranscriptEnded(TURN, "given_up")],
    ),
    "a key press has either name": (
        [{"type": "input_audio_buffer.dtmf_event_received", name: "5"} for name in ("event", "digit", "neither")],
        [KeyPressed("5"), KeyPressed("5"), KeyPressed("")],
    ),
    "the provider says when it plays a response itself": (
        [
            created(),
            *(
                {"type": f"output_audio_buffer.{step}", "response_id": "r"}
                for step in ("started", "stopped", "cleared")
            ),
            {"type": "output_audio_buffer.started", "response_id": "unknown"},
        ],
        [
            ev.ResponseStarted("r"),
            RemotePlayback("r", "started"),
            *(RemotePlayback("", how) for how in ("drained", "cleared")),
        ],
    ),
}
DETECTED_BY_XAI = {
    "a turn joins when its reply begins": (
        [STARTED, created()],
        [*HEARD[:2], ev.SpeechJoined(TURN), ev.ResponseStarted("r", (TURN,))],
    ),
    "a turn that goes on takes back the reply that was expected": (
        [*SPOKEN, STARTED, 3, STOPPED, COMMITTED, created()],
        [*HEARD, BargedIn(), ev.SpeechStopped(TURN), ev.ResponseStarted("r", (TURN,))],
    ),
    "and its transcript is open again": (
        [*SPOKEN, FINAL, STARTED, transcript("updated", transcript="A"), transcript("updated", transcript="A B")],
        [
            *HEARD,
            ev.TranscriptEnded(TURN, "final", "A"),
            ev.TranscriptRevised(TURN, "A"),
            BargedIn(),
            ev.TranscriptRevised(TURN, "A B"),
        ],
    ),
    "and is not given up meanwhile": ([*SPOKEN, STARTED, 10], [*HEARD, BargedIn()]),
    "a second stop is told, though no frame marks it": (
        [STARTED, STOPPED, STARTED, COMMITTED],
        [*HEARD[:3], BargedIn(), ev.SpeechJoined(TURN), ev.SpeechStopped(TURN)],
    ),
    "a reply to something else is not taken for a premature one": (
        [STARTED, ask, created(metadata={"turnlog_request": "ask_0_2"}), STARTED],
        [*HEARD[:2], ev.ResponseStarted("r", ("q",)), BargedIn()],
    ),
    "a new turn takes over from one whose reply had begun": (
        [STARTED, created(), *spoken("v"), created("s")],
        [
            *HEARD[:2],
            ev.SpeechJoined(TURN),
            ev.ResponseStarted("r", (TURN,)),
            ev.SpeechStarted(NEXT_TURN, True),
            ev.ResponseEnded("r", "interrupted", (TURN,), final=False, inferred=True),
            ev.SpeechStopped(TURN),
            BargedIn(),
            ev.SpeechStopped(NEXT_TURN),
            ev.SpeechJoined(NEXT_TURN),
            ev.ResponseStarted("s", (NEXT_TURN, TURN, "r")),
        ],
    ),
}
PUSHED_TO_XAI = {
    "a commit starts its reply": (
        [speaks, commit, COMMITTED, created()],
        [ASKED, *PUSHED, ev.ResponseStarted("r", ("c",))],
    ),
    "a reply that does not begin is asked for": (
        [speaks, commit, COMMITTED, 3],
        [ASKED, *PUSHED, ev.RequestLapsed(("c",), NO_REPLY)],
    ),
    "a commit of silence gets no answer, and no reply is expected": (
        [speaks, commit, 5, created()],
        [ASKED, ev.InputRejected("c", EMPTY, True), ev.ResponseStarted("r")],
    ),
    "a commit that was only late still has its reply": (
        [speaks, commit, 5, COMMITTED, created()],
        [ASKED, ev.InputRejected("c", EMPTY, True), *PUSHED[:3], ev.ResponseStarted("r", (TURN,))],
    ),
}


@pytest.mark.parametrize(
    ("model", "setup", "script", "events"),
    [
        pytest.param(model, setup, *case, id=name)
        for model, setup, cases in (
            ("openai:gpt-realtime", {}, DETECTED),
            (XAI, {}, DETECTED_BY_XAI),
            (XAI, {"turn_detection": None}, PUSHED_TO_XAI),
        )
        for name, case in cases.items()
    ],
)
def test_speech(model, setup, script, events):
    assert play(ready(model, **setup), script) == events


def test_with_push_to_talk_a_commit_that_nothing_answers_is_refused():
    adapter = ready(turn_detection=None)
    assert play(adapter, [speaks, commit, COMMITTED, commit_again, 5]) == [
        *PUSHED,
        ev.InputRejected("d", UNANSWERED, True),
    ]


def test_an_old_cough_does_not_settle_a_later_turn():
    play(adapter := ready(), [speech("timeout_triggered", "t"), *SPOKEN, transcript("completed", transcript=""), 3])
    events = play(adapter, [*spoken("v"), 3])
    assert events[4:] == [ev.RequestLapsed((events[0].turn_id,), NO_REPLY)]


@pytest.mark.parametrize("request_", [ask, lambda adapter: adapter.direct("d", Request(instructions="Be brief."))])
@pytest.mark.parametrize(("audio", "lost"), [([], []), ([speaks], [200])])
def test_xai_is_cleared_once_ahead_of_a_request_that_follows_speech(request_, audio, lost):
    play(adapter := ready(XAI, turn_detection=None), [speaks, commit, COMMITTED, created(), done(), *audio])
    frames = sent(adapter, [request_, request_])
    assert [frame["type"] for frame in frames] == ["input_audio_buffer.clear", "response.create", "response.create"]
    assert [event.ms for event in adapter.events] == lost


def test_xai_takes_no_commit_while_a_request_is_outstanding():
    adapter = ready(XAI, turn_detection=None)
    assert adapter.takes(Commit())
    ask(adapter)
    assert not adapter.takes(Commit())


def test_a_transcript_has_its_own_bill():
    events = play(ready(), [*SPOKEN, FINAL | {"usage": {"type": "duration", "seconds": 1.5}}])
    assert events[-2] == ev.UsageReported(Usage(transcription_seconds=1.5))


def test_the_provider_holds_a_turn_until_its_reply_begins():
    play(adapter := ready(), SPOKEN)
    assert adapter.holds_input()
    play(adapter, [created()])
    assert not adapter.holds_input()


def audio(item):
    return of_response("output_audio.delta", item_id=item, delta="AAAA" * 1600)  # 100 ms


@pytest.mark.parametrize(
    ("frames", "heard_ms", "cuts"),
    [
        ([audio("a"), audio("b")], 200, [("b", 100)]),
        ([audio("a"), audio("b"), done()], 200, []),
        ([audio("a"), audio("b"), done()], 50, [("a", 50), ("b", 0)]),
        ([audio(None)], 50, []),
    ],
)
def test_only_an_item_that_has_more_or_may_grow_is_truncated(frames, heard_ms, cuts):
    frames = sent(ready(), [*frames, lambda adapter: adapter.truncate("r", heard_ms)])
    assert [(frame["item_id"], frame["audio_end_ms"]) for frame in frames] == cuts


@pytest.mark.parametrize(("call_id", "code"), [(None, "no_audio"), ("rtc_1", None)])
def test_a_reply_with_no_audio_is_an_error_unless_audio_goes_another_way(call_id, code):
    ended = play(ready(call_id=call_id), [of_response("output_text.delta", delta="A"), done()])[-1]
    assert (ended.error and ended.error.code) == code


def test_words_that_follow_a_final_transcript_ahead_of_xais_commit_are_kept():
    play(adapter := ready(XAI), [STARTED, transcript("completed", transcript="Fifty"), STARTED])
    assert play(adapter, [transcript("updated", transcript="Fifty no fifteen")]) == [
        ev.TranscriptRevised(TURN, "Fifty no fifteen")
    ]


@pytest.mark.parametrize(("status", "takes_request"), [("completed", True), ("cancelled", False)])
def test_no_further_reply_is_awaited_for_a_turn_that_xai_answered_ahead_of_its_commit(status, takes_request):
    early = [STARTED, created(), of_response("output_text.delta", delta="Hm"), done(status=status)]
    play(adapter := ready(XAI), [*early, STOPPED, COMMITTED])
    assert adapter.takes_request() == takes_request


@pytest.mark.parametrize(
    ("then", "end"),
    [
        (transcript("completed", transcript="Yes"), ev.TranscriptEnded(TURN, "final", "Yes")),
        (transcript("completed", transcript=" "), ev.SpeechAbandoned(TURN)),
        (transcript("failed"), ev.SpeechAbandoned(TURN)),
        (3.1, ev.SpeechAbandoned(TURN)),
    ],
)
def test_what_an_idle_timeout_commits_keeps_a_place_until_it_shows_whether_it_has_words(then, end):
    events = play(ready(), [speech("timeout_triggered"), COMMITTED, created(), then])
    assert events == [ev.SpeechJoined(TURN), ev.ResponseStarted("r"), end]


def test_a_late_word_of_speech_that_was_cleared_opens_no_turn():
    script = [speaks, clear, speech("cleared"), transcript("delta", delta="Delete")]
    assert not [event for event in play(ready(turn_detection=None), script) if isinstance(event, ev.SpeechStarted)]


def test_a_hosted_call_whose_arguments_were_cut_off_is_no_call_though_it_has_no_status():
    item = {"id": "i", "type": "mcp_call", "name": "cancel", "arguments": '{"order":'}
    events = play(ready(), [created(), of_response("output_item.done", item=item), done(status="cancelled")])
    assert events == [ev.ResponseStarted("r"), ev.ResponseEnded("r", "interrupted")]


def test_words_of_an_idle_timeouts_commit_are_kept_though_their_place_was_given_up():
    play(adapter := ready(), [speech("timeout_triggered"), COMMITTED, created(), 3.1])
    words = [ev.SpeechJoined(NEXT_TURN), ev.TranscriptEnded(NEXT_TURN, "final", "Yes")]
    assert play(adapter, [transcript("completed", transcript="Yes")] * 2) == words


def test_a_request_that_waits_for_speech_is_woken_when_the_microphone_has_stopped():
    play(adapter := ready(), [speaks, speech("speech_started")])
    assert not adapter.takes_request() and adapter.deadline == 1
    play(adapter, [1])
    assert adapter.takes_request()
