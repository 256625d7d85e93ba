"""What the caller hears, and when, after each kind of fault."""

import base64

import anyio
import pytest
from steering_support import Steered, everywhere, speech

import turnlog
from turnlog import events as ev
from turnlog._transport.network import Network
from turnlog.core.adapter import Expiring
from turnlog.simulation.providers import PROVIDERS

SILENCE = bytes(4800)  # 100 ms


def answered_after(call, text="Hello"):
    """Seconds from a typed question to the first sound."""
    began, heard = call.now, len(call.chunks)
    call.autopilot()
    call.run(call.session.send(text))
    assert call._pass_time_until(lambda: len(call.chunks) > heard, 90)
    return call.now - began


def drops(call):
    return [event.error.code if event.error else event.reason for event in call.logged(ev.ConnectionDropped)]


def stream(call, *pieces):
    for piece in pieces:
        call.run(call.session.send_audio(piece))
        call.advance(len(piece) / 48_000)


def audio_by_connection(call):
    """What each connection of an OpenAI call was sent."""
    connections = []
    for frame in call.sent_frames():
        if frame["type"] == "session.update" and "audio" in frame["session"]:
            connections.append(b"")
        elif frame["type"] == "input_audio_buffer.append":
            connections[-1] += base64.b64decode(frame["audio"])
    return connections


@everywhere
@pytest.mark.parametrize("quiet", [0, 0.9, 2])
def test_a_frozen_link_is_answered_within_five_seconds(provider, quiet):
    with Steered(provider) as call:
        call.advance(3)
        call.freeze()
        call.advance(quiet)

        assert answered_after(call) < 4
        assert drops(call) == ["link_frozen"] and call.transcript()[0] == "user: Hello"


@everywhere
def test_a_long_think_with_slow_pongs_is_no_fault(provider):
    with Steered(provider) as call:
        call.world.withholds_pongs = True
        call.drop()
        call.run(call.session.send("Think hard"))
        call.advance(9 if provider == "gemini" else 30)

        assert drops(call) == ["close_1006"] and call.world.standbys == 0


def test_a_link_that_comes_back_while_a_standby_is_open_is_kept():
    with Steered("openai") as call:
        call.freeze()
        call._pass_time_until(lambda: call.world.standby)
        call.world.pipe.frozen_at = None
        call.advance(10)

        assert (drops(call), call.world.standbys, call.world.standby) == ([], 1, None)


def test_a_worker_that_was_busy_does_not_blame_the_link():
    with Steered("openai") as call:
        for _ in range(5):
            call.world.loop._now += 20
            call.advance(0.1)

        assert (drops(call), call.world.standbys) == ([], 0)


def test_a_provider_that_forbids_a_second_connection_gets_none():
    with Steered("openai", profile={"two_connections": False}) as call:
        call.freeze()

        assert answered_after(call) < 10 and call.world.standbys == 0
        with pytest.raises(turnlog.UnsupportedError):
            call.run(call.session.aside("Well?"))


def test_with_no_redials_a_frozen_link_ends_the_call_in_the_end():
    with pytest.raises(ExceptionGroup) as raised, Steered("openai", reconnect=False) as call:
        call.freeze()
        call.advance(44)
        assert call.session.state == "connected"
        call.result(within=10)
    assert raised.group_contains(turnlog.ConnectionLostError, match="link_frozen")


@everywhere
@pytest.mark.parametrize("hanging", [False, True])
@pytest.mark.parametrize("seconds", [20, 21.3, 40])
def test_an_outage_is_waited_out_and_answered_within_three_seconds_of_its_end(provider, seconds, hanging):
    with Steered(provider) as call:
        call.outage(seconds, hanging=hanging)

        assert seconds < answered_after(call) < seconds + 3


@pytest.mark.parametrize(("reconnect", "lasts"), [(True, 60), (turnlog.Reconnect(attempts=2), 0.25)])
def test_the_patience_ends(reconnect, lasts):
    with Steered("openai", reconnect=reconnect) as call:
        call.outage(1000)
        with pytest.raises(ExceptionGroup) as raised:
            call.result()

        assert raised.group_contains(turnlog.ConnectionLostError) and lasts <= call.now < lasts + 2


