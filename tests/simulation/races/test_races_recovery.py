"""Drops, freezes, outages and crashes, as exploration shrank them. `Call` checks every invariant at each step."""

import pytest
from field_support import logged, reconnect_while_the_second_word_plays, seeded_replies

import turnlog
from turnlog import events as ev
from turnlog._capture.importing import import_capture
from turnlog.simulation import Call
from turnlog.simulation.findings import script as do
from turnlog.stores import MemoryStore


def spoken(call):
    return [entry.text for entry in call.session.history if entry.kind == "user" and entry.spoken]


def times_of(call, kind):
    return [round(record.at) for record in call.app.records if isinstance(record.event, kind)]


def test_a_commit_that_a_crash_settles_does_not_hold_up_the_next():
    with Call("xai", turn_detection=None) as call:
        call.send_audio()
        call.commit_audio()
        call.outage(3)
        call.crash()
        call.advance(5)
        commit, _ = do.push_to_talk(call)
    assert commit.reply.status == "answered"


def test_words_that_a_second_connection_did_not_hear_reach_a_third_that_resumes():
    with Call("vertex:gemini-live-2.5-flash") as call:
        call.send()
        call.send_audio()
        do.play(call, "user_starts transcribe")
        call.drop()
        do.play(call, "begin say_last finish complete_turn refuse_at_random")
    assert spoken(call)[0] in [fact.text for fact in call.truth.conversations[-1] if hasattr(fact, "text")]


def test_they_reach_a_standby_too():
    with Call("gemini:gemini-3.1-flash-live-preview") as call:
        call.send()
        call.send_audio()
        call.update()
        do.play(call, "user_starts transcribe refuse_at_random")
        call.update()
        do.play(call, "begin call")
    assert spoken(call)[0] in [fact.text for fact in call.truth.conversations[-1] if hasattr(fact, "text")]


def test_a_message_stays_behind_words_that_are_being_heard_again():
    with Call("gemini:gemini-4-live") as call:
        call.send_audio()
        do.play(call, "user_starts transcribe")
        call.drop()
        asked = call.send()
        call.commit_audio()
    assert [item.text for item in call.truth.items if item.connection] == [*spoken(call), asked.text]


def test_a_result_that_is_sent_again_stays_ahead_of_a_later_message():
    with Call("gemini:gemini-3.8-live", turn_detection=None) as call:
        call.send()
        do.play(call, "begin call_several")
        call.tool_returns(0)
        call.send_audio()
        asked = call.send()
        call.freeze()
    assert asked.reply.status == "answered"


def test_a_move_does_not_wait_for_the_goodbye_of_a_frozen_link():
    with Call("gpt-live") as call:
        call.advance(0.7)
        do.play(call, "user_starts user_stops begin say")
        call.update(tools=True)
        call.provider.finish()
        call.freeze()
        call.advance(3.9)
        assert call.session.state == "connected" and call.world.losses


def test_no_reply_is_asked_for_ahead_of_words_that_are_being_heard_again():
    with Call("openai") as call:
        call.send_audio()
        do.play(call, "user_starts transcribe_early")
        call.send()
        call.drop()
        call.advance(3.5)
    assert [entry.kind for entry in call.session.history][:3] == ["user", "user", "assistant"]
    assert len(call.truth.responses) == 1


def test_a_commit_on_a_frozen_link_is_not_said_to_be_empty():
    with Call("openai", turn_detection=None, reconnect=False) as call:
        call.send_audio()
        call.freeze()
        commit = call.commit_audio()
    assert (commit.reply.status, commit.reply.error.code) == ("lost", "link_frozen")


def test_a_reply_that_has_said_nothing_does_not_keep_the_rest_of_a_sentence_from_being_sent_again():
    with Call("xai") as call:
        call.send_audio()
        do.play(call, "user_starts transcribe begin_early")
        call.send_audio()
        call.drop()
    assert [record.event.ms for record in call.app.records if record.event.type == "speech.resent"] == [400]


