"""How to read a capture of this protocol that lacks its labels, or one side.

The server repeats the settings and each item that it is given, so its frames alone tell nearly all of a call. Only
requests and commits leave no echo. They show by what follows: a response or a turn that no detected speech explains.
"""

from collections.abc import Iterator, Sequence

from turnlog.core.log.values import Json

CLIENT_FRAMES = r".*\.(update|append|commit|clear|create|retrieve|truncate|delete|cancel)"
FIRST_FRAMES = ("session.created",)
SETTINGS_KEY = "session"
ECHOES_INPUT = True

_SIGNS_OF_LIFE = ("session.updated", "response.created", "input_audio_buffer.speech_started")


def missing(frames: Sequence[Json], sent: Sequence[Json]) -> Iterator[tuple[int, str, Json]]:
    """What a connection must also have carried: the place in `frames` that it went before, its direction, and it."""
    kinds = [frame.get("type") for frame in frames]
    start = next((place for place, kind in enumerate(kinds) if kind in _SIGNS_OF_LIFE), None)
    if not any(frame.get("type") == "session.update" for frame in sent):
        for place, frame in enumerate(frames):
            if kinds[place] in ("session.created", "session.updated") and frame.get("session"):
                yield place, "send", {"type": "session.update", "session": frame["session"]}
    if start is not None and kinds[start] != "session.updated":  # a WebRTC call is set up by its key
        start = int(kinds[0] == "session.created")
        yield start, "recv", {"type": "session.updated"}
    # Items before the update are xAI's replay of a resumed conversation (recording: xai/resume-after-drop).
    for place, frame in _inputs(frames, start or 0, sent):
        yield place, "send", frame


def _inputs(frames: Sequence[Json], start: int, sent: Sequence[Json]) -> Iterator[tuple[int, Json]]:
    """With the client's frames at hand, only tool results can be missing: a sideband may have run the tools."""
    known, heard, spoke = set(_accounted_for(frames, sent)), set(), False
    for place, frame in enumerate(frames[start:], start):
        match frame:
            case {"type": "conversation.item.added" | "conversation.item.created", "item": dict(item)}:
                is_result = item.get("type") == "function_call_output"
                name = str(item.get("call_id") if is_result else item.get("id") or place)
                if (is_result or not sent) and name not in known and item.get("status") != "in_progress":
                    known.add(name)
                    yield place, {"type": "conversation.item.create", "item": item}
            case {"type": "input_audio_buffer.speech_started" | "input_audio_buffer.timeout_triggered"}:
                heard.add(str(frame.get("item_id")))
                spoke = True
            case {"type": "input_audio_buffer.committed"} if not (sent or spoke or str(frame.get("item_id")) in heard):
                yield place, {"type": "input_audio_buffer.commit"}
            case {"type": "response.created"}:
                if not (sent or spoke):
                    yield place, {"type": "response.create"}
                spoke = False


def _accounted_for(frames: Sequence[Json], sent: Sequence[Json]) -> Iterator[str]:
    """The ids of the items that the model made, and of the calls whose results the client is seen to send."""
    for frame in frames:
        match frame:
            case {"response_id": _, "item": {"id": str(id)}} | {"response_id": _, "item_id": str(id)}:
                yield id
    for frame in sent:
        match frame:
            case {"item": {"type": "function_call_output", "call_id": str(id)}}:
                yield id
