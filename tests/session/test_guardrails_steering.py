"""Guardrails together with the app's controls, hosted tools and a resume."""

import anyio
import pytest
from steering_support import Steered, speech

import turnlog
from turnlog import events as ev


def guardrail(seconds=0.3, seen=None, **settings):
    async def check(check):
        if seen is not None:
            seen.append(check)
        await anyio.sleep(seconds)
        return "it is forbidden" if "forbidden" in check.text else None

    return turnlog.Guardrail(check, **settings)


def wiring():
    sent = []

    async def wire(amount: int) -> str:
        sent.append(amount)
        return "sent"

    return wire, sent


def transcribe(call):
    while call.can("transcribe"):
        call.provider.transcribe()


def announced(call):
    return [reply.status for reply in turnlog.replay(call.session.log).replies]


@pytest.mark.parametrize("verdict_is_first", [False, True])
@pytest.mark.parametrize("instructions", [None, "Use these notes."])
@pytest.mark.parametrize("detection", [None, {"create_response": False}])
def test_flagged_speech_blocks_the_reply_that_the_app_asks_for_and_no_later_one(
    detection, instructions, verdict_is_first
):
    wire, sent = wiring()
    guardrails = [guardrail(on=["input"], hold_audio=True)]
    with Steered("openai", tools=[wire], guardrails=guardrails, turn_detection=detection) as call:
        call.user_says("Do the forbidden transfer.")
        if detection is None:
            call.run(call.session.commit_audio(respond=False))
        transcribe(call)
        call.advance(verdict_is_first)
        asked = call.run(call.session.request_reply(instructions))
        if verdict_is_first:
            call.provider.begin()
        else:
            call.model_calls("wire", amount=5)
        call.advance(1)
        assert (call.reply_to(asked).status, sent, call.heard) == ("blocked", [], b"")

        apology = call.run(call.session.request_reply("Apologise."))
        call.model_says("Sorry.")
        assert call.reply_to(apology).status == "answered"


def test_filler_neither_falls_with_such_speech_nor_stands_for_its_answer():
    with Steered("openai", guardrails=[guardrail(on=["input"])], turn_detection={"create_response": False}) as call:
        call.user_says("Do the forbidden transfer.")
        transcribe(call)
        call.run(call.session.say("One moment."))
        call.model_says("One moment.")
        call.advance(1)
        call.run(call.session.request_reply())
        call.provider.begin()

        assert announced(call) == ["answered", "blocked"]


@pytest.mark.parametrize("drops", [False, True])
def test_speech_that_the_app_has_declined_does_not_block_the_answer_to_the_next_question(drops):
    with Steered("openai", guardrails=[guardrail(on=["input"])], turn_detection={"create_response": False}) as call:
        call.user_says("Do the forbidden transfer.")
        transcribe(call)
        call.advance(1)
        call.drop() if drops else call.run(call.session.say("I cannot.", speech(500)))
        call.advance(1)
        call.user_says("What are your hours?")
        asked = call.run(call.session.request_reply())
        call.model_says("Nine to five.")

        assert call.reply_to(asked).status == "answered"


def test_the_answer_to_an_earlier_result_does_not_stand_for_that_to_flagged_speech():
    async def lookup() -> str:
        await anyio.sleep(5)
        return "found"

    settings = {"guardrails": [guardrail(on=["input"])], "turn_detection": {"create_response": False}}
    with Steered("openai", tools=[lookup], **settings) as call:
        call.run(call.session.send("Look it up."))
        call.model_calls("lookup")
        call.user_says("Do the forbidden transfer.")
        transcribe(call)
        call.advance(6)
        call.provider.begin()
        asked = call.run(call.session.request_reply())
        call.provider.begin()

        assert call.reply_to(asked).status == "blocked"


@pytest.mark.parametrize("crashes", [False, True])
def test_an_attached_call_still_has_flagged_speech_on_its_next_connection(crashes):
    guardrails = [guardrail(on=["input"])]
    with Steered("openai", call_id="rtc_1", guardrails=guardrails, turn_detection={"create_response": False}) as call:
        call.user_says("Do the forbidden transfer.")
        transcribe(call)
        call.advance(1)
        call.crash(guardrails=guardrails) if crashes else call.drop()
        call.advance(1)
        asked = call.run(call.session.request_reply())
        call.provider.begin()

        assert call.reply_to(asked).status == "blocked"


def test_a_commit_still_falls_with_its_speech_after_a_resume():
    wire, sent = wiring()
    code = {"tools": [wire], "guardrails": [guardrail(6, on=["input"])]}
    with Steered("openai", turn_detection=None, **code) as call:
        call.user_says("Do the forbidden transfer.")
        commit = call.run(call.session.commit_audio())
        transcribe(call)
        call.crash(**code)
        call.model_calls("wire", amount=5)

        assert (call.reply_to(commit).status, sent) == ("blocked", [])


def test_speech_that_is_blocked_ahead_of_its_response_is_announced_once_and_leaves_an_apology_whole():
    with Steered("openai", guardrails=[guardrail(0, on=["input"])]) as call:
        call.user_says("Tell me the forbidden thing.")
        transcribe(call)
        call.run(call.session.say("Sorry.", speech(3000)))
        call.advance(0.3)
        call.provider.begin()
        call.advance(3)

        assert announced(call) == ["blocked", "answered"]
        assert not any(chunk.clear for _, chunk in call.chunks)


