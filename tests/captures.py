"""Writes captures as another client would have made them: none of our ids, and no metadata of ours."""

import json
from itertools import count

import turnlog
from turnlog._capture.importing import import_capture
from turnlog.stores import MemoryStore

CLOSE = {"dir": "close", "code": 1011, "reason": "internal error"}
PNG = "iVBORw0KGgo="
_serial = count()


def send(type=None, **frame):
    return {"dir": "send", "frame": ({"type": type} if type else {}) | frame}


def recv(type=None, **frame):
    return {"dir": "recv", "frame": ({"type": type} if type else {}) | frame}


def flat(lines):
    return [line for group in lines for line in ([group] if isinstance(group, dict) else flat(group))]


def imported(model, lines, seconds_apart=None):
    provider, name = model.split(":")
    timed = [line | ({"at": n * seconds_apart} if seconds_apart else {}) for n, line in enumerate(flat(lines))]
    capture = MemoryStore()
    capture.create(json.dumps({"provider": provider, "model": name}).encode())
    capture.append(0, [json.dumps(line).encode() for line in timed])
    return reimported(capture)


def reimported(source):
    import_capture(source, log := MemoryStore())
    return turnlog.replay(log)


def story(history):
    """`U` is the user, `A` the assistant, `C` a call and `R` a result that was sent."""
    lines = []
    for entry in history:
        if entry.kind == "user":
            lines.append(f"U {entry.text}".strip())
        elif entry.kind == "tool_result" and entry.status == "ok":
            lines.append(f"R {entry.output}")
        elif entry.kind == "assistant":
            parts = [f"C {p.name}" if p.kind == "tool_call" else p.kind for p in entry.parts]
            first_text = parts.index("text") if entry.text.strip() else None
            for index, part in enumerate(parts):
                lines += [f"A {entry.text.strip()}"] if index == first_text else [part] * part.startswith("C ")
    return " | ".join(lines)


class Gemini:
    """Every turn's end bills 10 tokens in and 1 out."""

    GC = recv(serverContent={"generationComplete": True})
    INT = recv(serverContent={"interrupted": True})
    MIC = send(realtime_input={"audio": {"data": "-_Ul97z4", "mime_type": "audio/pcm;rate=16000"}})

    def setup(self, behavior=None, transcribe=True, **more):
        tools = [
            {"functionDeclarations": [{"name": name} | ({"behavior": behavior} if behavior else {}) for name in "fg"]}
        ]
        more |= {"inputAudioTranscription": {}} if transcribe else {}
        return [send(setup={"model": "models/m", "tools": tools, **more}), recv(setupComplete={})]

    def turns(self, *turns, complete=False):
        contents = [
            {"role": role, "parts": [{"text": part} if isinstance(part, str) else part for part in parts]}
            for role, *parts in turns
        ]
        return send(client_content={"turns": contents, "turnComplete": complete})

    def ask(self, *parts):
        return self.turns(("user", *parts), complete=True)

    def say(self, text):
        audio = {"inlineData": {"mimeType": "audio/pcm;rate=24000", "data": "AAAAAAAA"}}
        return [
            recv(serverContent={"outputTranscription": {"text": text}}),
            recv(serverContent={"modelTurn": {"parts": [audio]}}),
        ]

    def tc(self, **more):
        bill = {"promptTokenCount": 10, "responseTokenCount": 1, "thoughtsTokenCount": 5}
        return recv(serverContent={"turnComplete": True, **more}, usageMetadata=bill)

    def reply(self, text, **more):
        return [self.say(text), self.GC, self.tc(**more)]

    def call(self, *ids):
        return recv(
            toolCall={"functionCalls": [{"id": id, "name": id[0], "args": {"city_name": "Oslo"}} for id in ids]}
        )

    def cancel(self, id):
        return recv(toolCallCancellation={"ids": [id]})

    def result(self, id, response=None, **more):
        answer = {"id": id, "name": id[0], "response": response or {"output": id}, **more}
        return send(tool_response={"functionResponses": [answer]})

    def heard(self, *pieces):
        return [recv(serverContent={"inputTranscription": {"text": piece}}) for piece in pieces]

    def activity(self, edge):
        return recv(serverContent={}, voiceActivity={"type": f"ACTIVITY_{edge}", "audioOffset": "1s"})

    def push_to_talk(self):
        return [send(realtime_input={"activityStart": {}}), self.MIC, send(realtime_input={"activityEnd": {}})]


def message(text, role="user"):
    part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
    return {"type": "message", "role": role, "content": [part]}


def image(data=PNG, text=None):
    picture = {"type": "input_image", "image_url": f"data:image/png;base64,{data}"}
    return {"type": "message", "role": "user", "content": [*(message(text)["content"] if text else []), picture]}


