"""One of the provider's own frames cannot be read."""

import json
from types import SimpleNamespace

import pytest
from steering_support import Steered, speech

from turnlog.cost import cost


class Spoiled(Steered):
    def __init__(self, provider, **settings):
        self._spoils = []
        super().__init__(provider, **settings)
        self.autopilot()
        listener = self.world.pipe.listener
        self.world.pipe.listener = SimpleNamespace(
            on_frames=lambda frames: listener.on_frames([*map(self._read, frames)]),
            **{
                name: getattr(listener, name)
                for name in dir(listener)
                if name.startswith("on_") and name != "on_frames"
            },
        )

    def spoil(self, name, after=0):
        """The next frame with this name, once `after` of them have passed."""
        self._spoils = [(name, False)] * after + [(name, True)]

    def _read(self, frame):
        if self._spoils and json.dumps(self._spoils[0][0]).encode() in frame and self._spoils.pop(0)[1]:
            return b'{"type":'
        return frame

    def ask(self, text):
        return self.reply_to(self.run(self.session.send(text)))


@pytest.mark.parametrize("model", ["gemini", "gemini:gemini-2.5-flash-native-audio-latest"])
def test_the_answer_behind_an_unread_turn_end_is_a_reply_of_its_own(model):
    with Spoiled(model) as call:
        call.spoil("turnComplete")
        first = call.run(call.session.send("one"))
        call.advance(3)
        assert call.ask("two").text == "You said: two"
        assert call.reply_to(first).text == "You said: one"


def test_a_response_whose_start_was_unread_answers_its_request():
    with Spoiled("openai") as call:
        call.ask("one")
        call.spoil("response.created")
        assert call.ask("two").text == "You said: two"


def test_a_continuation_whose_start_was_unread_holds_up_no_later_round():
    async def weather() -> str:
        return "Rain"

    with Spoiled("gpt-live", tools=[weather]) as call:
        call.spoil("response.created", after=1)
        for _ in range(2):
            assert call.ask("weather please").text == "The result is: Rain"


@pytest.mark.parametrize(("provider", "end"), [("openai", "response.done"), ("gemini", "turnComplete")])
def test_uninterruptible_words_whose_end_never_comes_do_not_keep_the_caller_muted(provider, end):
    with Spoiled(provider) as call:
        call.spoil(end)
        call.run(call.session.say("This call is recorded.", interruptible=False))
        call.advance(15)
        call.run(call.session.send_audio(speech(400)))
        assert call.world.sounds


@pytest.mark.parametrize(("provider", "end"), [("openai", "response.done"), ("gemini", "turnComplete")])
def test_a_cost_with_an_unread_bill_is_unknown(provider, end):
    with Spoiled(provider) as call:
        call.ask("one")
        call.spoil(end)
        call.run(call.session.send("two"))
        call.advance(3)
        call.ask("three")
        call.run(call.session.close())
        assert cost(call.session).total is None and "bill never came" in str(cost(call.session).unknown)
