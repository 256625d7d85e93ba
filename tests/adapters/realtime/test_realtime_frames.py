"""The adapter alone: frames in, events and frames out. A number in a script is that many seconds passing."""

import ast
import base64
import json
import re
from itertools import cycle

import msgspec
import pytest
from realtime_support import (
    BUSY,
    ECHO,
    FINAL,
    HEARD,
    HOSTED,
    LIMITED,
    MCP,
    NEXT_TURN,
    OURS,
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
    opened,
    play,
    ready,
    send,
    speaks,
    speech,
    transcript,
    written,
)
from support import ROOT

from turnlog import adapters
from turnlog import events as ev
from turnlog.core.adapter import BargedIn, Ending, Failed
from turnlog.core.log.values import Commit, Message, Problem, Usage

OPENAI = {
    "an item is known by its text where its id is not kept": ([send, ECHO], [ev.InputJoined("in")]),
    "another participant's message": (
        [ECHO],
        [ev.InputQueued("in_0_1", Message("user", "Hi")), ev.InputJoined("in_0_1")],
    ),
    "a response shows that earlier items arrived": (
        [send, ask, created(metadata=OURS)],
        [ev.InputJoined("in"), ev.ResponseStarted("r", ("q",))],
    ),
    "an error that names nothing is about the one open item": (
        [send, error("odd"), 3],
        [ev.InputRejected("in", Problem("odd"))],
    ),
    "a late cancel is harmless": ([ask, error("response_cancel_not_active"), 5], []),
    "a refusal retracts a guess": (
        [ask, created(), error(BUSY), done()],
        [ev.ResponseStarted("r", ("q",)), ev.RequestLapsed(("q",), BUSY), ev.ResponseEnded("r", "completed")],
    ),
    "a refusal may have its code as its type": ([ask, error(type=BUSY)], [ev.RequestLapsed(("q",), BUSY)]),
    "a request that is rate limited lapses": (
        [ask, error(event_id="ask_0_1", **LIMITED)],
        [ev.RequestLapsed(("q",), "rate_limit_exceeded")],
    ),
    "a rate-limited response is not the last word": (
        [created(), done(status="failed", status_details={"error": LIMITED})],
        [
            ev.ResponseStarted("r"),
            ev.RequestLapsed(("r",), "rate_limit_exceeded"),
            ev.ResponseEnded("r", "failed", final=False, error=Problem(**LIMITED)),
        ],
    ),
    "a repeated end is billed once": (
        [done(usage={"input_tokens": 5})] * 2,
        [
            ev.ResponseStarted("r"),
            ev.UsageReported(Usage(input_tokens=5, responses=1), "r"),
            ev.ResponseEnded("r", "completed"),
        ],
    ),
    "an end that never comes is inferred": (
        [created(), created("s"), 5],
        [ev.ResponseStarted("r"), ev.ResponseStarted("s"), ev.ResponseEnded("r", "interrupted", inferred=True)],
    ),
    "the whole text completes its pieces, or replaces them": (
        [
            of_response("output_text.delta", delta="A"),
            of_response("output_text.done", text="AB"),
            of_response("output_text.done", text="C"),
        ],
        [ev.ResponseStarted("r"), ev.TextGenerated("r", "A"), ev.TextGenerated("r", "B"), ev.TextRevised("r", "C")],
    ),
    "someone else cuts a response that has ended and had no audio frames": (
        [
            of_response("output_audio_transcript.delta", delta="A"),
            done(status="cancelled"),
            {"type": "conversation.item.truncated", "item_id": "i", "audio_end_ms": 700},
        ],
        [
            ev.ResponseStarted("r"),
            ev.TextGenerated("r", "A"),
            ev.ResponseEnded("r", "interrupted"),
            ev.PlaybackCut("r", 700, 0),
        ],
    ),
    "the reply to speech is not ours": ([*SPOKEN, ask, created()], [*HEARD, ev.ResponseStarted("r", (TURN,))]),
    "a reply that does not begin is asked for": (
        [*SPOKEN, 3],
        [*HEARD, ev.RequestLapsed((TURN,), "the provider started no reply")],
    ),
    "a new start supersedes an uncommitted turn": (
        [speech("speech_started"), speech("speech_started", "v")],
        [*HEARD[:2], ev.SpeechStarted(NEXT_TURN, True), ev.SpeechAbandoned(TURN, NEXT_TURN), BargedIn()],
    ),
    "a commit of nothing is not sent": (
        [lambda adapter: adapter.send("c", Commit())],
        [ev.InputRejected("c", Problem("input_audio_buffer_commit_empty", "there was no speech to commit"))],
    ),
    "a hosted call whose output never comes": (
        [done(output=[MCP]), {"type": "response.mcp_call.completed", "item_id": "i"}, 0.5],
        [*HOSTED, ev.ToolFinished("i", "search", "ok", None), ev.InputJoined("i")],
    ),
    "a hosted call that never begins": (
        [done(output=[MCP]), 30],
        [*HOSTED, ev.ToolFinished("i", "search", "unknown", {"error": "The provider never began it."})],
    ),
    "a hosted call that was cut off before it was whole": (
        [of_response("output_item.added", item=MCP), done(status="cancelled", output=[MCP]), 30],
        [ev.ResponseStarted("r"), ev.ResponseEnded("r", "interrupted")],
    ),
    "a commit that is refused by name": (
        [speaks, commit, error("odd", event_id="c")],
        [ev.InputRejected("c", Problem("odd"))],
    ),
    "a commit that crossed the provider's own has that turn": (
        [speaks, *SPOKEN[:2], commit, SPOKEN[2], created(), 5],
        [*HEARD, ev.ResponseStarted("r", (TURN,)), ev.InputJoined("c", turn_id=TURN)],
    ),
    "a commit that is given up with its reply is refused": (
        [speaks, commit, lambda adapter: adapter.abandon(Problem("late"))],
        [ev.InputRejected("c", UNANSWERED, True)],
    ),
    "the start of a turn that is over is a repeat": ([*SPOKEN, speech("speech_started")], HEARD),
    "the commit of an idle timeout is no turn, and its reply is not ours": (
        [speech("timeout_triggered"), speech("committed"), ask, created(), transcript("completed", transcript="")],
        [ev.SpeechJoined(TURN), ev.ResponseStarted("r"), ev.SpeechAbandoned(TURN)],
    ),
    "a gateway may name a turn's item only when it adds it": (
        [*(speech(step, None) for step in ("speech_started", "speech_stopped", "committed")), SPEECH_ITEM, FINAL],
        [*HEARD, ev.TranscriptEnded(TURN, "final", "A")],
    ),
    "a second final transcript replaces the first": (
        [*SPOKEN, FINAL, transcript("completed", transcript="B")],
        [
            *HEARD,
            ev.TranscriptEnded(TURN, "final", "A"),
            ev.TranscriptRevised(TURN, "A"),
            ev.TranscriptEnded(TURN, "final", "B"),
        ],
    ),
    "a whole text completes pieces that named no item": (
        [of_response("output_text.delta", delta="A", item_id=None), of_response("output_text.done", text="AB")],
        [ev.ResponseStarted("r"), ev.TextGenerated("r", "A"), ev.TextGenerated("r", "B")],
    ),
    "each content of an item is a part": (
        [of_response("output_text.delta", delta=text, content_index=index) for index, text in enumerate("AB")],
        [ev.ResponseStarted("r"), ev.TextGenerated("r", "A"), ev.TextGenerated("r", "B", 1)],
    ),
    "a response that fails for want of credit ends the call": (
        [done(status="failed", status_details={"error": {"code": "insufficient_quota"}})],
        [
            ev.ResponseStarted("r"),
            ev.ResponseEnded("r", "failed", error=Problem("insufficient_quota")),
            Failed(Ending("provider_error", Problem("insufficient_quota"), "give_up")),
        ],
    ),
    "a request that is refused as busy again and again, with no response in sight, is given up": (
        [ask, error(BUSY)] * 6,
        [*[ev.RequestLapsed(("q",), BUSY)] * 5, ev.ReplyGivenUp(("q",), "refused", Problem(BUSY))],
    ),
    "an approval request may come ahead of its call": (
        [
            done(output=[MCP | {"type": "mcp_approval_request"}]),
            of_response("output_item.done", item=MCP | {"id": "j", "approval_request_id": "i", "output": "Found."}),
        ],
        [
            *HOSTED[:2],
            ev.ApprovalRequested("i", "search", {}),
            HOSTED[2],
            ev.ToolFinished("i", "search", "ok", "Found."),
            ev.InputJoined("i"),
        ],
    ),
}
XAI = {
    "a stale snapshot after the final transcript": (
        [*SPOKEN, *[transcript("completed", transcript="A B")] * 2, transcript("updated", transcript="A")],
        [*HEARD, ev.TranscriptEnded(TURN, "final", "A B")],
    ),
    "a barge-in is a completed response with no output": (
        [of_response("output_audio_transcript.delta", delta="A"), done(output=[])],
        [ev.ResponseStarted("r"), ev.TextGenerated("r", "A"), ev.ResponseEnded("r", "interrupted")],
    ),
    "a committed turn starts again": (
        [*SPOKEN, created(), *SPOKEN, created("s")],
        [
            *HEARD,
            ev.ResponseStarted("r", (TURN,)),
            ev.ResponseEnded("r", "interrupted", (TURN,), final=False, inferred=True),
            BargedIn(),
            ev.SpeechStopped(TURN),
            ev.ResponseStarted("s", (TURN, "r")),
        ],
    ),
}