def test_speech_ends_by_its_pause_also_while_the_call_is_closing():
    with Call("gpt-live") as call:
        call.send_audio()
        do.play(call, "user_starts user_stops begin say finish")
        call.freeze()
        call.close()
        call.provider.speak_unprompted()
        call.advance(2.5)
        call.drop(1001, after_frames=True)
    assert len([entry for entry in call.session.history if entry.kind == "assistant"]) == 2


def test_an_empty_commit_lets_no_note_overtake_a_result_that_is_sent_again():
    variants = {"gemini": {"every_turn_completes": True, "context_interrupts": True, "barge_in_spares_calls": True}}
    with Call("gemini:gemini-3.1-flash-live-preview", variants=variants, turn_detection=None) as call:
        call.send_audio()
        call.send()
        do.play(call, "begin call")
        call.tool_returns()
        call.hold_frames()
        call.send("A note", respond=False)
        call.provider.expire()
        call.deliver_frame()
        call.commit_audio()
        for _ in range(3):
            call.deliver_frame()
        call.commit_audio()
    assert [item.text for item in call.truth.items if item.kind == "text"][-1] == "A note"


def test_a_half_transcribed_turn_keeps_its_place_ahead_of_a_message():
    with Call("xai") as call:
        call.send_audio()
        call.provider.user_starts()
        call.send("Typed")
        call.provider.transcribe()
        call.send_audio()
        call.provider.user_stops()
        call.drop(1001, after_frames=True)
    assert [entry.spoken for entry in call.session.history if entry.kind == "user"] == [True, False]


def test_speech_that_a_freeze_cut_is_in_history_once_though_the_standby_goes_unused():
    with Call(["azure:gpt-realtime", "openai:gpt-realtime-2.1"]) as call:
        call.drop()
        call.drop(1001, after_frames=True)
        call.advance(2.5)
        call.send_audio()
        call.commit_audio()
        call.freeze()
    assert len(spoken(call)) == 1


def test_a_provider_is_found_within_three_seconds_of_its_return_though_its_fallbacks_dials_hang_too():
    with Call(["openai:gpt-realtime-2.1", "gpt-live:gpt-live-1"]) as call:
        call.outage(9, hanging=True)
        call.advance(2.5)
        call.outage(9, hanging=True)
    assert 9 <= times_of(call, ev.ConnectionOpened)[-1] <= 12


def test_an_error_about_the_sessions_end_does_not_refuse_the_question():
    with Call("azure-gpt-live:gpt-live-1", variants={"gpt-live": {"azure": True, "finishes_on_close": False}}) as call:
        question = call.send()
        call.hold_frames()
        call.provider.expire()
        call.deliver_frame()
        call.freeze()
    assert question.reply.status == "answered"


def test_a_transcript_that_may_be_an_earlier_turns_confirms_no_send():
    with Call("gemini:gemini-3.8-live", turn_detection=None) as call:
        call.send()
        call.send()
        call.send_audio()
        call.commit_audio()
        call.drop()
        call.hold_frames()
        call.commit_audio()
        call.provider.transcribe()
        call.send_audio()
        call.provider.begin()
        call.provider.call_several()
        call.provider.transcribe()
        call.send()
        call.send()
        call.provider.refuse_at_random()
        call.commit_audio()
    assert [entry.status for entry in call.session.history if getattr(entry, "text", "") == "t16x"] == ["unconfirmed"]


def test_a_reply_that_was_seeded_with_one_result_of_three_is_not_the_rounds_answer():
    with Call("vertex:gemini-live-2.5-flash", turn_detection=None, mic_batch_ms=300) as call:
        call.send()
        do.play(call, "begin call_several")
        call.tool_returns(2)
        call.send()
        do.play(call, "begin say_last")
        call.send_audio()
        call.tool_returns(1)
        call.provider.expire()
        call.tool_returns(0)
        call.send_audio()
        call.send()
        call.freeze()
    assert call.app.inputs[0].reply.text == "w30x"


