import subprocess
import sys
from decimal import Decimal

import genai_prices
import pytest
from autopilot_support import call as simulated_call
from autopilot_support import virtual
from msgspec import structs
from session.open_call import hold_open
from steering_support import Steered
from written_call import WrittenCall, spoken_bill

import turnlog
from turnlog import Usage
from turnlog.core.log import events as ev
from turnlog.core.log.values import Setup
from turnlog.cost import cost
from turnlog.projections.spans import Response, only
from turnlog.projections.timeline import Timeline
from turnlog.simulation import Call, ScriptedCall
from turnlog.simulation.findings import script as do
from turnlog.stores import MemoryStore

# Field case F14: of 400 text and 600 audio tokens, 300 and 500 are cached.
MOSTLY_CACHED = Usage(
    input_tokens=1000,
    input_text_tokens=400,
    input_audio_tokens=600,
    cached_tokens=800,
    cached_text_tokens=300,
    cached_audio_tokens=500,
    responses=1,
)


def per_million(dollars):
    return Decimal(str(dollars)) / 1_000_000


def priced(call, **options):
    return cost(turnlog.replay(call.end().log), **options)


def one_reply(model, usage, **setup):
    call = WrittenCall(model, **setup)
    call.model_says(call.user_says("Hello"), "Hi there", usage=usage)
    return call


def test_cached_tokens_are_part_of_the_input_and_not_an_addition_to_it():
    price = priced(one_reply("openai:gpt-realtime", MOSTLY_CACHED))
    assert price.total == per_million(100 * 4 + 100 * 32 + 300 * 0.4 + 500 * 0.4)
    assert str(price) == "$0.0039"


def test_audio_and_image_tokens_have_their_own_rates():
    usage = spoken_bill(100, 200) + Usage(input_tokens=50, input_image_tokens=50)
    price = priced(one_reply("openai:gpt-realtime", usage))
    assert price.total == per_million(400 * 4 + 100 * 32 + 50 * 5 + 20 * 16 + 200 * 64)


def test_thoughts_are_added_to_the_output_but_reasoning_is_in_it_already():
    thinking = Usage(output_tokens=100, output_audio_tokens=100, thought_tokens=40, responses=1)
    assert priced(one_reply("gemini:gemini-3.8-live", thinking)).total == per_million(100 * 12 + 40 * 4.5)
    reasoning = Usage(output_tokens=100, reasoning_tokens=40, responses=1)
    assert priced(one_reply("openai:gpt-realtime-2.1", reasoning)).total == per_million(100 * 24)


def test_shares_follow_a_failover():
    call, usage = WrittenCall("openai:gpt-realtime"), Usage(input_tokens=1000, responses=1)
    first = call.model_says(call.user_types("One"), "Yes", usage=usage)
    call.drop()
    call.add(ev.SessionConfigured(Setup(model="gemini:gemini-3.8-live")), ev.ConnectionOpened())
    second = call.model_says(call.user_types("Two"), "Yes", usage=usage)
    price = priced(call)

    dear, cheap = per_million(4000), per_million(750)
    assert {id: share.total for id, share in price.by_response.items()} == {first: dear, second: cheap}
    assert [share.total for share in price.by_model.values()] == [dear, cheap]
    assert price.total == dear + cheap


def test_a_replay_is_priced_as_far_as_it_goes():
    call = one_reply("openai:gpt-realtime", MOSTLY_CACHED)
    halfway = call.ledger.log.length - 1
    call.model_says(call.user_says("Again"), "Hi", usage=MOSTLY_CACHED)
    assert 2 * cost(turnlog.replay(call.log, at=halfway)).total == priced(call).total


@pytest.mark.parametrize(("started_at", "per_hour"), [(1_780_000_000, "3"), (1_798_000_000, "4.8")])
def test_xai_is_priced_by_time_and_by_message_at_the_rates_of_the_day(started_at, per_hour):
    call = WrittenCall("xai:grok-voice-latest", started_at)
    call.model_says(call.user_types("Hello"), "Hi", usage=Usage(input_tokens=9, billed_seconds=36, responses=1))
    assert priced(call).total == Decimal(per_hour) / 100 + Decimal("0.004")


