"""Captures of our own calls to Hugging Face's speech-to-speech server."""

from pathlib import Path

import pytest

import turnlog
from turnlog._capture.importing import import_capture
from turnlog.simulation.drift.check import compare
from turnlog.stores import FileStore, MemoryStore

CAPTURES = Path(__file__).parent / "speech_to_speech"
TABLE = "I would like a table. For seven people, please."
STOP = "Stop, please. That is enough."
OSLO = ["The weather in Oslo?", 'get_weather({"city":"oslo"})']
FOG = "get_weather: foggy"
# What was said, in order, and the input tokens that the scripted model billed.
CALLS = {
    "spoken-tool": (
        ["What is the weather in Paris?", 'get_weather({"city":"paris"})', "get_weather: sunny", "It is sunny."],
        200,
    ),
    "spoken-with-a-pause": ([TABLE, f"You said: {TABLE}"], 100),
    "text-during-tool": ([*OSLO, "Hello.", FOG, "You said: Hello."], 300),
    "drop-during-tool": (
        [
            "My name is Ada.",
            "You said: My name is Ada.",
            *OSLO,
            FOG,
            "It is foggy.",
            "What is my name?",
            "You are Ada.",
        ],
        800,
    ),
    "server-is-full": (["Hello.", "You said: Hello."], 100),
}


def replayed(name):
    import_capture(FileStore(CAPTURES / f"{name}.jsonl"), log := MemoryStore())
    return turnlog.replay(log)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_reads_as_it_went(name):
    call = replayed(name)
    said = [line.split(None, 2)[2] for line in turnlog.to_transcript(call.history).splitlines()]
    assert (said, call.usage.input_tokens) == CALLS[name]


def test_a_response_that_speech_cancelled_ends_before_that_speech_starts():
    _, story, speech, answer = replayed("barge-in").history
    assert (story.status, speech.text, answer.text) == ("interrupted", STOP, f"You said: {STOP}")


def test_the_simulated_server_is_true_to_them():
    report = compare(CAPTURES)
    assert (report.compared, report.critical) == (6, [])