def test_a_first_dial_fails_as_fast_as_ever():
    async def handler():
        async with turnlog.connect("openai:gpt-realtime-2.1"):
            pass

    with turnlog.simulation.ScriptedCall() as call:
        call.fail_next_dial(100)
        call.start(handler())
        with pytest.raises(turnlog.ConnectionLostError):
            call.result(within=8)


class WithFallback(Steered):
    MODEL = (PROVIDERS["openai"].model, PROVIDERS["xai"].model)


@pytest.mark.parametrize("hanging", [False, True])
def test_a_fallback_answers_within_three_seconds_and_the_first_model_stays_on_behind_it(hanging):
    with WithFallback("openai") as call:
        call.outage(30, hanging=hanging)
        assert answered_after(call) < 3 and call.session.model.startswith("xai")
        call.advance(30)
        call.outage(30, hanging=hanging)
        assert answered_after(call) < 3 and call.session.model.startswith("openai")


@pytest.mark.parametrize("hanging", [False, True])
def test_so_does_one_at_the_first_dial(hanging):
    async def handler():
        async with turnlog.connect(WithFallback.MODEL) as session:
            return session.model

    with turnlog.simulation.ScriptedCall() as call:
        call.world.down["openai"] = hanging
        call.start(handler())
        assert call.result(within=2.2).startswith("xai")


@everywhere
def test_a_sentence_that_a_drop_cuts_is_sent_again_and_is_one_turn(provider):
    with Steered(provider) as call:
        stream(call, speech(300))
        call.provider.user_starts("I would like")
        call._try("transcribe")
        stream(call, speech(300))
        waiting = call.begin(call.session.wait_for_reply())
        call.drop()
        call.advance(0.5)
        [resent] = call.logged(ev.SpeechResent)
        call.user_says("I would like a table")
        call.model_says("For how many?")

        assert resent.ms == 600 and waiting.result().text == "For how many?"
        assert call.transcript() == ["user: I would like a table", "assistant: For how many?"]


def test_only_what_follows_the_last_transcript_is_sent_again_and_only_once():
    first, second = speech(200), speech(400)
    with Steered("openai") as call:
        call.user_says("Hello")
        call.model_says("Hi.")
        stream(call, *[SILENCE] * 20, second)
        call.provider.user_starts()
        call.drop()
        call.drop()
        call.advance(1)
        sent = audio_by_connection(call)

        assert sent == [first + SILENCE * 20 + second, sent[1], b""]
        assert sent[1].lstrip(b"\0") == second.lstrip(b"\0") and len(sent[1]) <= len(SILENCE * 5 + second)


def test_speech_that_a_tool_was_called_for_is_not_sent_again():
    async def book() -> str:
        runs.append(await anyio.sleep(1))
        return "done"

    runs = []
    with Steered("openai", tools=[book]) as call:
        stream(call, speech(300))
        for move in ("user_starts", "user_stops", "begin"):
            getattr(call.provider, move)()
        call.provider.call([("book", {})])
        call.drop()
        call.model_says("Booked.")

        assert audio_by_connection(call)[1] == b"" and len(runs) == 1


@pytest.mark.parametrize("provider", ["openai", "xai", "gemini"])
def test_with_push_to_talk_the_commit_is_sent_again_behind_its_audio(provider):
    with Steered(provider, turn_detection=None) as call:
        stream(call, speech(2000), speech(2000))
        commit = call.run(call.session.commit_audio())
        call.drop()
        call.model_says("Noted.")

        assert call.logged(ev.SpeechResent)[0].ms == 4000 and call.reply_to(commit).text == "Noted."
        assert [entry.kind for entry in call.session.history] == ["user", "assistant"]


def test_speech_is_sent_again_also_if_it_is_the_app_that_will_ask_for_the_reply():
    with Steered("openai", turn_detection={"create_response": False}) as call:
        stream(call, speech(300))
        call.provider.user_starts()
        call.provider.user_stops()
        call.drop()
        call.user_says("A table, please")

        assert call.logged(ev.SpeechResent)[0].ms == 300 and call.transcript() == ["user: A table, please"]