def test_gpt_live_is_priced_by_time_and_its_backend_by_tokens():
    call = one_reply("gpt-live:gpt-live-1", None)
    call.add(ev.UsageReported(Usage(input_tokens=1000, responses=1), "resp_9", "openai:gpt-4o"))
    assert cost(turnlog.replay(call.log)).total is None  # no seconds have been reported yet
    call.add(ev.UsageReported(Usage(billed_seconds=60)))
    shares = {model: share.total for model, share in priced(call).by_model.items()}
    assert shares == {"openai:gpt-4o": per_million(2500), "gpt-live:gpt-live-1": Decimal("0.05")}


def test_the_seconds_before_a_drop_are_unknown():
    call = WrittenCall("gpt-live:gpt-live-1")
    call.add(60, ev.UsageReported(Usage(billed_seconds=60)), 10)
    call.drop()
    assert str(priced(call)) == "at least $0.0500"


@pytest.mark.parametrize(
    ("transcription", "usage", "expected"),
    [
        (True, Usage(transcription_seconds=60), Decimal("0.017")),
        ("whisper-1", Usage(transcription_seconds=60), Decimal("0.006")),
        ("gpt-4o-transcribe", Usage(transcription_input_tokens=100, transcription_output_tokens=10), per_million(700)),
        ("gpt-4o-transcribe", Usage(transcription_seconds=60), None),
        ("whisper-1", Usage(transcription_input_tokens=100), None),
        ("not-listed", Usage(transcription_seconds=60), None),
    ],
)
def test_transcription_is_priced_as_its_own_model(transcription, usage, expected):
    call = WrittenCall(transcription=transcription)
    call.add(ev.UsageReported(usage))
    price = priced(call)
    assert price.total == expected
    assert list(price.by_model) == [f"openai:{'gpt-realtime-whisper' if transcription is True else transcription}"]


@pytest.mark.parametrize(
    ("model", "usage", "reason"),
    [
        ("openai:not-listed", MOSTLY_CACHED, "not in the price list"),
        ("voice-live:gpt-realtime", MOSTLY_CACHED, "not in the price list"),
        ("openai:gpt-realtime", Usage(billed_seconds=5), "billed seconds"),
        ("openai:gpt-4o", spoken_bill(10, 10), "audio tokens"),
        ("xai:grok-voice-latest", MOSTLY_CACHED, "time that the provider did not report"),
        ("openai:gpt-realtime", structs.replace(MOSTLY_CACHED, cached_audio_tokens=0), "text or audio"),
        ("openai:gpt-realtime", Usage(input_tokens=5, input_audio_tokens=9), "do not fit"),
        ("openai:gpt-realtime", None, "bill never came"),
    ],
)
def test_what_cannot_be_priced_is_unknown_and_not_zero(model, usage, reason):
    price = priced(one_reply(model, usage))
    (unknown,) = price.unknown
    assert unknown.startswith(model) and reason in unknown
    assert (price.total, str(price)) == (None, "unknown")
    assert [share.total for share in price.by_response.values()] == [None]


def test_a_response_lost_with_its_connection_leaves_a_lower_bound():
    call = one_reply("openai:gpt-realtime", MOSTLY_CACHED)
    lost = call.model_begins(call.user_says("More"), "Well")
    call.drop()
    price = priced(call)
    assert (price.total, price.by_response[lost].total, str(price)) == (None, None, "at least $0.0039")


def test_a_deployment_can_be_priced_as_its_model():
    price = priced(one_reply("azure:front-desk", MOSTLY_CACHED), priced_as={"azure:front-desk": "azure:gpt-realtime"})
    assert price.by_model["azure:front-desk"].total == per_million(3920)


