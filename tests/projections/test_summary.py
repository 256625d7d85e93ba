import pytest
from support import ROOT
from written_call import WrittenCall, book_a_table

import turnlog
from turnlog.core.log import events as ev
from turnlog.projections.silences import Silences
from turnlog.projections.summary import ToolRun, Turn, condensed, summarise


def folded(records):
    call = Silences()
    for record in records:
        call.add(record)
    return summarise(call), call.done, call.projections.history.entries


def test_a_call_in_figures():
    call = book_a_table(WrittenCall())
    call.add(ev.ConnectionDropped("rollover"), 0.5, ev.ConnectionOpened())
    call.user_types("One more thing")
    call.add(7, ev.UnknownEvent("later"))
    summary, *_ = folded(turnlog.replay(call.log).records())
    assert (summary.outcome, summary.drops, summary.outage_seconds) == ("open", 1, 1.9)
    assert (summary.longest_silence, summary.silence_stage, summary.silence_ended) == (7, "provider", "open")
    assert summary.turns[0] == Turn("item_1", "speech", 1.0, "answered", 2.4, 2.4)
    assert (summary.turns[-1].status, summary.turns[-1].silence, summary.turns[-1].latency) == ("open", 7, None)
    assert summary.tools[0] == ToolRun("call_3", "find_tables", 3.9, "ok", 1.4)
    assert not summary.cost_is_whole  # nothing has priced it


def test_condensing_keeps_texts_apart():
    call = WrittenCall(output="text")
    call.add(ev.SpeechStarted("a", True), *(step for n in "123" for step in (ev.TranscriptRevised("a", n), 1)))
    call.add(ev.SpeechJoined("a"), ev.TranscriptEnded("a", "final"), ev.ResponseStarted("r", ("a",)))
    for channel, part in [("reasoning", 0), ("text", 0), ("text", 1)]:
        call.add(*(step for word in "xyz" for step in (1, ev.TextGenerated("r", word, part, channel))))
    call.add(4, ev.ResponseEnded("r", "interrupted", ("a",)))
    records = list(turnlog.replay(call.log).records())
    assert len(condensed(records)) == len(records) - 4 and folded(condensed(records)) == folded(records)


@pytest.mark.parametrize("log", sorted((ROOT / "tests/logs").glob("*/*.jsonl")), ids=lambda log: log.name)
def test_condensing_changes_no_figure(log):
    records = list(turnlog.replay(log).records())
    assert folded(condensed(records)) == folded(records)
