import pytest
from written_call import WrittenCall

import turnlog
from turnlog.core.log import events as ev
from turnlog.core.log.values import Commit, Problem
from turnlog.projections import spans as sp
from turnlog.projections.debts import Debts
from turnlog.projections.retelling import retell
from turnlog.projections.state import Projections
from turnlog.projections.timeline import Timeline
from turnlog.simulation import Call
from turnlog.simulation.findings import script as do


def folded(call):
    timeline, projections = Timeline(), Projections()
    debts = Debts(projections.obligations)
    for record in turnlog.replay(call.log).records():
        projections.apply(record)
        timeline.add(record)
        debts.add(record)
    return timeline, debts


def times(spans):
    return [(span.start, span.end, span.status) for span in spans]


def test_a_span_is_handed_over_when_it_ends_and_the_rest_when_the_log_does():
    call = WrittenCall()
    call.model_says(call.user_types("One"), "Uno", after=1)
    call.model_begins(call.user_types("Two"), after=2)
    timeline, debts = folded(call)
    assert times(sp.only(sp.Response, timeline.done)) == [(0.8, 1.4, "completed")]
    assert times(sp.only(sp.Response, timeline.finish())) == [(0.8, 1.4, "completed"), (2.4, 2.4, "open")]
    assert times(debts.all) == [(0.3, 1.4, "answered"), (1.4, 2.4, "open")]


def test_audio_waits_behind_earlier_audio_and_ends_at_a_cut():
    call = WrittenCall()
    call.model_says(call.user_types("One"), "a b c d e f g h i j", after=0)
    second = call.model_begins(asked := call.user_types("Two"), "k l m n", after=0)
    call.model_ends(second, asked)
    call.add(1.9, ev.PlaybackCut(second, 300, 1200))
    first, cut = sp.only(sp.Playback, folded(call)[0].finish())
    assert times([first, cut, cut.unheard]) == [(0.3, 3.3, ""), (3.3, 3.6, "cut"), (3.6, 4.5, "unheard")]


def test_a_call_has_its_approval_and_each_of_its_runs():
    call = WrittenCall()
    response = call.model_begins(call.user_types("Pay"), after=0)
    call.add(ev.CallAssembled(response, "c", "pay", {}), ev.ApprovalRequested("c", "pay", {}), 2, ev.ToolStarted("c"))
    call.add(1, ev.ToolStarted("c"), 0.5, ev.ToolFinished("c", "pay", "ok", None))
    [paid] = sp.only(sp.Call, folded(call)[0].done)
    assert [(step.id, step.seconds) for step in paid.steps] == [("approval", 2), ("run", 1), ("run", 0.5)]


def test_one_outage_covers_its_failed_dials():
    call = WrittenCall()
    call.add(1, ev.ConnectionDropped("closed"), 1, ev.ConnectionDropped("dial_failed"), 2, ev.ConnectionOpened())
    spans = folded(call)[0].finish()
    assert [(outage.id, outage.seconds) for outage in sp.only(sp.Outage, spans)] == [("closed", 3)]
    assert [span.status for span in sp.only(sp.Connection, spans)] == ["connecting", "", "down", "down", "open"]


def test_a_turn_whose_words_trail_its_answer_is_speech_ahead_of_that_answer():
    with Call("vertex:gemini-live-2.5-flash") as call:
        call.send_audio()
        call.advance(1)
        do.play(call, "user_starts user_stops begin say")
        call.advance(0.5)
    timeline, _ = folded(call.session)
    assert times(sp.only(sp.Speech, timeline.finish())) == [(1, 1, "")]
    steps = [step.name for step in retell(turnlog.replay(call.session.log).records())]
    assert [name for name in steps if name.endswith("_says")] == ["user_says", "model_says"]


def test_a_call_that_fails_in_an_outage_hands_over_the_outage_and_the_failure():
    call = WrittenCall()
    call.drop()
    call.add(2)
    timeline, _ = folded(call.end(Problem("gone")))
    assert times(sp.only(sp.Outage, timeline.done)) == [(0.3, 2.3, "open")]
    assert [span.status for span in sp.only(sp.Connection, timeline.done)] == ["connecting", "", "down", "failed"]


def test_a_run_that_is_repeated_after_a_crash_ends_with_its_process():
    call = WrittenCall()
    response = call.model_begins(asked := call.user_types("Look"), after=0)
    call.add(ev.CallAssembled(response, "c", "look", {}))
    call.model_ends(response, asked)
    call.add(ev.ToolStarted("c"), 1, ev.UnknownEvent("last"), 9, ev.SessionConfigured(call.setup))
    call.add(ev.ConnectionDropped("crash"), ev.ToolStarted("c"), 2, ev.ToolFinished("c", "look", "ok", 1))
    [tool] = sp.only(sp.Call, folded(call)[0].done)
    assert times(tool.runs) == [(0.3, 1.3, "crash"), (10.3, 12.3, "ok")]