def test_misheard_words_that_are_retold_keep_the_place_where_they_were_spoken():
    with Call(["xai:grok-voice-latest", "vertex:gemini-live-2.5-flash"]) as call:
        call.send_audio()
        call.send()
        do.play(call, "user_starts mishear")
        call.fail_over()
    assert [entry.kind for entry in call.session.history if getattr(entry, "text", "")] == ["user"] * 2 + [
        "assistant"
    ] * 2


def test_a_turn_that_goes_on_after_a_clear_cuts_xais_premature_reply():
    with Call(["gpt-live:gpt-live-1", "xai:grok-voice-latest"]) as call:
        call.send_audio()
        call.fail_over()
        do.play(call, "user_starts user_stops begin user_goes_on begin_early")
        call.clear_audio()
        call.provider.user_goes_on()
        call.interrupt()
    assert not logged(call, ev.ProviderComplained)


def test_early_words_of_a_turn_keep_their_place_when_they_are_retold():
    with Call(["voice-live:gpt-realtime", "gemini:gemini-2.5-flash-native-audio-latest"]) as call:
        call.send()
        call.send_audio()
        do.play(call, "user_starts transcribe_early")
        call.fail_over()
        call.advance(4)
    assert [entry.kind for entry in call.session.history if getattr(entry, "text", "")] == ["user"] * 2 + [
        "assistant"
    ] * 2


def test_a_turn_that_was_answered_is_not_sent_again_for_want_of_a_transcript():
    with Call("xai:grok-voice-latest") as call:
        call.send_audio()
        do.play(call, "user_starts begin_early")
        call.send_audio()
        do.play(call, "user_stops say finish expire")
    assert not logged(call, ev.SpeechResent)


def test_words_that_are_retold_after_a_clear_stay_ahead_of_a_message_that_a_commit_follows():
    with Call("xai", turn_detection=None) as call:
        call.send_audio()
        call.hold_frames()
        do.play(call, "notice_speech transcribe")
        call.drop(1001, after_frames=True)
        call.clear_audio()
        call.send()
        call.commit_audio()
    roles = {queued.id: getattr(queued.content, "role", None) for queued in logged(call, ev.InputQueued)}
    assert [roles[sent.id] for sent in logged(call, ev.InputSent) if roles[sent.id]] == ["transcribed", "user"]


def test_a_reply_is_inferred_if_it_goes_on_from_lost_work_that_was_only_guessed_to_be_for_it():
    with Call(["azure-gpt-live:gpt-live-1", "xai"], variants={"gpt-live": {"azure": True}}) as call:
        call.send_audio()
        do.play(call, "user_starts user_stops")
        call.advance(4)
        call.hold_sends()
        question = call.send()
        do.play(call, "delegate call")
        call.fail_over()
    assert question.reply.inferred


def test_a_second_frame_that_may_have_crossed_a_text_does_not_clear_the_doubt():
    with Call("vertex:gemini-live-2.5-flash", transcription=False) as call:
        call.request_reply()
        call.provider.go_away()
        call.send_audio()
        call.provider.begin()
        call.hold_frames()
        do.play(call, "call user_starts user_stops")
        call.send("Typed")
        do.play(call, "begin say_last")
    assert [opened.resumed for opened in logged(call, ev.ConnectionOpened)] == [False, False]
    assert "Typed" in [getattr(fact, "text", "") for fact in call.truth.conversations[-1]]


def test_a_refusal_that_names_no_item_is_settled_at_once_if_only_one_is_in_flight():
    with Call("xai") as call:
        call.provider.refuse_next_item()
        sent = call.send(respond=False)
        assert [event.id for event in logged(call, ev.InputRejected)] == [sent.id]


def test_a_commit_whose_audio_was_sent_twice_does_not_go_a_third_time_without_it():
    with Call("vertex:gemini-live-2.5-flash", turn_detection=None) as call:
        call.send_audio()
        committed = call.commit_audio()
        call.drop()
        call.hold_frames()
        call.send_audio()
        call.drop()
        call.advance(1)
    assert [resent.commit_ids for resent in logged(call, ev.SpeechResent)] == [(committed.id,), ()]
    assert committed.reply.status == "lost"