@pytest.mark.parametrize("name", OPENAI)
def test_openai(name):
    script, events = OPENAI[name]
    assert play(ready(), script) == events


@pytest.mark.parametrize("name", XAI)
def test_xai(name):
    script, events = XAI[name]
    assert play(ready("xai:grok-voice-latest"), script) == events


@pytest.mark.parametrize(
    ("fields", "next", "retry_after"),
    [
        ({"type": "session_limit_reached"}, "redial", 0),
        ({"code": "server_overloaded"}, "redial", 0),
        ({"type": "invalid_request_error", "message": "Too many concurrent sessions."}, "redial", 0),
        ({"code": "rate_limit_exceeded", "message": "Please try again in 1m26.5s."}, "redial", 86.5),
        ({"code": "rate_limit_exceeded", "message": "Retry after 7 seconds."}, "redial", 7),
        ({"code": "insufficient_quota", "type": "rate_limit_error"}, "give_up", 0),
        ({"code": "invalid_value"}, "give_up", 0),
    ],
)
def test_an_error_in_the_handshake(fields, next, retry_after):
    adapter = opened()
    [failed] = play(adapter, [error(**fields)])
    assert isinstance(failed, Failed)
    assert {(ending.next, ending.retry_after) for ending in (failed.ending, adapter.diagnose(1008, ""))} == {
        (next, retry_after)
    }