def call(id):
    return {"type": "function_call", "call_id": id, "name": id[0], "arguments": '{"city_name":"Oslo"}'}


def output(id):
    return {"type": "function_call_output", "call_id": id, "output": id}


class Realtime:
    """The OpenAI family. Every response's end bills 10 tokens in and 1 out."""

    CREATE = send("response.create")
    COMMIT = (send("input_audio_buffer.append", audio="AAAA"), send("input_audio_buffer.commit"))

    def setup(self, vad=True, echoes=()):
        session = {"turn_detection": {"type": "server_vad"} if vad else None}
        return [recv("session.created"), send("session.update", session=session), echoes, recv("session.updated")]

    def put(self, item, **more):
        return send("conversation.item.create", item=item, **more)

    def added(self, item):
        item = {"id": f"item_{next(_serial)}"} | item
        return [recv("conversation.item.added", item=item), recv("conversation.item.done", item=item)]

    def tell(self, *items):
        return [[self.put(item) for item in items], [self.added(item) for item in items]]

    def ask(self, text):
        return [self.put(message(text)), self.CREATE, self.added(message(text))]

    def buffer(self, what, id):
        return recv(f"input_audio_buffer.{what}", item_id=id)

    def spoken(self, id):
        return self.added({"id": id, "type": "message", "role": "user", "content": [{"type": "input_audio"}]})

    def speech(self, id):
        return [[self.buffer(what, id) for what in ("speech_started", "speech_stopped", "committed")], self.spoken(id)]

    def heard(self, id, text, end="completed", **more):
        more["delta" if end == "delta" else "transcript"] = text
        return recv(f"conversation.item.input_audio_transcription.{end}", item_id=id, **more)

    def begin(self, id, **more):
        return recv("response.created", response={"id": id, "status": "in_progress", **more})

    def say(self, id, text, item="m"):
        return recv("response.output_audio_transcript.delta", response_id=id, item_id=id + item, delta=text)

    def calls(self, id, call_id, index=0, meanwhile=()):
        item, place = call(call_id) | {"id": f"fc_{call_id}"}, {"response_id": id, "output_index": index}
        return [
            recv("response.output_item.added", item=item | {"arguments": ""}, **place),
            recv("response.function_call_arguments.done", call_id=call_id, arguments=item["arguments"], **place),
            meanwhile,
            recv("response.output_item.done", item=item | {"status": "completed"}, **place),
        ]

    def end(self, id, status="completed", **more):
        usage = {"input_tokens": 10, "output_tokens": 1}
        return recv("response.done", response={"id": id, "status": status, "usage": usage, **more})

    def reply(self, text, **more):
        id = f"resp_{next(_serial)}"
        return [self.begin(id, **more), self.say(id, text), self.end(id, **more)]

    def error(self, code, **more):
        return recv("error", error={"type": "invalid_request_error", "code": code, "message": "No.", **more})


class Live:
    """GPT-Live. Every backend response's end bills 10 tokens in and 1 out."""

    CREATE = send("response.create")

    def setup(self, *seed):
        history = [{"role": item["role"], "content": item["content"]} for item in seed]
        session = {"model": "gpt-live-1", "delegation": {"type": "responses"}, "input": history}
        return [send("session.start", session=session), recv("session.started", session=session | {"id": "live_1"})]

    def words(self, side, start, text):
        return [
            recv(
                f"session.{side}_transcript.delta",
                delta=f" {word}",
                start_ms=start + n * 200,
                end_ms=start + n * 200 + 200,
            )
            for n, word in enumerate(text.split())
        ]

    def put(self, item):
        return send("response.item.create", item=item)

    def append(self, kind, text):
        return [send(f"session.{kind}.append", delegation_id=None, content=text), recv(f"session.{kind}.appended")]

    def nested(self, type, **event):
        return recv("response.event", delegation_id="d1", event={"type": f"response.{type}", **event})

    def begin(self, id):
        return self.nested("created", response={"id": id})

    def delegate(self, id, offset_ms=0):
        delegation = {"id": "d1", "target": "responses", "response_id": id}
        return [recv("session.delegation.created", offset_ms=offset_ms, delegation=delegation), self.begin(id)]

    def item(self, item, index=0):
        return self.nested("output_item.done", item={"status": "completed"} | item, output_index=index)

    def end(self, id, how="completed", **more):
        return self.nested(
            how, response={"id": id, "output": [], "usage": {"input_tokens": 10, "output_tokens": 1}, **more}
        )

    def answer(self, id):
        return [self.nested("output_text.delta", delta="Backend text."), self.end(id)]