def test_an_import_knows_a_text_that_was_sent_again_behind_a_refused_one():
    with Call("xai", record="frames") as call:
        call.hold_frames()
        call.provider.refuse_next_item()
        first, second = call.send(), call.send()
        call.deliver_frame()
        call.crash()
        call.drop()
    import_capture(MemoryStore(call.session.log.read()), store := MemoryStore())
    told = [entry.text for entry in turnlog.replay(store).history if entry.kind == "user"]
    assert sorted(told) == sorted([first.text, second.text])


def test_a_handshake_that_freezes_after_a_slow_dial_gets_the_time_of_a_slow_one():
    with Call("openai") as call:
        call.outage(9, hanging=True)
        call.crash()
        call.hold_frames()
        call.drop()
        call.freeze()
        question = call.send()
    assert question.reply.status == "answered"
    assert times_of(call, ev.ConnectionOpened) == [0, 14, 24]


def test_a_converters_last_samples_go_ahead_of_each_clear():
    with Call("openai", audio_format=turnlog.AudioFormat("pcm16", 16000)) as call:
        for _ in range(2):
            call.send_audio()
            call.clear_audio()
    assert len(call.world.sounds) == 4


def test_a_call_that_a_crash_cut_off_at_its_last_fragment_does_not_run():
    with Call("azure", record="frames") as call:
        question = call.send()
        call.provider.begin()
        call.hold_frames()
        call.provider.call()
        for _ in range(4):
            call.deliver_frame()
        call.crash()
    assert question.reply.status == "answered"
    assert not call.app.runs


def test_a_cut_that_the_app_moves_during_a_handshake_is_too_late_for_its_seed():
    with Call("azure", output="text") as call:
        call.send()
        call.provider.begin()
        call.provider.say()
        call.hold_frames()
        call.provider.say()
        call.interrupt(130)
        call.drop(1001, after_frames=True)
        call.interrupt(played_chars=5)
    assert [cut.heard_chars for cut in logged(call, ev.PlaybackCut)] == [2, 5]


@pytest.mark.parametrize("moves", ["", "user_stops"])
def test_speech_that_went_on_after_its_early_reply_was_interrupted_is_sent_again(moves):
    with Call("xai") as call:
        call.send_audio()
        do.play(call, "user_starts begin_early")
        call.interrupt()
        call.send(respond=False)
        call.send_audio()
        do.play(call, moves)
        call.drop()
    assert [event.turn_ids for event in logged(call, ev.SpeechResent)] == [("turn_1_1",)]


def test_a_cut_that_the_app_moves_after_it_was_seeded_stays_where_it_was_on_that_connection():
    with Call("openai", output="text") as call:
        call.send()
        call.fail_next_send()
        do.play(call, "begin call say say")
        call.drop()
        call.advance(0.2)
        call.interrupt(played_chars=2)
        call.advance(0.1)
        call.interrupt(played_chars=5)
    assert [cut.heard_chars for cut in logged(call, ev.PlaybackCut)] == [2, 5]


def test_two_pushed_turns_stay_two_if_the_call_ends_while_they_are_sent_again():
    with Call("azure", turn_detection=None, limits=turnlog.Limits(responses=2), steers=True) as call:
        call.steer.say()
        call.send_audio()
        call.commit_audio()
        call.provider.begin()
        call.provider.say()
        call.send_audio()
        call.provider.finish()
        call.provider.begin()
        call.steer.instruct()
        call.commit_audio()
        call.provider.expire()
    assert [entry.kind for entry in call.session.history].count("user") == 2


def test_the_wait_between_dials_stays_short_when_slow_failures_outlast_the_patience():
    with Call(["azure:gpt-realtime", "openai:gpt-realtime-2.1"], steers=True) as call:
        call.send()
        call.steer.instruct()
        for seconds in (35, 12, 35):
            call.advance(seconds)
    assert len(call.world.providers) > 1


