"""What the field cases look at besides history: the frames that were sent, and the app's events."""

import json

from turnlog import events as ev


def logged(call, kind):
    return [record.event for record in call.app.records if isinstance(record.event, kind)]


def sent_frames(call, kind=None):
    """Needs `record="frames"`. A Gemini frame's kind is its one key."""
    frames = [json.loads(event.frame) for event in logged(call, ev.FrameRecorded) if event.direction == "send"]
    return [frame for frame in frames if kind in (None, kind_of(frame))]


def kind_of(frame):
    return frame.get("type") or next(iter(frame))


def is_receipt(frame):
    """The empty update with which a session finds out that GPT-Live has its last send."""
    return frame.get("session") == {}


def drops(call):
    return [event.reason for event in logged(call, ev.ConnectionDropped)]


def reconnect_while_the_second_word_plays(call):
    call.provider.begin()
    call.provider.say("first ", ms=1000)
    call.provider.say("second", ms=1000)
    call.provider.finish()
    call.drop()
    call.advance(1.2)


def seeded_replies(call):
    return [fact.text for fact in call.world.server.conversation if getattr(fact, "kind", "") == "assistant"]