def spans_after(kind, *steps):
    (call := WrittenCall()).add(*steps)
    return sp.only(kind, folded(call)[0].finish())


def test_what_the_log_ends_in_is_open_until_its_last_record():
    steps = [
        ev.SpeechStarted("t"),
        ev.ResponseStarted("r"),
        ev.CallAssembled("r", "c", "f", {}),
        1,
        ev.ToolStarted("c"),
    ]
    assert times(spans_after(sp.Speech, *steps)) == times(spans_after(sp.Call, *steps)) == [(0.3, 1.3, "open")]


def test_speech_with_no_end_and_no_words_lasts_until_it_is_given_up():
    assert times(spans_after(sp.Speech, ev.SpeechStarted("t"), 2, ev.TranscriptEnded("t", "given_up"))) == [
        (0.3, 2.3, "")
    ]


def test_a_capture_that_begins_after_its_handshake_has_a_connection_that_works():
    timeline = Timeline()
    for seq, event in enumerate([ev.SessionConfigured(WrittenCall().setup), ev.ResponseStarted("r")]):
        timeline.add(turnlog.Record(seq, 0, event))
    assert timeline.connection.works


def test_audio_that_the_provider_starts_again_is_one_playback():
    assert len(spans_after(sp.Playback, ev.ResponseStarted("r"), ev.AudioBegan("r"), 1, ev.AudioBegan("r"))) == 1


@pytest.mark.parametrize("ends_first", [True, False])
def test_the_wait_for_held_audio_ends_at_its_release(ends_first):
    call = WrittenCall()
    call.add(ev.ResponseStarted("r", (call.user_types("Hi"),)), 1, ev.AudioBegan("r", held=True), 1)
    last = [ev.ResponseEnded("r", "completed"), ev.Released("r")]
    call.add(*(last if ends_first else last[::-1]))
    assert times(sp.only(sp.Wait, folded(call)[0].finish())) == [(0.3, 2.3, "")]


@pytest.mark.parametrize("ends_first", [True, False])
@pytest.mark.parametrize("loss", [ev.PlaybackCut("r", 0, 0), ev.ConnectionDropped("suspended")])
def test_held_audio_that_is_never_played_leaves_the_wait_to_what_follows(loss, ends_first):
    call = WrittenCall()
    call.add(ev.ResponseStarted("r", (call.user_types("Hi"),)), ev.AudioBegan("r", held=True), 1)
    last = [ev.ResponseEnded("r", "completed"), loss]
    call.add(*(last if ends_first else last[::-1]))
    call.model_says("r", "Hello", after=1)
    assert times(sp.only(sp.Wait, folded(call)[0].finish())) == [(0.3, 2.3, "")]


def test_a_handover_stops_only_the_audio_that_was_playing():
    call = WrittenCall()
    for text in ("a", "a b c d e f g h i j"):
        call.model_says(call.user_types("Go"), text, after=0)
    call.add(ev.ConnectionDropped("suspended"))
    assert times(sp.only(sp.Playback, folded(call)[0].finish())) == [(0.3, 0.6, ""), (0.6, 1.4, "stopped")]


def test_a_run_that_the_resuming_process_began_is_not_ended_by_the_crash():
    call = WrittenCall()
    call.add(ev.ResponseStarted("r"), ev.CallAssembled("r", "c", "f", {}), 5, ev.SessionConfigured(call.setup))
    call.add(ev.ToolStarted("c"), ev.ConnectionDropped("crash"), 1, ev.ToolFinished("c", "f", "ok", 1))
    [made] = sp.only(sp.Call, folded(call)[0].done)
    assert times(made.runs) == [(5.3, 6.3, "ok")]


def test_a_commit_ends_its_turns_speech_and_takes_over_its_wait():
    call = WrittenCall()
    call.add(ev.SpeechStarted("t"), ev.TranscriptExtended("t", "Hi"), 1)
    call.add(ev.InputJoined(commit := call.ledger.queue(Commit(), True), turn_id="t"), 1)
    call.add(ev.ResponseStarted("r", (commit, "t")), ev.AudioBegan("r"))
    spans = folded(call)[0].finish()
    assert times(sp.only(sp.Speech, spans)) == [(0.3, 1.3, "")]
    assert times(sp.only(sp.Wait, spans)) == [(1.3, 2.3, "")]


def test_a_turn_that_was_abandoned_waits_for_nothing():
    spoken = [ev.SpeechStarted("t"), ev.SpeechStopped("t"), ev.SpeechAbandoned("t")]
    assert spans_after(sp.Wait, *spoken, ev.ResponseStarted("r", ("t",)), ev.AudioBegan("r")) == []


def test_a_drop_soon_after_an_update_is_no_crash():
    [outage] = spans_after(sp.Outage, 1, ev.SessionConfigured(WrittenCall().setup), 1, ev.ConnectionDropped("closed"))
    assert outage.start == 2.3