def test_a_commit_behind_a_message_that_is_to_be_sent_again_does_not_hold_the_microphone_back():
    with Call("openai") as call:
        call.send_audio()
        do.play(call, "user_starts transcribe_early")
        call.freeze()
        asked = call.send(image=True)
        call.commit_audio()
        call.fail_next_send()
        call.send_audio()
    assert asked.reply.status == "answered"


@pytest.mark.parametrize("provider", ["openai", "xai"])
def test_a_reply_that_is_cut_after_it_was_seeded_is_replaced_by_what_was_heard(provider):
    with Call(provider) as call:
        call.send()
        reconnect_while_the_second_word_plays(call)
        call.send_audio()
        call.provider.user_starts()
        call.settle()
        kept = seeded_replies(call)
    assert kept == ["first"]


def test_many_moves_in_quick_succession_do_not_leave_the_caller_without_a_model_for_long():
    with Call("vertex:gemini-live-2.5-flash") as call:
        for _ in range(5):
            call.update(tools=True)
        call.fail_next_dial()
        call.update(tools=True)
    openings = [record.at for record in call.app.records if isinstance(record.event, ev.ConnectionOpened)]
    assert len(openings) == 7
    assert openings[-1] < 3


def test_the_next_dial_follows_promptly_on_failures_that_each_came_between_two_steps():
    with Call("openai") as call:
        call.advance(2.5)
        call.fail_next_dial()
        call.provider.expire()
        for _ in range(3):
            call.fail_next_dial()
            call.advance(0.7)
    assert times_of(call, ev.ConnectionOpened) == [0, 6]


def test_text_that_a_drop_broke_off_is_cut_where_the_app_stopped_speaking_it():
    with Call("openai", output="text") as call:
        call.send()
        call.provider.begin()
        call.provider.say("Your balance is")
        call.drop()
        call.interrupt(played_chars=4)
    assert [entry.heard_text for entry in call.session.history if entry.kind == "cut"] == ["Your"]


def test_a_commit_whose_words_came_late_is_asked_for_again_after_a_drop():
    with Call("openai") as call:
        call.send_audio()
        commit = call.commit_audio()
        call.advance(12)
        do.play(call, "transcribe expire")
    assert commit.reply.status == "answered"


@pytest.mark.parametrize("end_of_turn", ["the app's commit", "voice detection's stop"])
def test_a_frozen_link_is_not_taken_for_a_provider_that_ignores_the_end_of_a_turn(end_of_turn):
    by_app = end_of_turn == "the app's commit"
    with Call("openai", **{"turn_detection": None} if by_app else {}) as call:
        call.fail_next_dial(5)
        call.send_audio()
        if not by_app:
            call.provider.user_starts()
            call.hold_frames()
            call.provider.user_stops()
            call.deliver_frame()
        call.freeze()
        if by_app:
            call.commit_audio()
        wait = call.wait()
        call.advance(6)
        assert not wait.done
    assert [record for record in call.app.records if record.event.type == "speech.resent"]


def test_a_commit_that_a_good_link_ignores_is_refused_in_time_with_no_watch_for_freezes():
    with Call("xai", turn_detection=None, reconnect=False) as call:
        call.send_audio(200, loud=False)
        commit = call.commit_audio()
        call.advance(5.5)
        assert commit.reply.status == "refused"


@pytest.mark.parametrize("provider", ["openai", "gpt-live"])
def test_an_import_knows_a_message_again_though_it_was_shortened(provider):
    with Call(provider, record="frames", variants={"gpt-live": {"item_cap": (10, 32768)}}) as call:
        call.send_pages()
        call.send_pages()
        call.send()
        call.heal()
        call.drop()
    import_capture(MemoryStore(call.session.log.read()), store := MemoryStore())
    texts = [[e.text[:9] for e in state.history if e.kind == "user"] for state in (turnlog.replay(store), call.session)]
    assert texts[0] == texts[1]


