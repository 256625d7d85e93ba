"""Findings that the outbox, and applying each frame whole as it is read, rule out."""

import json

import turnlog
from turnlog.simulation.findings import script as do
from turnlog.simulation.findings.finding import (
    GEMINI,
    GEMINI_2_5,
    GPT_LIVE,
    OPENAI_AND_AZURE,
    REALTIME,
    XAI,
    Finding,
    expect,
)
from turnlog.simulation.world.app import Input
from turnlog.simulation.world.call import Call


def _reply_is_under_way(call: Call) -> tuple[Input, str]:
    sent = do.ask(call)
    call.provider.begin()
    return sent, do.say(call)


def _counts_in_full(call: Call, sent: Input, reply: str) -> None:
    expect("the reply that ended", do.outcome(sent), ("answered", reply))
    expect("its status", do.responses(call)[0].status, "completed")
    expect("its bill", do.charged(call), do.billed(call.truth.responses[0]))


SEND_DIES = Finding(
    "SIM-4",
    REALTIME,
    "sim",
    happens="An end or a refusal lets a waiting send go, and the socket dies as that is written.",
    mechanism="A frame is logged before anything is written. A drop leaves what was asked for to be asked again.",
)


@SEND_DIES.scenario()
def an_end_releases_a_request(call: Call) -> None:
    first, reply = _reply_is_under_way(call)
    second = do.ask(call)
    call.fail_next_send()
    call.provider.finish()
    _counts_in_full(call, first, reply)
    reply = do.answer(call)
    expect("the waiting request", do.outcome(second), ("answered", reply))
    expect("the connection that answered it", call.truth.responses[-1].connection, 1)


@SEND_DIES.scenario(OPENAI_AND_AZURE, both_ways=["refusal_names_request"])
def a_refusal_releases_a_request(call: Call) -> None:
    call.send_audio()
    call.hold_sends()
    sent = do.ask(call)
    do.talk(call)
    call.provider.begin()
    call.provider.delay_next_refusal()
    call.release()
    do.say(call)
    call.provider.finish()
    call.fail_next_send()
    call.provider.release_refusal()
    reply = do.answer(call)
    expect("the refused request", do.outcome(sent), ("answered", reply))
    expect("the connection that answered it", call.truth.responses[-1].connection, 1)


@SEND_DIES.scenario(XAI, turn_detection=None, each={"held": ("audio", "clear")})
def an_end_releases_what_xai_could_not_take(call: Call, held: str) -> None:
    first, reply = _reply_is_under_way(call)
    if held == "audio":
        second, _ = do.push_to_talk(call)
    else:
        call.clear_audio()
        second = do.queued(call.request_reply())
    call.fail_next_send()
    call.provider.finish()
    _counts_in_full(call, first, reply)
    call.heal()
    expect("what was held", do.status(second), "answered")


CLOSE_AT_END = Finding(
    "SIM-23",
    REALTIME,
    "sim",
    happens="The app closes the session in the instant in which an end lets a waiting request go.",
    mechanism="A frame is applied in the socket's read callback, with no await at which a close could cut in.",
)


@CLOSE_AT_END.scenario(each={"close_first": (False, True)})
def the_app_closes_as_the_end_is_read(call: Call, close_first: bool) -> None:
    first, reply = _reply_is_under_way(call)
    second = do.ask(call)
    call.hold_frames()
    call.provider.finish()
    world = call.world
    if close_first:
        call.app.start(call.session.close())
    world.loop.call_soon(world.deliver_frames, context=world.context)
    call.close()
    _counts_in_full(call, first, reply)
    expect("the waiting request", do.outcome(second), ("closed", ""))


END_AT_DROP = Finding(
    "SIM-22",
    REALTIME,
    "sim",
    happens="A `response.done` and the loss of the socket arrive together.",
    mechanism="The socket hands over every frame of a read before it reports the close. No queue lies in between.",
)


@END_AT_DROP.scenario(each={"code": (1006, 1000)})
def the_end_comes_with_the_close(call: Call, code: int) -> None:
    sent, reply = _reply_is_under_way(call)
    call.hold_frames()
    call.provider.finish()
    expect("the wait, with the end in transit", do.outcome(sent), None)
    call.drop(code, after_frames=True)
    _counts_in_full(call, sent, reply)
    call.heal()
    expect("the responses that were generated", len(call.truth.responses), 1)


