"""What the benchmark server says in each protocol. The simulated providers would cost more than the clients do."""

import binascii
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from workload import INSTRUCTIONS, MODELS, REPLY_FRAME_MS, STAMP_BYTES, WARM_UP, WARM_UP_MS, sound

Json = dict[str, Any]

_SOUND = [binascii.b2a_base64(frame[STAMP_BYTES:], newline=False) for frame in sound(REPLY_FRAME_MS)]
_SENTENCE = (
    "Your parcel left the depot this morning and should reach you before noon tomorrow, "
    "so please make sure that somebody is at home to sign."
)
_WORDS = [f" {word}" for word in _SENTENCE.split()]
_numbers = itertools.count()


class Audio(NamedTuple):
    """A frame of a reply, cut where the time of its sending goes."""

    before: bytes
    after: bytes


Frames = Iterator[Json | Audio]


def _id(kind: str) -> str:
    return f"{kind}_{next(_numbers):021x}"  # as long as OpenAI's


class Script:
    """One connection's side of the talk."""

    binary = False

    def __init__(self) -> None:
        self.question = ""

    def greet(self) -> Frames:
        return iter(())

    def microphone(self, frame: Json) -> str | None:
        """The base64 audio of a frame that has any."""
        raise NotImplementedError

    def answer(self, frame: Json) -> Frames:
        raise NotImplementedError

    def _word(self, word: str, ms: int) -> Json:
        raise NotImplementedError

    def _audio(self, data: str) -> Json:
        raise NotImplementedError

    def _speak(self) -> Frames:
        count = WARM_UP_MS // REPLY_FRAME_MS if self.question == WARM_UP else len(_SOUND)
        for n, data in enumerate(_SOUND[:count]):
            if n % 2 == 0:
                yield self._word(_WORDS[n // 2], n * REPLY_FRAME_MS)
            before, after = msgspec.json.encode(self._audio("@")).split(b"@")
            yield Audio(before, data + after)


def _event(kind: str, **fields: Any) -> Json:
    return {"type": kind, "event_id": _id("event")} | fields


class Realtime(Script):
    def __init__(self) -> None:
        super().__init__()
        self._last_item: str | None = None
        self._place: Json = {}
        self._format = {"type": "audio/pcm", "rate": 24000}
        self._session = {"type": "realtime", "id": _id("sess"), "model": MODELS["openai"], "tools": []}
        self._session |= {"instructions": INSTRUCTIONS, "output_modalities": ["audio"]}

    def greet(self) -> Frames:
        yield _event("session.created", session=self._settings())

    def _settings(self) -> Json:
        hearing = {"format": self._format, "turn_detection": {"type": "server_vad"}}
        return {**self._session, "audio": {"input": hearing, "output": {"format": self._format, "voice": "marin"}}}

    def microphone(self, frame: Json) -> str | None:
        return frame.get("audio")

    def answer(self, frame: Json) -> Frames:
        match frame["type"]:
            case "session.update":
                yield _event("session.updated", session=self._settings())
            case "conversation.item.create":
                item = {"id": _id("item"), **frame["item"], "status": "completed"}
                self.question = item["content"][0]["text"]
                previous, self._last_item = self._last_item, item["id"]
                yield _event("conversation.item.added", previous_item_id=previous, item=item)
                yield _event("conversation.item.done", previous_item_id=previous, item=item)
            case "response.create":
                yield from self._respond((frame.get("response") or {}).get("metadata"))
            case other:
                raise ValueError(f"the script has no answer to {other}")

    def _respond(self, metadata: Json | None) -> Frames:
        previous, self._last_item = self._last_item, _id("item")
        item: Json = {"id": self._last_item, "type": "message", "role": "assistant"}
        response: Json = {"id": _id("resp"), "object": "realtime.response", "metadata": metadata}
        response |= {"conversation_id": "conv_1", "output_modalities": ["audio"], "max_output_tokens": "inf"}
        response |= {"audio": {"output": {"format": self._format, "voice": "marin"}}, "status_details": None}
        slot = {"response_id": response["id"], "output_index": 0}
        self._place = place = slot | {"item_id": item["id"], "content_index": 0}

        begun = item | {"status": "in_progress", "content": []}
        yield _event("response.created", response=response | {"status": "in_progress", "output": [], "usage": None})
        yield _event("response.output_item.added", item=begun, **slot)
        yield _event("conversation.item.added", item=begun, previous_item_id=previous)
        yield _event("response.content_part.added", part={"type": "audio", "transcript": ""}, **place)
        yield from self._speak()

        text = "".join(_WORDS)
        ended = item | {"status": "completed", "content": [{"type": "output_audio", "transcript": text}]}
        usage: Json = {"input_tokens": 200, "output_tokens": 135, "total_tokens": 335}
        usage["input_token_details"] = {"text_tokens": 150, "audio_tokens": 50, "cached_tokens": 0}
        usage["output_token_details"] = {"text_tokens": 35, "audio_tokens": 100}
        yield _event("response.output_audio.done", **place)
        yield _event("response.output_audio_transcript.done", transcript=text, **place)
        yield _event("response.content_part.done", part={"type": "audio", "transcript": text}, **place)
        yield _event("conversation.item.done", item=ended, previous_item_id=previous)
        yield _event("response.output_item.done", item=ended, **slot)
        yield _event("response.done", response=response | {"status": "completed", "output": [ended], "usage": usage})

    def _word(self, word: str, ms: int) -> Json:
        return _event("response.output_audio_transcript.delta", **self._place, delta=word)

    def _audio(self, data: str) -> Json:
        return _event("response.output_audio.delta", **self._place, delta=data)


class Gemini(Script):
    binary = True

    def microphone(self, frame: Json) -> str | None:
        audio = frame.get("realtimeInput", {}).get("audio")
        return str(audio["data"]) if audio else None

    def answer(self, frame: Json) -> Frames:
        if "setup" in frame:
            yield {"setupComplete": {}}
        elif "clientContent" in frame:
            self.question = frame["clientContent"]["turns"][-1]["parts"][0]["text"]
            yield from self._speak()
            yield {"serverContent": {"generationComplete": True}}
            usage: Json = {"promptTokenCount": 200, "responseTokenCount": 125, "totalTokenCount": 325}
            usage["responseTokensDetails"] = [{"modality": "AUDIO", "tokenCount": 125}]
            yield {"serverContent": {"turnComplete": True}, "usageMetadata": usage}
            yield {"sessionResumptionUpdate": {"newHandle": _id("handle"), "resumable": True}}
        elif frame != {"realtimeInput": {"audioStreamEnd": True}}:
            raise ValueError(f"the script has no answer to {list(frame)}")

    def _word(self, word: str, ms: int) -> Json:
        return {"serverContent": {"outputTranscription": {"text": word}}}

    def _audio(self, data: str) -> Json:
        part = {"inlineData": {"mimeType": "audio/pcm;rate=24000", "data": data}}
        return {"serverContent": {"modelTurn": {"role": "model", "parts": [part]}}}


class Live(Script):
    def microphone(self, frame: Json) -> str | None:
        return frame.get("audio")

    def answer(self, frame: Json) -> Frames:
        match frame["type"]:
            case "session.start":
                yield _event("session.started", session={"id": _id("live")})
            case "session.update":
                yield _event("session.updated", client_event_id=frame["event_id"], session={})
            case "session.thinking.append":
                yield _event("session.thinking.appended", client_event_id=frame["event_id"])
            case "response.item.create":
                self.question = frame["item"]["content"][0]["text"]
            case "response.create":
                yield from self._delegate(frame.get("event_id"))
                yield from self._speak()
            case "session.close":
                yield _event("session.closed", reason="close_requested", usage={"seconds": 5})
            case other:
                raise ValueError(f"the script has no answer to {other}")

    def _delegate(self, request: str | None) -> Frames:
        id, response = _id("delegation"), {"id": _id("resp")}
        delegation = {"id": id, "target": "responses", "response_id": response["id"]}
        yield _event("session.delegation.created", delegation=delegation, client_event_id=request)
        usage = {"input_tokens": 200, "output_tokens": 35}
        for inner in (
            {"type": "response.created", "response": response},
            {"type": "response.output_text.delta", "delta": _SENTENCE},
            {"type": "response.completed", "response": {**response, "usage": usage}},
        ):
            yield _event("response.event", delegation_id=id, event=inner)

    def _word(self, word: str, ms: int) -> Json:
        return _event("session.output_transcript.delta", delta=word, start_ms=ms, end_ms=ms + 2 * REPLY_FRAME_MS)

    def _audio(self, data: str) -> Json:
        return _event("session.output_audio.delta", delta=data)


SCRIPTS: dict[str, type[Script]] = {"openai": Realtime, "gemini": Gemini, "gpt-live": Live}