@pytest.mark.parametrize("first_reply", ["is still being spoken", "was talked over"])
def test_a_random_refusal_does_not_end_a_call_on_which_gemini_has_spoken(first_reply):
    with Call("gemini") as call:
        call.send()
        do.play(call, "begin say")
        if first_reply == "was talked over":
            call.send()
        call.provider.refuse_at_random(1007)
    assert call.app.error is None
    assert call.app.inputs[-1].reply.status == "answered"


def test_a_question_that_a_seed_has_no_room_for_is_not_said_to_be_answered():
    with Call("gpt-live") as call:
        questions = [call.send_pages() for _ in range(4)]
        call.drop()
    assert (questions[0].reply.status, questions[0].reply.error.code) == ("refused", "no_room")
    assert questions[-1].reply.status == "answered"


def test_pushed_speech_that_a_seed_has_no_room_for_is_not_said_to_be_answered():
    with Call("gemini:gemini-3.8-live", turn_detection=None) as call:
        call.send_audio()
        committed = call.commit_audio()
        for _ in range(13):
            call.send_pages()
    assert (committed.reply.status, committed.reply.error.code) == ("refused", "no_room")


def test_speech_that_a_second_drop_finds_still_waiting_is_not_sent_a_third_time():
    with Call("gpt-live") as call:
        call.freeze()
        for _ in range(6):
            call.send_audio(500)
            call.advance(0.45)
        for _ in range(3):
            call.drop()
            call.advance(0.6)
        assert len(times_of(call, ev.SpeechResent)) == 1


@pytest.mark.parametrize(("model", "count"), [("vertex:gemini-live-2.5-flash", 5), ("gemini:gemini-3.1-flash", 17)])
def test_a_call_that_has_outgrown_geminis_context_survives_a_drop(model, count):
    with Call(model) as call:
        for _ in range(count):
            call.send_pages()
            call.heal()
        question = call.send()
        call.drop()
    assert question.reply.status == "answered"
    assert len(times_of(call, ev.ConnectionOpened)) == 2


def test_a_commit_that_is_refused_does_not_put_off_the_end_of_geminis_silence():
    with Call("gemini", turn_detection=None) as call:
        call.send(respond=False)
        call.advance(4)
        call.commit_audio()
        call.advance(12)
        assert times_of(call, ev.InputJoined) == [10]


def test_a_seed_that_no_provider_got_costs_no_question():
    with Call(["gpt-live", "xai"]) as call:
        questions = [call.send_pages() for _ in range(4)]
        call.fail_over()
    assert [question.reply.status for question in questions] == ["answered"] * 4


def test_dials_with_a_trimmed_seed_do_not_put_off_the_reply_timeout():
    with Call("openai", reply_timeout=5) as call:
        question = call.send_pages()
        call.outage(9)
        call.advance(5.1)
        assert question.reply.status == "timed_out" and not times_of(call, ev.SeedTrimmed)


def test_speech_with_no_words_yet_is_sent_again_though_the_app_has_sent_a_message_behind_it():
    with Call("openai", turn_detection={"type": "server_vad", "create_response": False}) as call:
        call.send_audio()
        do.play(call, "user_starts user_stops")
        call.send()
        call.drop()
        assert times_of(call, ev.SpeechResent) == [0]


def test_a_commit_whose_speech_xai_reports_at_the_last_moment_is_not_refused():
    with Call("xai", turn_detection=None) as call:
        call.send_audio()
        commit = call.commit_audio()
        call.advance(4.9)
        call.hold_frames()
        call.server.proceed()
        call.deliver_frame()
        call.advance(0.7)
    assert commit.reply.status == "answered"


def test_an_answer_that_comes_just_as_patience_runs_out_finds_its_wait_over():
    with Call("gemini") as call:
        question = call.send()
        call.advance(10)
    assert question.reply.status == "silent"