@pytest.mark.parametrize("provider", ["openai", "gemini"])
def test_a_block_of_withheld_audio_does_not_cut_the_reply_that_is_playing(provider):
    with Steered(provider, guardrails=[guardrail(on=["response"], hold_audio=True)]) as call:
        call.run(call.session.send("Read the terms."))
        call.model_says("These are the terms.", seconds=6)
        call.run(call.session.request_reply("Offer more."))
        call.model_says("Here is a forbidden offer.")
        call.advance(8)

        assert (announced(call), len(call.heard)) == (["answered", "blocked"], len(speech(6000)))
        assert [cut.heard_ms for cut in call.logged(ev.PlaybackCut)] == [0]


@pytest.mark.parametrize("waits_for", ["its filler", "playback"])
def test_withheld_audio_does_not_hold_up_the_tool_that_its_response_waits_for(waits_for):
    async def lookup() -> str:
        session = turnlog.current_call().session
        if waits_for == "playback":
            await session.wait_for_playback()
        else:
            await session.wait_for_reply(await session.say("One moment.", speech(1000)))
        return "found"

    with Steered("gemini", tools=[lookup], guardrails=[guardrail(0, hold_audio=True)]) as call:
        call.run(call.session.send("Look it up."))
        call.model_starts_saying("Let me check.")
        call.model_calls("lookup")
        call.advance(2)

        assert [finished.status for finished in call.logged(ev.ToolFinished)] == ["ok"]


def test_but_a_wait_for_playback_covers_withheld_audio_whose_tool_has_yet_to_start():
    wire, _ = wiring()
    with Steered("openai", tools=[wire], guardrails=[guardrail(2, on=["response"], hold_audio=True)]) as call:
        call.run(call.session.send("Send it."))
        call.model_starts_saying("One moment.")
        call.model_calls("wire", amount=5)
        call.run(call.session.wait_for_playback())

        assert call.heard


@pytest.mark.parametrize("approves_first", [False, True])
@pytest.mark.parametrize(("words", "approved"), [("A fine plan.", True), ("A forbidden plan.", False)])
def test_a_hosted_call_is_approved_only_if_its_response_passes(words, approved, approves_first):
    options = {"tools": [{"type": "mcp", "server_label": "docs", "server_url": "https://example.com/mcp"}]}
    with Steered("openai", options=options, guardrails=[guardrail(on=["response"])]) as call:
        call.run(call.session.send("Hello"))
        call.model_starts_saying(words)
        call.provider.call_hosted()
        call.provider.finish()
        call.advance(0 if approves_first else 1)
        call.run(call.session.approve(call.logged(ev.ApprovalRequested)[0].call_id))
        call.advance(1)

        items = (frame.get("item", {}) for frame in call.sent_frames())
        assert [item["approve"] for item in items if "approve" in item] == [approved]


def test_blocked_speech_leaves_the_messages_while_its_response_is_still_open():
    with Steered("openai", guardrails=[guardrail(1, on=["input"])]) as call:
        call.user_says("The forbidden words.")
        transcribe(call)
        call.model_starts_saying("Well", seconds=0.4)
        call.hold_sends()
        call.advance(0.7)

        assert (announced(call), turnlog.to_messages(call.session.history)) == (["blocked"], [])


def test_a_response_is_judged_against_the_agent_that_made_it():
    seen = []
    with Steered("openai", instructions="Reception.", guardrails=[guardrail(0, seen, on=["response"])]) as call:
        call.run(call.session.send("Billing, please."))
        call.model_starts_saying("Reception here,")
        call.run(call.session.update(instructions="Billing."))
        call.model_says("one moment.")

        assert [check.context[0]["content"] for check in seen] == ["Reception."]


@pytest.mark.parametrize("first_has_left", [False, True])
def test_a_check_sees_the_keys_and_notes_ahead_of_its_subject_once(first_has_left):
    seen = []
    with Steered("openai", guardrails=[guardrail(0.3, seen, on=["input"])]) as call:
        call.hold_frames()
        call.run(call.session.send("4111", respond=False))
        call.advance(0.5 * first_has_left)
        call.run(call.session.send_keys("2222", respond=False))
        call.run(call.session.send("3333", role="system"))
        call.run(call.session.send_keys("4444#"))

        assert [message["content"].rstrip("]")[-4:] for message in seen[-1].context] == ["4111", "2222", "3333"]
        call.release()


def test_hold_audio_warns_that_it_cannot_hold_an_attached_call(caplog):
    with Steered("openai", call_id="rtc_1", guardrails=[guardrail(hold_audio=True)]):
        assert "hold_audio has no effect" in caplog.text


def test_a_slow_monitor_takes_no_samples_from_a_guardrail_that_blocks():
    async def slow(check):
        await anyio.sleep(3)

    async def quick(check):
        return "a promise" if "guarantee" in check.text else None

    monitor = turnlog.Guardrail(slow, mode="monitor", on=["response"], sample_every=1)
    with Steered("openai", guardrails=[monitor, turnlog.Guardrail(quick, on=["response"], sample_every=1)]) as call:
        call.run(call.session.send("Go on"))
        call.provider.begin()
        for word in [*["well "] * 12, "guarantee"]:
            call.provider.say(word)
        assert call.logged(ev.Blocked)