def test_a_path_is_refused_with_the_way_out():
    with pytest.raises(turnlog.UsageError, match=r"turnlog\.replay"):
        cost("call.jsonl")


@pytest.mark.parametrize(("extra", "package"), [("cost", "genai_prices"), ("otel", "opentelemetry")])
def test_a_missing_extra_names_its_install_command(extra, package):
    code = f"import sys; sys.modules['{package}'] = None; import turnlog.{extra}"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60).stderr
    assert "ConfigError" in error and f"pip install 'turnlog[{extra}]'" in error


@virtual
async def test_a_live_session_is_priced_so_far():
    async with simulated_call("openai") as session:
        assert cost(session).total == 0
        await session.send("Hello")
        reply = await session.wait_for_reply()
        assert cost(session).by_response[reply.response_ids[0]].total == cost(session).total > 0


def talk(call, turns=1):
    for _ in range(turns):
        call.do(call.session.send, "Hello")
        call.advance(3)


def begin(call, *arguments, **settings):
    call.autopilot()
    hold_open(call, *arguments, **settings)


@pytest.mark.parametrize("provider", ["openai", "azure", "xai", "gemini", "gpt-live"])
def test_the_running_cost_is_that_of_the_log_at_every_step(provider):
    with ScriptedCall(provider) as call:
        begin(call)

        @call.always
        def agrees():
            assert cost(call.session) == cost(turnlog.replay(call.session.log))

        talk(call)
        call.do(call.session.send, "Tell me a long story")
        call.advance(0.5)
        call.drop()
        call.finish()
        assert cost(call.session).by_model


def test_a_look_reads_no_log_and_prices_no_bill_again(monkeypatch):
    looked_up, real = [], genai_prices.calc_price
    monkeypatch.setattr(genai_prices, "calc_price", lambda *given, **more: looked_up.append(1) or real(*given, **more))
    monkeypatch.setattr(MemoryStore, "read", None)
    with ScriptedCall("openai") as call:
        begin(call, limits=turnlog.Limits(dollars=100))
        talk(call)
        for turns in range(2, 12):
            looked_up.clear()
            talk(call)
            assert len(looked_up) == 1
            assert (len(cost(call.session).by_response), len(looked_up)) == (turns, 1)


@pytest.mark.parametrize("provider", ["openai", "gemini"])
@pytest.mark.parametrize("number", [Decimal, float])
def test_the_call_ends_at_the_first_bill_past_its_dollars(provider, number):
    with ScriptedCall(provider) as call:
        begin(call)
        talk(call, 2)
        two_turns = cost(call.session).known
    with ScriptedCall(provider) as call:
        begin(call, limits=turnlog.Limits(dollars=number(two_turns)))
        talk(call, 2)
        assert not call.ended
        talk(call)
        with pytest.raises(turnlog.LimitError, match=r"cost \$0\.\d+, past its limit of \$0\.\d+"):
            call.result()


def test_what_an_earlier_process_spent_counts():
    with ScriptedCall("openai") as call:
        begin(call)
        talk(call)
        call.do(call.session.suspend)
        log, spent = call.session.log, cost(call.session).known
    with ScriptedCall("openai") as call:
        begin(call, turnlog.resume, log, limits=turnlog.Limits(dollars=spent / 2))
        with pytest.raises(turnlog.LimitError):
            call.result()
        assert (cost(call.session).known, call.sent_frames()) == (spent, [])


def test_an_aside_counts():
    with ScriptedCall("openai") as call:
        begin(call, limits=turnlog.Limits(dollars=0.001))
        bill = ev.UsageReported(MOSTLY_CACHED, "aside_1", "openai:gpt-realtime", aside=True)
        call.do(call.session._runtime.record, bill)
        with pytest.raises(turnlog.LimitError, match=r"cost \$0\.00392,"):
            call.result()


