import pytest

import turnlog
from turnlog import entries as en
from turnlog.core.log.values import Message, PastCall, Problem, ToolOutput
from turnlog.projections.exports import from_history

PROBLEM = Problem("rude", "it swore")
HISTORY = [
    en.ContextEntry("a", 0, "Be kind"),
    en.UserEntry("b", 1, "Hel", "incomplete", spoken=True),
    en.TranscriptEntry("b", 2, "Hello"),
    en.KeysEntry("c", 3, "12#"),
    en.AssistantEntry(
        "d",
        4,
        "completed",
        (
            en.ReasoningPart("Hm"),
            en.TextPart("One two"),
            en.BackendTextPart("Notes"),
            en.ToolCall("e", "find", {"key": 1}),
            en.RejectedCallPart(None, None, PROBLEM),
        ),
    ),
    en.CutEntry("d", 5, 500, "One"),
    en.ToolResultEntry("e", 6, "find", "error", "No"),
    en.UserEntry("f", 7, "Darn", "unconfirmed"),
    en.BlockedEntry("f", 8, PROBLEM),
    en.AssistantEntry("g", 9, "lost", (), audio_ms=100),
    en.SummaryEntry("h", 61, "They met", 2),
]


def test_the_kinds_of_entries_and_parts():
    assert " ".join(dict.fromkeys(entry.kind for entry in HISTORY)) == (
        "context user transcript keys assistant cut tool_result blocked summary"
    )
    assert [part.kind for part in HISTORY[4].parts] == [
        "reasoning",
        "text",
        "backend_text",
        "tool_call",
        "rejected_call",
    ]


def test_the_transcript_of_each_kind():
    assert turnlog.to_transcript(HISTORY).splitlines() == [
        "  0:00.0  context    Be kind",
        "  0:01.0  user       Hello",
        "  0:03.0  keys       12#",
        "  0:04.0  assistant  One [cut at 0.5 s, unheard: two]",
        "  0:04.0  backend    Notes",
        '  0:04.0  call       find({"key":1})',
        "  0:04.0  call       unnamed [rude: it swore]",
        "  0:06.0  result     find: No [error]",
        "  0:07.0  user       Darn [unconfirmed]",
        "  0:08.0  guardrail  blocked f: rude: it swore",
        "  0:09.0  assistant  (speech without a transcript) [lost]",
        "  1:01.0  summary    They met",
    ]


def calling(arguments):
    return {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": arguments}}]}


def test_history_takes_parts_and_a_call_with_no_result():
    given = [{"role": "developer", "content": [{"text": "A"}, {"text": "B"}]}, calling("{}")]
    assert from_history(given) == [
        Message("context", "A\nB"),
        PastCall("c", "f", {}),
        ToolOutput("c", "f", "unknown", "(no result)"),
    ]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (HISTORY[0], "not a mix"),
        ({"role": "narrator", "content": "Hi"}, r"history\[1\].*unknown role 'narrator'"),
        ({"role": "tool", "tool_call_id": "c", "content": "1"}, "no earlier message makes the call 'c'"),
        (calling("[1]"), "the arguments of 'c' are not a JSON object"),
    ],
)
def test_bad_history_is_refused_with_its_cause(given, cause):
    with pytest.raises(turnlog.ConfigError, match=cause):
        from_history([{"role": "user", "content": "Hi"}, given])
