"""A client that writes raw frames to a simulated Realtime server, and a random walk built on it."""

import base64
import json
import random
from itertools import count

from turnlog.simulation.servers import sound
from turnlog.simulation.servers.realtime.vendors import VoiceLiveServer
from turnlog.simulation.servers.realtime.xai import XaiServer
from turnlog.simulation.servers.truth import Close, Item

KEY = {"authorization": "Bearer key"}
TOOL = {"type": "function", "name": "look_up", "description": "Look a key up.", "parameters": {"type": "object"}}
MCP = {"type": "mcp", "server_label": "docs", "require_approval": "never"}
VAD = {"type": "server_vad"}


class Client:
    def __init__(self, server, query="", **config):
        self.server, self.truth = server, server.truth
        self.ticks = count(1)
        self.received = []
        self.connect(query, **config)

    def connect(self, query="", *, vad=VAD, **settings):
        flat = isinstance(self.server, VoiceLiveServer)
        query = query or "model=" + self.server.SHAPES.DEFAULT_MODEL
        assert self.server.accept(f"/realtime?{query}" + "&api-version=1" * flat, KEY) is None
        heard = {"transcription": {"model": "whisper-1"}}
        if flat:
            session = {"turn_detection": vad, "input_audio_transcription": heard["transcription"]}
        elif isinstance(self.server, XaiServer):
            session = {"turn_detection": vad, "audio": {"input": heard}}
        else:
            session = {"type": "realtime", "audio": {"input": heard | {"turn_detection": vad}}}
        self.handshake = self.send("session.update", session=session | {"tools": [TOOL]} | settings)
        assert self.handshake[-1]["type"] == "session.updated"

    def read(self):
        frames = []
        while self.server.outgoing:
            frame = self.server.outgoing.popleft()
            frame.read_tick = next(self.ticks)
            frames.append(frame.payload)
        self.received += frames
        return frames

    def write(self, kind, **fields):
        self.server.sent_tick = next(self.ticks)
        self.server.receive({"type": kind, **fields})

    def send(self, kind, **fields):
        self.write(kind, **fields)
        return self.read()

    def play(self, *moves):
        for name in moves:
            assert name in self.server.possible_moves()
            getattr(self.server, name)()
        return self.read()

    def settle(self):
        steps = 0
        while self.server.proceed():
            steps += 1
            assert steps < 500
        return self.read()

    def text(self, text="Hello", **item):
        return self.send("conversation.item.create", event_id="mine", item=message(text) | item)

    def append(self, ms=200, audio=sound.hum):
        chunk = audio(ms, *self.server.settings.input)
        return self.send("input_audio_buffer.append", audio=base64.b64encode(chunk).decode())

    def ask(self, *moves, **response):
        return self.send("response.create", event_id="ask", response=response) + self.play(*moves)

    def speak(self, *moves):
        return self.append() + self.play("user_starts", *moves)

    def truncate(self, item_id, ms):
        return self.send(
            "conversation.item.truncate", event_id="cut", item_id=item_id, content_index=0, audio_end_ms=ms
        )


def message(text, role="user", part="input_text"):
    return {"type": "message", "role": role, "content": [{"type": part, "text": text}]}


def types(frames):
    return ["close" if isinstance(frame, Close) else frame["type"].split(".", 1)[-1] for frame in frames]


def every(frames, suffix):
    return [frame for frame in frames if not isinstance(frame, Close) and frame["type"].endswith(suffix)]


def one(frames, suffix):
    (frame,) = every(frames, suffix)
    return frame


def error(frames):
    return one(frames, "error")["error"]


def walk(server_class, seed, skip=()):
    """Mix moves with client frames, right and wrong, then let the server settle. Returns the client and the moves."""
    rng = random.Random(seed)
    server = server_class(**{name: rng.choice(values) for name, values in server_class.VARIANTS.items()})
    detectors = [None, VAD | {"idle_timeout_ms": 5000}, VAD | {"interrupt_response": False}]
    config = {"vad": rng.choice(detectors + [{"type": "semantic_vad"}] * (server_class is not XaiServer))}
    config["tools"] = [TOOL, MCP] if seed % 3 == 0 else [TOOL]
    query = "call_id=rtc_1" if seed % 5 == 0 and server_class is not VoiceLiveServer else ""
    client, made = Client(server, query, **config), set()

    def known(field):
        items = [frame["item"] for frame in every(client.received, "output_item.added")]
        return rng.choice([item[field] for item in items[-3:] if field in item] or ["unknown"])

    def answer_call():
        output = {"type": "function_call_output", "call_id": known("call_id"), "output": "{}"}
        client.send("conversation.item.create", item=output)

    actions = [
        *[client.append, client.ask, client.text] * 2,
        answer_call,
        lambda: client.send("conversation.item.create", item=message("Earlier", "assistant", "output_text")),
        lambda: client.ask(conversation="none"),
        lambda: client.send("input_audio_buffer.commit"),
        lambda: client.send("input_audio_buffer.clear"),
        lambda: client.send("response.cancel"),
        lambda: client.truncate(known("id"), rng.choice([0, 300])),
    ]
    for _ in range(80):
        moves = [name for name in server.possible_moves() if name not in skip]
        if not server.open:
            client.connect(**config)
        elif rng.random() < 0.45:
            rng.choice(actions)()
        else:
            weights = [server.MOVES[name].weight / (8 if name in ("expire", "hang_up") else 1) for name in moves]
            made.add(name := rng.choices(moves, weights)[0])
            client.play(name)
    client.settle()
    return client, made


def check_truth(client):
    """`Truth` agrees with itself, and with the frames of a client that read them all."""
    truth, frames = client.truth, client.received
    assert [frame["response"]["id"] for frame in every(frames, "response.created")] == [r.id for r in truth.responses]
    joined = [fact for conversation in truth.conversations for fact in conversation if isinstance(fact, Item)]
    assert set(joined) == set(truth.items)
    assert len(set(truth.items)) == len(truth.items)
    assert not set(truth.refused) & set(joined)
    assert all(item.shown.read for item in truth.items)
    assert all(item.refused.payload["type"] == "error" for item in truth.refused)
    for response in truth.responses:
        own = [frame for frame in every(frames, ".delta") if frame.get("response_id") == response.id]
        said = [frame["delta"] for frame in own if frame["type"].endswith(("transcript.delta", "text.delta"))]
        assert said == [word for _, word in response.words]
        assert response.status != "open"
        assert len(set(response.answers)) == len(response.answers)
        assert set(response.answers) <= set(response.saw) <= set(joined)
        ends = [frame for frame in every(frames, "response.done") if frame["response"]["id"] == response.id]
        assert len(response.bills) == min(len(ends), 1)
        for end in ends:
            usage, bill = end.get("usage") or end["response"]["usage"], response.bills[0]
            assert (usage["input_tokens"], usage["output_tokens"]) == (bill.input_tokens, bill.output_tokens)
        if response.connection == client.server.connection and client.server.open:
            assert response.ended.read
        for call in response.calls:
            assert not (call.completed and call.voided)
            if call.completed:
                whole = call.completed.payload if call.hosted else call.completed.payload["item"]
                assert json.loads(whole["arguments"]) == call.arguments
    bills = [bill.input_tokens for response in truth.responses for bill in response.bills if bill.input_tokens]
    assert len(set(bills)) == len(bills)