def test_speech_is_sent_again_though_a_response_to_something_else_made_a_call():
    with Call("openai", turn_detection={"type": "server_vad", "interrupt_response": False}) as call:
        call.send()
        call.provider.begin()
        do.start_talking(call)
        call.provider.call()
        call.drop()
        call.advance(0.5)
        assert logged(call, ev.SpeechResent)


def test_a_transcript_that_keeps_coming_is_not_given_up():
    with Call("openai") as call:
        call.send_audio()
        call.provider.user_starts(words := "s1x s2x s3x")
        call.provider.user_stops()
        do.answer(call)
        while do.can(call, "transcribe"):
            call.advance(6)
            call.provider.transcribe()
    assert [(end.status, end.text) for end in logged(call, ev.TranscriptEnded)] == [("final", words)]


def test_the_wait_for_a_goodbye_on_a_quiet_link_counts_from_its_last_sign_of_life():
    with Call("gpt-live", steers=True, variants={"gpt-live": {"idle_frames": False}}) as call:
        call.freeze()
        call.advance(2)
        call.steer.change_voice()
        call.advance(1.5)
        assert times_of(call, ev.ConnectionDropped) == [3]


def test_pushed_speech_whose_commit_was_given_up_is_not_sent_again_with_nothing_to_end_it():
    with Call(["vertex", "xai"], turn_detection=None, steers=True) as call:
        call.fail_next_dial()
        call.request_reply()
        call.send_audio()
        call.provider.crash()
        direction = call.steer.instruct()
        call.send_audio()
        call.fail_next_dial()
        call.commit_audio()
        call.advance(35)
    assert len(logged(call, ev.SpeechResent)) == 1 and direction.reply.status in ("answered", "silent")


def test_a_turn_is_refused_with_the_message_that_retells_it():
    with Call("xai") as call:
        call.send_audio()
        do.play(call, "user_starts transcribe expire refuse_next_item")
    assert call.app.replies[0].status == "refused"


@pytest.mark.parametrize(("pause", "answers"), [(0.3, 2), (1.5, 1)])
def test_gpt_live_is_not_asked_again_if_it_had_paused_after_its_answer_when_the_link_dropped(pause, answers):
    with Call("gpt-live", variants={"gpt-live": {"sentences": True}}) as call:
        asked = call.send()
        do.play(call, "backend_begin backend_finish begin say finish")
        call.advance(pause)
        call.drop()
    assert len([response for response in call.truth.responses if response.words]) == answers
    assert asked.reply.status == "answered"


def test_results_behind_one_that_gpt_live_has_no_room_for_take_their_place_on_the_next_connection():
    with Call("gpt-live", variants={"gpt-live": {"item_cap": (10, 32768)}}) as call:
        call.send()
        do.play(call, "backend_begin call call backend_finish")
        call.hold_frames()
        call.tool_returns_pages(1)
        call.tool_returns(0)
        call.provider.call_in_further_response()
    results = [entry.call_id for entry in call.session.history if entry.kind == "tool_result"]
    first, second, third = call.judge.made
    assert results == [second, first, third]


def test_a_model_that_was_left_for_an_overload_takes_over_when_the_fallback_is_down():
    with Call(["openai", "gemini"]) as call:
        call.provider.stay_overloaded(4)
        call.send()
        call.advance(0.1)
        call.heal()
        assert call.world.providers == ["openai", "gemini"]
        call.outage(100)
        call.advance(5)
        assert call.world.providers[-1] == "openai"


def test_speech_that_a_congested_connection_never_took_is_still_awaited_after_its_drop():
    with Call("xai", turn_detection=None) as call:
        call.send_audio()
        call.send()
        call.commit_audio()
        do.play(call, "take_commit transcribe")
        call.congest()
        call.drop()
        call.congest()
        call.release()
        call.drop()
    assert [status for text, status in do.turns(call) if text.startswith("s")] == ["complete"]


def test_a_turn_whose_commit_the_next_model_refuses_is_continued_with_the_one_behind_it():
    with Call(["gemini", "openai"], turn_detection=None) as call:
        call.send_audio(40, loud=False)
        call.commit_audio()
        call.send_audio()
        call.commit_audio()
        call.fail_over()
    assert [status for _, status in do.turns(call)] == ["complete"]


