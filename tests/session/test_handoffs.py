"""Changing the voice, turn detection and the model in mid-call; asides; and compaction."""

import itertools

import anyio
import pytest
from steering_support import Steered, everywhere, speech
from support import PROVIDERS

import turnlog
from turnlog import events as ev
from turnlog.simulation.providers import PROVIDERS as SIMULATED
from turnlog.simulation.world.world import World


@pytest.fixture(autouse=True)
def models_as_named(monkeypatch, request):
    """A scripted call would put its own provider in place of the one that a handoff names."""
    if "second" in request.fixturenames:
        real = Steered.await_connection

        def connected(call, *arguments):
            real(call, *arguments)
            call.world.models_for = lambda asked: World.models_for(call.world, asked)

        monkeypatch.setattr(Steered, "await_connection", connected)


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(PROVIDERS, 2)))
def test_a_handoff_in_a_tool_keeps_history_and_the_new_agent_answers_the_result(first, second):
    async def refund() -> str:
        return "done"

    async def transfer() -> str:
        model = SIMULATED[second].model
        await turnlog.current_call().session.update(instructions="You are billing.", tools=[refund], model=model)
        return "transferred"

    with Steered(first, tools=[transfer]) as call:
        call.user_says("About my bill")
        call.model_calls("transfer")
        call.advance(2.5)
        assert (call.world.providers, call.session.model) == ([first, second], SIMULATED[second].model)
        call.model_says("Billing here.")

        assert call.transcript() == [
            "user: About my bill",
            "call: transfer({})",
            "result: transfer: transferred",
            "assistant: Billing here.",
        ]
        assert (call.server.instructions, [*call.server.tools]) == ("You are billing.", ["refund"])
        assert "About my bill" in call.context()
        assert all(entry.status == "completed" for entry in call.session.history if entry.kind == "assistant")


@pytest.mark.parametrize("second", ["gemini"])
def test_a_tool_runs_on_through_a_handoff_and_each_model_has_its_own_bills(second):
    runs = []

    async def slow() -> str:
        runs.append(await anyio.sleep(5))
        return "late"

    with Steered("openai", tools=[slow]) as call:
        call.user_says("Look it up")
        call.provider.begin()
        call.run(call.session.update(model=SIMULATED[second].model))
        call.model_calls("slow")
        call.model_says("Found it.")

        assert len(runs) == 1 and call.world.providers == ["openai", second]
        assert [used.responses for used in call.session.usage.by_model.values()] == [1, 1]


@pytest.mark.parametrize("second", ["xai"])
def test_a_handoff_to_a_model_that_refuses_falls_back(second):
    with Steered("openai") as call:
        call.world.unavailable.add(second)
        call.run(call.session.update(model=SIMULATED[second].model))
        call.user_says("Hello?")
        call.model_says("Still here.")

        assert call.session.model.startswith("openai:")


@everywhere
def test_a_new_voice_waits_for_the_pause_and_survives_a_crash(provider):
    voice = "Kore" if provider == "gemini" else "cedar"
    with Steered(provider) as call:
        call.user_says("Hello")
        call.model_starts_saying("Hi")
        call.run(call.session.update(voice=voice))
        assert len(call.world.providers) == 1
        call.model_says("there.")
        call.advance(1)
        assert len(call.world.providers) == 2
        call.crash()

        assert sum(f"'{voice}'" in str(frame) for frame in call.sent_frames()) == 2
        assert call.transcript() == ["user: Hello", "assistant: Hi there."]


def test_turn_detection_changes_in_place_where_it_can():
    with Steered("openai", turn_detection={"interrupt_response": False}) as call:
        call.run(call.session.update(turn_detection={"silence_duration_ms": 900}))
        detection = call.server.settings.detection
        assert (detection["silence_duration_ms"], detection["interrupt_response"]) == (900, True)
        assert len(call.world.providers) == 1

        call.run(call.session.update(turn_detection=None))
        call.advance(1)
        assert call.server.settings.detection is None


def test_turn_detection_that_a_model_lacks_is_refused():
    with Steered("gpt-live") as call, pytest.raises(turnlog.UnsupportedError, match="push-to-talk"):
        call.run(call.session.update(turn_detection=None))


def chat(call, turns):
    for number in turns:
        call.user_says(f"Question{number}.")
        call.model_says(f"Answer{number}.")
    call.advance(2.5)


@everywhere
def test_an_aside_sees_the_conversation_and_is_billed_but_is_not_heard_or_kept(provider):
    with Steered(provider) as call:
        chat(call, [1])
        heard, history, tokens = call.heard, call.session.history, call.session.usage.input_tokens
        asking = call.begin(call.session.aside("Is the caller upset?"))
        call.model_says("No.")
        reply = asking.result()

        assert (reply.status, reply.text) == ("answered", "No.")
        assert call.session.usage.input_tokens == tokens + reply.usage.input_tokens > tokens
        assert (call.heard, call.session.history) == (heard, history) and "upset" not in str(call.context())
        assert {"Question1.", "Answer1."} <= {item.text for item in call.world.asides[0].truth.items}


