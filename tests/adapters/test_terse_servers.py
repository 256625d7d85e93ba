"""Gateways leave frames and ids out. These servers are bare scripts, and owe nothing to the simulated providers."""

import json
from contextlib import asynccontextmanager

import pytest

import turnlog
from turnlog._capture.importing import import_capture
from turnlog.simulation.world.world import World
from turnlog.stores import MemoryStore

HANDSHAKES = {
    "openai:gpt-realtime": {"type": "session.updated"},
    "xai:grok-voice-latest": {"type": "session.updated"},
    "gemini:gemini-3.8-live": {"setupComplete": {}},
    "gpt-live:gpt-live-1": {"type": "session.started"},
}


class Terse(World):
    def __init__(self, model):
        super().__init__()
        self.model, self.sent = model, []
        self.start(self._hold())
        self.say(HANDSHAKES[model])

    async def _hold(self):
        async with turnlog.connect(self.model) as self.session:
            async for _ in self.session.events():
                pass

    @asynccontextmanager
    async def dial(self, endpoint, listener):
        self.listener = listener
        yield self

    def write(self, frame):
        self.sent.append(json.loads(frame))

    def ping(self):
        self.loop.call_soon(self.listener.on_pong, context=self.context)

    def start(self, coroutine):
        task = self.loop.create_task(coroutine, context=self.context)
        self.settle()
        return task

    def say(self, *frames):
        self.loop.call_soon(self.listener.on_frames, [json.dumps(f).encode() for f in frames], context=self.context)
        self.settle()

    def ask(self, text):
        return self.start(self.session.wait_for_reply(to=self.start(self.session.send(text)).result()))

    def said(self):
        return [(entry.kind, entry.text) for entry in self.session.history]


@pytest.fixture
def terse():
    worlds = []
    yield lambda model: worlds.append(Terse(model)) or worlds[-1]
    for world in worlds:
        world.close()


def reply(id, text):
    yield {"type": "response.created", "response": {"id": id}}
    yield {"type": "response.output_text.delta", "response_id": id, "delta": text}
    yield {"type": "response.done", "response": {"id": id, "status": "completed"}}


def transcribed(text):
    return {"type": "conversation.item.input_audio_transcription.completed", "item_id": "u", "transcript": text}


def test_no_acknowledgements_no_metadata_and_ids_that_restart_after_a_drop(terse):
    server = terse("openai:gpt-realtime")
    server.ask("One?")
    server.say(*reply("r1", "First."))
    server.loop.call_soon(server.listener.on_closed, 1006, "")
    server.settle()
    server.say({"type": "session.updated"})
    second = server.ask("Two?")
    server.say(*reply("r1", "Second."))
    assert second.result().text == "Second."
    assert server.said() == [("user", "One?"), ("assistant", "First."), ("user", "Two?"), ("assistant", "Second.")]


def test_an_error_that_names_nothing_does_not_block_later_requests(terse):
    server = terse("openai:gpt-realtime")
    first = server.ask("One?")
    server.say({"type": "error", "error": {"code": "odd", "message": "No."}})
    server.advance(4)
    second = server.ask("Two?")
    server.say(*reply("r1", "Second."))
    assert (first.result().status, second.result().text) == ("refused", "Second.")


def test_speech_that_shows_only_by_its_transcript_is_a_turn(terse):
    server = terse("xai:grok-voice-latest")
    server.say(transcribed("Hello"))
    assert server.said() == [("user", "Hello")]


def test_a_reply_to_stopped_speech_implies_its_commit(terse):
    server = terse("openai:gpt-realtime")
    server.say(*({"type": f"input_audio_buffer.speech_{edge}", "item_id": "u"} for edge in ("started", "stopped")))
    wait = server.start(server.session.wait_for_reply())
    server.say(*reply("r1", "Hi."), transcribed("Hello"))
    assert (wait.result().text, server.said()) == ("Hi.", [("user", "Hello"), ("assistant", "Hi.")])


def test_a_gemini_transcript_that_trails_an_unannounced_turns_reply_comes_first(terse):
    server = terse("gemini:gemini-3.8-live")
    contents = [
        {"outputTranscription": {"text": "Hi."}},
        {"inputTranscription": {"text": "Hello"}},
        {"turnComplete": True},
    ]
    server.say(*({"serverContent": content} for content in contents))
    assert (server.said(), server.session.owed) == ([("user", "Hello"), ("assistant", "Hi.")], ())


def test_a_gemini_model_may_end_its_calling_turn_though_the_call_was_declared_blocking(terse):
    server = terse("gemini:gemini-3.8-live")

    def now() -> str:
        return "noon"

    server.start(server.session.update(tools=[now]))
    wait = server.ask("Time?")
    end = {"serverContent": {"turnComplete": True}, "usageMetadata": {"promptTokenCount": 5}}
    server.say({"toolCall": {"functionCalls": [{"id": "c", "name": "now"}]}})
    server.say(end, {"serverContent": {"outputTranscription": {"text": "Noon."}}}, end)
    assert (wait.result().text, wait.result().usage.input_tokens) == ("Noon.", 10)


def test_a_gpt_live_delegation_with_no_echo_answers_the_oldest_request(terse):
    server = terse("gpt-live:gpt-live-1")
    wait = server.ask("One?")
    server.say(
        {"type": "session.delegation.created", "delegation": {"id": "d", "target": "responses", "response_id": "r"}},
        {"type": "response.event", "event": {"type": "response.completed", "response": {"id": "r"}}},
        {"type": "session.output_transcript.delta", "delta": "First.", "start_ms": 0, "end_ms": 200},
    )
    server.advance(2.5)
    assert (wait.result().status, wait.result().text) == ("answered", "First.")


def test_an_import_too_rejects_a_call_that_may_lack_an_unreadable_piece():
    def piece(delta):
        return {"type": "response.function_call_arguments.delta", "response_id": "r", "call_id": "c", "delta": delta}

    item = {"type": "function_call", "call_id": "c", "name": "pay", "status": "completed"}
    frames = [piece('{"n": 1'), piece(0), piece("}"), {"type": "response.output_item.done", "item": item}]
    lines = [{"provider": "openai", "model": "m"}, *({"dir": "recv", "frame": frame} for frame in frames)]
    with pytest.warns(UserWarning):
        import_capture(MemoryStore(json.dumps(line).encode() for line in lines), log := MemoryStore())
    assert [part.kind for part in turnlog.replay(log).history[0].parts] == ["rejected_call"]