def test_a_commit_is_refused_with_the_seed_of_its_words():
    with Call("openai") as call:
        call.send_audio()
        commit = call.commit_audio()
        do.play(call, "transcribe fail_transcript")
        call.hold_frames()
        call.drop()
        call.provider.refuse_next_item()
    assert commit.reply.status == "refused"


def test_a_call_that_is_made_twice_is_told_from_its_twin_in_a_seed_that_renames_both():
    with Call(["vertex:gemini-live-2.5-flash", "voice-live:gpt-realtime"]) as call:
        call.send()
        do.play(call, "begin say call")
        call.send_audio()
        do.play(call, "user_starts transcribe user_stops begin call_again")
        call.send()
        call.fail_over()
    assert [entry.status for entry in call.session.history if entry.kind == "tool_result"] == ["cancelled", "ok"]


def test_a_reply_to_speech_that_is_being_sent_again_is_not_given_up_by_an_interrupt():
    with Call("vertex:gemini-live-2.5-flash", turn_detection=None) as call:
        call.send_audio()
        call.commit_audio()
        call.provider.begin()
        call.fail_next_dial()
        call.provider.say()
        call.provider.overload()
        call.interrupt()
    assert call.app.inputs[-1].reply.status == "answered"


def test_an_import_knows_the_end_of_a_turn_that_a_timeout_parted_when_a_seed_retells_it():
    with Call("gemini:gemini-2.5-flash-native-audio-latest", record="frames", reply_timeout=11) as call:
        call.send_audio(40, loud=False)
        call.send()
        call.provider.user_starts()
        call.advance(12)
        call.provider.transcribe()
        call.send()
        call.advance(12)
        call.provider.transcribe()
        call.provider.refuse_at_random()
    assert len([entry for entry in call.session.history if getattr(entry, "spoken", False)]) == 2


def test_a_commit_that_a_crashed_process_still_had_queued_is_no_turn():
    with Call("gemini:gemini-4-live", turn_detection=None) as call:
        call.send_audio()
        do.play(call, "notice_speech transcribe")
        call.hold_sends()
        call.drop(1001, after_frames=True)
        call.commit_audio()
        call.send()
        call.send_audio()
        last = call.commit_audio()
        call.deliver_send()
        call.crash()
    assert last.reply.status == "refused"


def test_a_fallback_that_was_never_reached_has_longer_for_its_second_dial():
    with Call(["gpt-live", "openai"]) as call:
        call.congest()
        call.drop(1001, after_frames=True)
        call.drop(1001, after_frames=True)
        call.outage(9, hanging=True)
        call.fail_next_dial()
        call.fail_next_dial()
        call.release()
        call.advance(4)
        assert call.session.state == "reconnecting"


def test_a_text_behind_one_that_gpt_live_had_no_room_for_is_unconfirmed_if_the_call_ends():
    with Call("gpt-live", variants={"gpt-live": {"item_cap": (10, 32768)}}, reconnect=False) as call:
        call.hold_frames()
        call.send_pages()
        call.send()
        call.advance(0.7)
        call.provider.user_starts()
    assert call.session.history[-1].status == "unconfirmed"


def test_a_tools_answer_waits_for_the_release_across_a_drop():
    with Call("openai", turn_detection=None) as call:
        call.send()
        do.play(call, "begin call finish")
        call.interrupt()
        call.advance(0.1)
        call.send_audio()
        call.advance(0.1)
        call.drop()
        call.tool_returns()
    assert len(call.truth.responses) > 1


def test_a_commit_whose_speech_the_backlog_lost_is_refused():
    with Call("openai:gpt-realtime-2.1", turn_detection=None) as call:
        call.congest()
        call.provider.expire()
        call.send_audio()
        call.commit_audio()
        call.send_audio(7000)
        call.send_audio(7000)
    assert call.app.inputs[0].reply.status == "refused"