def test_an_aside_ends_with_the_session():
    with Steered("openai") as call:
        asking = call.begin(call.session.aside("Well?"))
        call.run(call.session.close())
        call.advance(1)

        assert asking.result().status == "closed" and not call.world.asides[0].pipe


@everywhere
def test_a_compacted_call_goes_on_reconnects_and_resumes_with_the_summary(provider):
    with Steered(provider) as call:
        chat(call, [1, 2, 3])
        compacting = call.begin(call.session.compact(keep_last=2))
        call.model_says("They asked twice.")
        assert compacting.result().text == "They asked twice."
        assert "Question3." not in [item.text for item in call.world.asides[0].truth.items]

        for change in (lambda: call.advance(1), call.drop, call.crash):
            change()
            call.await_connection()
            summary, *rest = call.context()
            assert "They asked twice." in summary and rest == ["Question3.", "Answer3."]
        assert [entry.kind for entry in call.session.history] == ["user", "assistant"] * 3 + ["summary"]


def test_it_fails_over_with_the_summary():
    with Steered("openai") as call:
        chat(call, [1])
        call.run(call.session.compact("So far.", keep_last=0))
        call.world.models_for = lambda asked: asked
        call.run(call.session.update(model="gemini:gemini-3.8-live"))
        call.advance(1)

        assert call.world.providers[-1] == "gemini" and len(call.context()) == 1 and "So far." in call.context()[0]


@pytest.mark.parametrize("keep_last", range(4))
def test_a_call_is_never_parted_from_its_result(keep_last):
    def price() -> str:
        return "nine"

    with Steered("openai", tools=[price]) as call:
        call.user_says("How much?")
        call.model_calls("price")
        call.model_says("Nine.")
        call.run(call.session.compact("So far.", keep_last))
        call.advance(1)

        kinds = [fact.kind for fact in call.world.truth.conversations[-1]]
        assert kinds.count("tool_call") == kinds.count("tool_result") == (keep_last > 1)


def test_a_summary_that_fails_changes_nothing():
    with Steered("openai") as call:
        chat(call, [1, 2])
        call.world.unavailable.add("openai")
        reply = call.run(call.session.compact(keep_last=0))

        assert (reply.status, reply.error.code) == ("failed", "ProviderError")
        assert not call.logged(ev.Compacted) and len(call.world.providers) == 1 and call.session.state == "connected"


def test_compact_at_keeps_the_context_bounded():
    with Steered("openai", compact_at=1000) as call:
        sizes = []
        for number in range(40):
            call.run(call.session.send(f"Question{number}."))
            call.provider.begin()
            call.provider.say()
            sizes.append(tokens := 100 * len(call.server.conversation))
            call.provider.finish({"input_tokens": tokens, "output_tokens": 1})
            if call.world.open_asides:
                call.model_says("So far.")
            call.advance(1)

        assert max(sizes) <= 1100 and len(call.session.history) > 80


@pytest.mark.parametrize("cuts_in", [False, True])
def test_a_compaction_waits_for_a_long_reply_to_play_so_that_a_cut_still_reaches_the_model(cuts_in):
    with Steered("openai") as call:
        call.run(call.session.send("Read me the terms."))
        call.provider.begin()
        call.provider.say("These are the terms.", 30_000)
        call.run(call.session.compact("Nothing yet."))
        call.provider.finish()
        call.advance(15 if cuts_in else 27.5)
        assert not call.logged(ev.ConnectionDropped)

        if cuts_in:
            call.run(call.session.interrupt())
        call.advance(1)
        assert [dropped.reason for dropped in call.logged(ev.ConnectionDropped)] == ["rollover"]
        assert call.context()[-1] == ("These are" if cuts_in else "These are the terms.")


def test_a_handoff_does_not_or_the_old_agent_would_answer_a_caller_who_cuts_in():
    with Steered("openai") as call:
        call.run(call.session.send("Read me the terms."))
        call.provider.begin()
        call.provider.say("These are the terms.", 30_000)
        call.run(call.session.update(voice="cedar"))
        call.provider.finish()
        call.advance(1)

        assert [dropped.reason for dropped in call.logged(ev.ConnectionDropped)] == ["rollover"]


def test_a_call_that_follows_a_handoff_in_the_same_response_still_has_its_tool():
    async def transfer() -> str:
        await turnlog.current_call().session.update(tools=[])
        return "yours"

    async def save_note() -> str:
        return "saved"

    with Steered("openai", tools=[transfer, save_note]) as call:
        call.run(call.session.send("Billing, please."))
        call.provider.begin()
        for name in ("transfer", "save_note"):
            call.provider.call([(name, {})])
            call.advance(0.2)

        assert [finished.output for finished in call.logged(ev.ToolFinished)] == ["yours", "saved"]


