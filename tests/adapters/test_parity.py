"""One app on every provider. Only the provider's side, in `script`, knows which it is."""

import pytest
from support import PROVIDERS

import turnlog
from turnlog.simulation.findings import script as do
from turnlog.simulation.world.call import Call

pytestmark = pytest.mark.parametrize("provider", PROVIDERS)


def heard_ms(call):
    return (
        sum(len(chunk.data) for chunk in call.app.chunks if any(chunk.data)) / call.session.output_format.bytes_per_ms
    )


def test_a_text_turn(provider):
    with Call(provider) as call:
        sent = do.ask(call)
        reply = do.answer(call)

        assert do.outcome(sent) == ("answered", reply)
        assert do.story(call.session.history) == [sent.text, reply]
        assert heard_ms(call) == 200
        assert sent.reply.usage.input_tokens == call.session.usage.input_tokens > 0


def test_a_spoken_turn(provider):
    with Call(provider) as call:
        speech = do.talk(call)
        reply = do.answer(call)

        assert [(each.status, each.text) for each in call.app.replies] == [("answered", reply)]
        assert do.story(call.session.history) == [speech, reply]
        assert (call.session.history[0].spoken, call.session.history[0].status) == (True, "complete")
        assert heard_ms(call) == 200


@pytest.mark.parametrize("ask", [do.ask, do.talk], ids=["typed", "spoken"])
def test_a_tool_round(provider, ask):
    with Call(provider) as call:
        ask(call)
        wait = call.wait()
        [key] = do.respond_with_calls(call)
        assert [run.key for run in call.app.runs] == [key]
        result = do.tool_returns(call)
        assert not wait.done
        reply = do.answer(call)

        assert do.outcome(wait) == ("answered", reply)
        assert [(made.name, made.arguments) for made in wait.reply.tool_calls] == [("lookup", {"key": key})]
        assert do.story(call.session.history)[1:] == [key, result, reply]
        assert do.received(call, result) == [result]


def test_parallel_tools(provider):
    with Call(provider) as call:
        sent = do.ask(call)
        keys = do.respond_with_calls(call, 3)
        assert [run.key for run in call.open_runs] == keys
        third = do.tool_returns(call, 2)
        call.tool_raises(1)
        first = do.tool_returns(call, 0)
        reply = do.answer(call)

        assert do.outcome(sent) == ("answered", reply)
        results = [entry for entry in call.session.history if entry.kind == "tool_result"]
        assert [result.status for result in results] == ["ok", "error", "ok"]
        exported = [each["content"] for each in turnlog.to_messages(call.session.history) if each["role"] == "tool"]
        assert exported[::2] == [first, third]
        assert call.session.owed == ()


def test_a_barge_in(provider):
    with Call(provider) as call:
        sent = do.ask(call)
        do.start_reply(call)
        cut = do.say(call, ms=1200)
        call.advance(0.4)
        speech = do.start_talking(call)
        if do.can(call, "give_way"):  # a model that listens while it speaks stops in its own time
            cut += f" {do.say(call)}"
            call.provider.give_way()
        for _ in range(3):
            call.send_audio(500)
            call.advance(0.5)
        call.provider.user_stops()
        do.transcribe(call)
        reply = do.answer(call)

        assert [(each.status, each.text) for each in call.app.replies] == [("interrupted", cut), ("answered", reply)]
        assert do.story(call.session.history) == [sent.text, cut, speech, reply]


def test_the_app_interrupts(provider):
    with Call(provider) as call:
        sent = do.ask(call)
        do.start_reply(call)
        do.say(call, ms=1200)
        call.advance(0.4)
        call.interrupt()
        assert call.app.chunks[-1].clear
        assert do.status(sent) == "interrupted"
        do.end_reply(call)

        assert call.app.chunks[-1].clear
        assert [entry.heard_ms for entry in call.session.history if entry.kind == "cut"] == [pytest.approx(400, abs=1)]


def test_seeded_history(provider):
    lookup = {"id": "call_old", "type": "function", "function": {"name": "lookup", "arguments": '{"key": "Oslo"}'}}
    earlier = [
        {"role": "user", "content": "Do I need a coat?"},
        {"role": "assistant", "content": None, "tool_calls": [lookup]},
        {"role": "tool", "tool_call_id": "call_old", "content": "sleet"},
        {"role": "assistant", "content": "You do."},
    ]
    seeded = ["Do I need a coat?", "Oslo", "sleet", "You do."]
    with Call(provider, history=earlier) as call:
        call.heal()
        assert call.truth.responses == call.app.runs == []
        sent = do.ask(call)
        reply = do.answer(call)

        assert do.story(call.session.history) == [*seeded, sent.text, reply]
        assert do.received(call, *seeded, sent.text) == [*seeded, sent.text]


@pytest.mark.parametrize("mid_reply", [False, True])
def test_a_drop_and_a_reconnect(provider, mid_reply):
    with Call(provider) as call:
        first, first_reply = do.ask(call), do.answer(call)
        call.advance(1)
        if mid_reply:
            second = do.ask(call)
            do.start_reply(call)
            lost = [do.say(call)]
            call.drop()
        else:
            call.drop()
            second, lost = do.ask(call), []
        reply = do.answer(call)

        assert do.outcome(second) == ("answered", reply)
        assert do.story(call.session.history) == [first.text, first_reply, second.text, *lost, reply]
        assert [entry.text.strip() for entry in do.responses(call) if entry.status == "lost"] == lost
        assert do.received(call, first.text, second.text) == [first.text, second.text]
        assert len(call.truth.conversations) == 2