def test_a_model_with_no_price_is_not_limited_and_the_logger_says_so_once(caplog):
    with ScriptedCall("azure:front-desk") as call:
        begin(call, limits=turnlog.Limits(dollars=1e-9))
        talk(call, 2)
        assert not call.ended
    assert caplog.text.count("azure:front-desk is not in the price list") == 1


def test_a_limit_in_dollars_needs_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "genai_prices", None)
    monkeypatch.delitem(sys.modules, "turnlog._runtime.prices")
    with ScriptedCall("openai") as call:
        begin(call, limits=turnlog.Limits(dollars=1))
        with pytest.raises(turnlog.ConfigError, match=r"turnlog\[cost\]"):
            call.result()


@pytest.mark.parametrize("provider", ["openai:gpt-realtime", "gemini:gemini-3.1-flash-live-preview"])
def test_a_response_that_the_calls_end_cut_off_before_its_bill_is_unknown(provider):
    with Steered(provider) as call:
        call.run(call.session.send("Hello"))
        call.model_says("Hi")
        assert cost(call.session).total
        call.run(call.session.send("Go on"))
        call.model_starts_saying("Well")
        call.run(call.session.close())

        assert cost(call.session).total is None


@pytest.mark.parametrize(("seconds", "is_whole"), [(5, True), (120, False)])
def test_so_is_a_long_stretch_after_the_last_report_of_seconds(seconds, is_whole):
    with Steered("xai") as call:
        call.user_says("Hello")
        call.model_says("Hi")
        call.advance(seconds)
        call.run(call.session.close())

        assert (cost(call.session).total is not None) == is_whole


def test_what_the_old_model_does_while_a_handoff_waits_is_its_own():
    with Call(["openai:gpt-realtime", "gemini"], steers=True) as call:
        call.send()
        call.provider.begin()
        call.steer.hand_off()
        call.send_audio()
        do.play(call, "user_starts user_stops begin say finish")
        while call.server.can("transcribe"):
            call.provider.transcribe()

        assert {model.partition(":")[0] for model in cost(call.session).by_model} == {"openai"}
        timeline = Timeline()
        for record in turnlog.replay(call.session.log).records():
            timeline.add(record)
        assert [span.setup.model for span in only(Response, timeline.finish())] == ["openai:gpt-realtime"] * 2


def test_an_asides_question_pays_the_fee_for_a_message():
    with Steered("xai") as call:
        call.autopilot()
        call.run(call.session.aside("Is anybody there?"))
        price = cost(call.session)

        assert price.known - sum(share.known for share in price.by_response.values()) == Decimal("0.004")


@pytest.mark.parametrize("leave", ["close", "suspend"])
def test_gemini_has_not_billed_a_reply_that_is_still_playing(leave):
    with Steered("gemini") as call:
        call.run(call.session.send("Hello"))
        call.model_says("Hi")
        call.run(call.session.send("Go on"))
        call.provider.begin()
        call.provider.say("Well", 12_000)
        call.provider.finish()
        call.run(getattr(call.session, leave)())

        assert cost(call.session).total is None


def test_nor_gpt_live_the_backends_work_that_is_under_way():
    with Steered("gpt-live", {"finishes_on_close": False}) as call:
        call.run(call.session.send("Hello"))
        call.model_says("Hi")
        call.advance(5)
        call.run(call.session.send("Go on"))
        call.provider.backend_begin()
        call.run(call.session.close())

        assert cost(call.session).unknown == ("gpt-live:gpt-live-1: a response whose bill never came",)


@pytest.mark.parametrize("leave", ["close", "crash", "cancel"])
def test_an_aside_that_is_cut_short_has_an_unknown_cost(leave):
    with Steered("openai") as call:
        asking = call.begin(call.session.aside("Is anybody there?"))
        call.advance(1)
        if leave == "cancel":
            asking.cancel()
            call.advance(1)
        else:
            call.crash() if leave == "crash" else call.run(call.session.close())

        assert cost(call.session).total is None and "bill never came" in str(cost(call.session).unknown)