def test_a_seed_that_is_over_its_limit_keeps_the_summary():
    with Steered("gpt-live") as call:
        call.run(call.session.compact("The caller is Ada."))
        call.advance(5)
        for number in range(5):
            call.run(call.session.send(f"{number} " * 3300, role="system"))
        call.drop()
        call.await_connection()

        assert call.logged(ev.SeedTrimmed) and "The caller is Ada." in call.context()[0]


@pytest.mark.parametrize("provider", ["openai", "gemini"])
def test_a_handoff_does_not_wait_for_long_given_audio(provider):
    with Steered(provider, instructions="Old") as call:
        call.run(call.session.say("Please hold.", speech(30_000)))
        call.run(call.session.update(instructions="New", voice="cedar" if provider == "openai" else "Puck"))
        call.advance(3)
        assert (len(call.world.providers), call.server.instructions) == (2, "New")
        call.advance(30)
        assert call.heard == speech(30_000)
        assert sum("Please hold." in text for text in call.context()) == 1


@pytest.mark.parametrize(("count", "padding"), [(150, ""), (60, " and so on" * 60)], ids=["many", "long"])
def test_a_call_that_has_outgrown_a_seed_is_summarised_in_parts(count, padding):
    with Steered("gpt-live") as call:
        notes = [f"Note {number}.{padding}" for number in range(count)]
        for note in notes:
            call.run(call.session.send(note, role="system"))
        call.advance(5)
        compacting = call.begin(call.session.compact(keep_last=0))
        call.model_says("The first part.")
        call.model_says("All of it.")

        first, second = (" ".join(item.text for item in aside.truth.items) for aside in call.world.asides)
        assert all(note in first or note in second for note in notes) and "The first part." in second
        assert compacting.result().text == call.session.history[-1].text == "All of it."
        assert compacting.result().usage.input_tokens == call.session.usage.input_tokens


@pytest.mark.parametrize("second", ["openai"])
def test_a_model_that_the_call_has_left_does_not_stand_in_the_way_of_an_update(second):
    async def file_claim(fields: dict[str, str]) -> str:
        return "filed"

    with Steered("gemini") as call:
        call.run(call.session.update(model=SIMULATED[second].model))
        call.advance(3)
        call.run(call.session.update(instructions="You take claims."))
        assert call.logged(ev.SessionConfigured)[-1].setup.fallbacks
        call.run(call.session.update(tools=[file_claim]))
        assert [*call.server.tools] == ["file_claim"] and not call.logged(ev.SessionConfigured)[-1].setup.fallbacks


@pytest.mark.parametrize("second", ["gemini"])
def test_a_goodbye_behind_a_handoff_whose_dials_hang_is_heard(second):
    with Steered("openai") as call:
        call.autopilot()
        call.world.down[second] = True
        call.run(call.session.update(model=SIMULATED[second].model))
        call.run(call.session.say("Goodbye."))
        call.run(call.session.hang_up())
        assert call.transcript() == ["assistant: Goodbye."]


def test_an_attached_call_keeps_its_own_tools_through_an_update_of_its_instructions():
    with Steered("openai", call_id="rtc_1") as call:
        own = {"type": "function", "name": "own", "parameters": {"type": "object"}}
        call.server.configure(call.server.session | {"tools": [own]})
        call.run(call.session.update(instructions="You are billing."))
        assert (call.server.instructions, [*call.server.tools]) == ("You are billing.", ["own"])


@pytest.mark.parametrize("provider", ["openai", "xai"])
def test_tools_that_are_taken_away_while_an_attached_call_is_redialled_are_gone(provider):
    async def refund() -> str:
        return "done"

    with Steered(provider, call_id="rtc_1", tools=[refund]) as call:
        call.outage(1)
        call.run(call.session.update(tools=[]))
        call.await_connection()
        assert not call.server.tools


@everywhere
def test_a_handoff_lets_the_response_that_called_it_make_its_further_calls(provider):
    async def transfer() -> str:
        await turnlog.current_call().session.update(voice="Puck" if provider == "gemini" else "cedar")
        return "transferred"

    async def save_note() -> str:
        return "saved"

    with Steered(provider, tools=[turnlog.tool(transfer, background=True), save_note]) as call:
        call.run(call.session.send("Save a note and transfer me"))
        call.advance(0.2)
        call.provider.backend_begin() if provider == "gpt-live" else call.provider.begin()
        call.provider.call([("transfer", {})])
        call.advance(0.4)
        call.provider.call([("save_note", {})])
        if provider != "gemini":  # its calls end its output
            call.provider.backend_finish() if provider == "gpt-live" else call.provider.finish()
        call.advance(10)
        assert [result.output for result in call.logged(ev.ToolFinished)] == ["transferred", "saved"]
        assert [drop.reason for drop in call.logged(ev.ConnectionDropped)] == ["rollover"]