@pytest.mark.parametrize(
    ("code", "reason", "next"),
    [
        (1008, "All session slots are in use", "redial"),
        (1008, "Server is at capacity", "redial"),
        (1008, "policy violation", "give_up"),
        (1013, "", "redial"),
        (1013, "insufficient_quota.insufficient_quota", "give_up"),
    ],
)
def test_a_close_in_the_handshake(code, reason, next):
    assert opened().diagnose(code, reason).next == next


def test_a_compatible_server_is_sent_a_key_only_if_there_is_one():
    adapter = opened("compatible:local")
    assert adapter.endpoint("", "ws://host/v1/realtime", {}) == ("ws://host/v1/realtime?model=local", {})
    assert adapter.endpoint("k", "ws://host/v1/realtime", {}).headers == {"Authorization": "Bearer k"}


def echo(**heard):
    return {"type": "session.updated", "session": {"audio": {"input": heard}}}


def test_an_attached_call_keeps_its_settings_and_is_read_by_them():
    adapter = opened(call_id="rtc_1")
    detection = {"type": "semantic_vad", "create_response": False, "interrupt_response": False}
    play(adapter, [echo(transcription={"model": "theirs"}, turn_detection=detection)])
    assert [frame["session"] for frame in written(adapter)] == [
        {"type": "realtime", "audio": {"input": {}, "output": {}}}
    ]
    assert play(adapter, [speech("speech_started")]) == [ev.SpeechStarted(TURN, expects_reply=False)]


def test_an_attached_call_takes_what_the_app_chose():
    [update] = written(opened(call_id="rtc_1", output="text", turn_detection=None, transcription="mine"))
    assert update["session"]["output_modalities"] == ["text"]
    assert update["session"]["audio"]["input"] == {"transcription": {"model": "mine"}, "turn_detection": None}


@pytest.mark.parametrize(("transcription", "updates"), [(True, 2), (False, 1)])
def test_an_attached_call_with_no_transcription_is_given_it(transcription, updates):
    adapter = opened(call_id="rtc_1", transcription=transcription)
    assert play(adapter, [echo(transcription=None)] * updates) == [ev.ConnectionOpened()]
    assert len(written(adapter)) == updates


def test_an_attached_call_on_xai_is_configured_by_us():
    [update] = written(opened("xai:grok-voice-latest", call_id="sip_1"))
    assert update["session"]["turn_detection"] == {"type": "server_vad"}


def test_the_manual_has_each_profile_key_with_its_default():
    page = (ROOT / "docs/realtime.md").read_text()
    rows = [
        [re.findall("`(.+?)`", cell) for cell in row.split("|")[1:3]]
        for row in page.split("| Key |")[1].splitlines()[2:]
    ]
    stated = {key: ast.literal_eval(value) for keys, values in rows for key, value in zip(keys, cycle(values))}
    profile = json.loads(msgspec.json.encode(adapters.resolve("compatible:local", {})[1]))
    assert stated == {key: value for key, value in profile.items() if key not in ("video", "delegate")}


def test_only_the_active_response_is_cancelled_and_only_once():
    play(adapter := ready(), [created(), done(), created("s")])
    adapter.frames.clear()
    for id in "rss":
        adapter.responses.cancel(id)
    assert written(adapter) == [{"type": "response.cancel", "response_id": "s"}]


def test_a_cut_that_another_makes_in_a_second_item_comes_behind_the_first():
    second_of_audio = base64.b64encode(bytes(48_000)).decode()
    audio = [of_response("output_audio.delta", item_id=id, delta=second_of_audio) for id in "abc"]
    cuts = [
        {"type": "conversation.item.truncated", "item_id": id, "audio_end_ms": ms} for id, ms in (("b", 200), ("c", 0))
    ]
    events = play(ready(), [*audio, *cuts])
    assert [event for event in events if isinstance(event, ev.PlaybackCut)] == [ev.PlaybackCut("r", 1200, 3000)]