SEND_IN_OUTAGE = Finding(
    "G3b",
    (*REALTIME, *GEMINI),
    "live",
    happens="The app sends text, context, an image, a clear or a tool's result while the session is redialling.",
    mechanism="A send only joins the outbox, which gives each new connection, in order, what is still undelivered.",
)
_EACH_PHASE = {"in_handshake": (False, True)}


@SEND_IN_OUTAGE.scenario(OPENAI_AND_AZURE, each={"image": [True], "clear": [True], **_EACH_PHASE})
@SEND_IN_OUTAGE.scenario(XAI, each={"image": [False], "clear": [True], **_EACH_PHASE})
@SEND_IN_OUTAGE.scenario([*GEMINI, GEMINI_2_5], each={"image": [True], "clear": [False], **_EACH_PHASE})
def everything_is_sent_during_a_redial(call: Call, image: bool, clear: bool, in_handshake: bool) -> None:
    first = do.ask(call)
    do.respond_with_calls(call)
    call.hold_sends() if in_handshake else call.fail_next_dial()
    call.drop()
    context = do.queued(call.send(respond=False))
    if clear:
        call.clear_audio()
    result = do.tool_returns(call)
    second = do.queued(call.send(image=image))
    expect("a socket is open, and the provider ready", (bool(call.world.pipe), call.connected), (in_handshake, False))
    call.release()
    call.advance(1)
    sends = [first.text, context.text, result, second.text]
    expect("what the new connection was given", do.received(call, *sends), sends)
    expect("its images", sum(item.kind == "image" for item in call.truth.items), int(image))
    cleared = [frame for _, frame in call.world.reads if "input_audio_buffer.cleared" in str(frame.payload)]
    expect("its clears", len(cleared), int(clear))
    reply = do.answer(call)
    expect("the waits", (do.outcome(first), do.outcome(second)), (("answered", reply),) * 2)


REQUEST_AFTER_SPEECH = Finding(
    "SIM-30",
    XAI,
    "sim",
    happens="With push-to-talk, xAI drops a bare request that follows answered speech, unless a clear comes first.",
    mechanism="The adapter decides on the clear when the request leaves the outbox, not when the app makes it.",
)


@REQUEST_AFTER_SPEECH.scenario(turn_detection=None, each={"moves_before": (0, 1, 2, 3)})
def a_reply_is_requested_after_speech(call: Call, moves_before: int) -> None:
    do.push_to_talk(call)
    call.advance(0.1)
    moves = ["begin", "say", "finish"]
    for move in moves[:moves_before]:
        getattr(call.provider, move)()
    request = do.queued(call.request_reply())
    for move in moves[moves_before:]:
        getattr(call.provider, move)()
    last_sends = [json.loads(frame)["type"] for frame in call.world.written[-2:]]
    expect("the last sends", last_sends, ["input_audio_buffer.clear", "response.create"])
    expect("what the provider dropped", call.truth.refusals, [])
    reply = do.answer(call)
    expect("the reply", do.outcome(request), ("answered", reply))


ABNORMAL_CLOSE = Finding(
    "SIM-8",
    GPT_LIVE,
    "sim",
    happens="The socket closes with an error code, or with no closing handshake.",
    mechanism="The app never touches the socket. A close is a code and a reason, which the adapter turns into a plan.",
)


@ABNORMAL_CLOSE.scenario(each={"code": (1006, 1011)})
def the_session_reconnects(call: Call, code: int) -> None:
    sent = do.ask(call)
    call.drop(code)
    reply = do.answer(call)
    expect("the wait", do.outcome(sent), ("answered", reply))


@ABNORMAL_CLOSE.scenario(reconnect=False, each={"code": (1006, 1011)})
def the_session_raises_its_own_error(call: Call, code: int) -> None:
    sent = do.ask(call)
    call.drop(code)
    expect("the errors", (do.outcome(sent), type(call.app.error)), (turnlog.ConnectionLostError,) * 2)
    expect("the close code is named", str(code) in str(call.app.error), True)


FINDINGS = (SEND_DIES, CLOSE_AT_END, END_AT_DROP, SEND_IN_OUTAGE, REQUEST_AFTER_SPEECH, ABNORMAL_CLOSE)