def test_and_so_is_speech_that_was_committed_with_no_reply():
    with Steered("openai", turn_detection=None) as call:
        stream(call, speech(300))
        call.run(call.session.commit_audio(respond=False))
        call.drop()
        call.autopilot()
        call.advance(15)

        assert call.logged(ev.SpeechResent)[0].ms == 300 and not call.logged(ev.ResponseStarted)
        assert [(entry.kind, entry.status) for entry in call.session.history] == [("user", "complete")]


def test_no_more_is_kept_than_the_setting_says():
    with Steered("openai", reconnect=turnlog.Reconnect(resend=2)) as call:
        stream(call, speech(100))
        call.provider.user_starts()
        stream(call, *[speech(100)] * 50)
        call.drop()

        assert call.logged(ev.SpeechResent)[0].ms == 2000


def test_a_question_at_the_start_of_an_outage_is_not_pushed_out_by_the_silence_after_it():
    with Steered("openai") as call:
        call.outage(20)
        stream(call, speech(1000), *[SILENCE] * 220)
        heard = audio_by_connection(call)[1]

        assert heard.startswith(speech(1000)) and len(heard) < 48_000 * 6


@everywhere
def test_a_rollover_has_the_next_connection_before_it_leaves(provider):
    with Steered(provider, {"lifetime": 40}) as call:
        if provider == "xai":  # which does not announce it
            call.session._engine.connection.rollover.plan(Expiring(40), 0)
        call.user_says("Hello")
        call.model_says("Hi.")
        states = set()
        call.always(lambda: states.add(call.session.state))
        call.advance(45)

        assert (call.world.standbys, drops(call), states) == (1, ["rollover"], {"connected"})
        assert answered_after(call) < 1


def test_no_audio_is_lost_or_doubled_over_it():
    pieces = [bytes([number % 250, 0x20]) * 2400 for number in range(400)]
    with Steered("openai", {"lifetime": 40}) as call:
        stream(call, *pieces)
        sent = audio_by_connection(call)

        assert len(sent) == 2 and b"".join(sent) == b"".join(pieces)


def test_a_standby_that_cannot_be_dialled_costs_the_call_nothing():
    with Steered("openai", {"lifetime": 100}) as call:
        call.advance(74)
        call.fail_next_dial(2)
        call.advance(9)
        assert drops(call) == []
        call.advance(5)
        assert drops(call) == ["rollover"]


def test_an_overloaded_backend_is_asked_again():
    with Steered("gpt-live") as call:
        asked = call.run(call.session.send("Hello"))
        call.provider.backend_begin()
        call.provider.backend_hit_rate_limit()
        call.model_says("Hi.")

        assert call.reply_to(asked).status == "answered"


@pytest.mark.parametrize("provider", ["openai", "azure", "xai", "gemini:gemini-2.5-flash-native-audio-latest"])
@pytest.mark.parametrize("said", ["", "We open at nine."])
def test_a_question_behind_a_response_that_never_ends_is_answered_within_ten_seconds(provider, said):
    with Steered(provider) as call:
        first = call.run(call.session.send("When?"))
        call.model_starts_saying(said) if said else call.provider.begin()
        call.advance(1)
        began, second = call.now, call.run(call.session.send("And Sundays?"))
        assert call._pass_time_until(lambda: drops(call), 8)
        call.model_says("Closed.")

        assert call.now - began < 9 and call.reply_to(second).text == "Closed."
        assert call.reply_to(first).text == (said or "Closed.")


def test_a_herd_of_redials_is_spread_out_and_one_alone_is_not(monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 1000.0)
    network = Network()
    first, *herd = [network.spread() for _ in range(500)]

    assert first == pytest.approx(0, abs=1e-6) and max(herd) <= 1
    assert all(sum(tenth / 10 <= wait < (tenth + 1) / 10 for wait in herd) < 120 for tenth in range(10))
