"""Tool rounds that read the same on every simulated provider, and a session on the real event loop."""

import asyncio
import json
from contextlib import asynccontextmanager

import anyio
import pytest

import turnlog
from turnlog._transport.network import Network
from turnlog.simulation.servers.truth import Response
from turnlog.simulation.world.call import Call
from turnlog.simulation.world.world import World

everywhere = pytest.mark.parametrize("provider", ["openai", "xai", "gemini", "gpt-live"])


def begin(call):
    """Begin the generation that is able to call tools."""
    (call.provider.backend_begin if "backend_begin" in call.server.MOVES else call.provider.begin)()


def finish(call):
    """On Gemini, a blocking call has ended the generation already."""
    if call.server.generating:
        call.provider.finish()


def model_calls(call, *calls, text="Go ahead."):
    """The user asks, and the model makes these calls: by default, one of the simulator's own tool."""
    sent = call.send(text)
    begin(call)
    call.provider.call(calls or None)
    finish(call)
    call.advance(0.3)
    return sent


def logged(call, kind):
    return [record.event for record in turnlog.replay(call.session.log).records() if isinstance(record.event, kind)]


def outcomes(call):
    return [(event.status, event.output) for event in logged(call, turnlog.events.ToolFinished)]


def statuses(call):
    return [status for status, _ in outcomes(call)]


def results_received(call):
    """The tool results that reached the provider, as text."""
    return [item.text for item in call.truth.items if item.kind == "tool_result"]


def run_once(tool, arguments, provider="openai"):
    """The one call's status and output, once the model has been told and has answered."""
    with Call(provider, tools=[tool]) as call:
        [name] = call.server.tools
        sent = model_calls(call, (name, arguments))
        call.heal()
        assert (sent.reply.status, len(results_received(call))) == ("answered", 1)
        [outcome] = outcomes(call)
        return outcome


def taking(annotation):
    def pick(choice):
        return choice

    pick.__annotations__["choice"] = annotation
    return pick


def add(a: int, b: int = 1) -> int:
    return a + b


def known_to_provider(call):
    """The text of the present connection's conversation, whether it was seeded, resumed or said there."""
    texts = (
        "".join(word for _, word in fact.words) if isinstance(fact, Response) else fact.text
        for fact in call.server.conversation
    )
    return " ".join(texts)


def in_transit(call, kind):
    """The provider's undelivered frames of this type, for a test to damage."""
    return [frame.payload for frame in call.server.outgoing if frame.payload.get("type") == kind]


def rewrite_in_transit(call, old, new):
    for frame in call.server.outgoing:
        frame.payload = json.loads(json.dumps(frame.payload).replace(old, new))


class RealLoopCall(World):
    """A simulated provider for a session that needs real threads or sockets."""

    in_thread = Network.in_thread

    def __init__(self):
        super().__init__()
        self.loop.close()
        self.loop = asyncio.get_running_loop()

    async def until(self, condition):
        """Wait for what can only become true with a frame or a new log record."""
        records = self.session.events()
        await self.deliver()
        with anyio.fail_after(10):
            while not condition():
                await anext(records)
                await self.deliver()

    async def deliver(self):
        self.carry_soon()
        while self._carrying:
            await asyncio.sleep(0)

    async def respond(self, *pieces, calls=None, end=True):
        await self.until(lambda: "begin" in self.server.possible_moves())
        self.server.begin()
        for piece in pieces:
            self.server.say(piece)
        if calls:
            self.server.call(calls)
        if end:
            self.server.finish()
        await self.deliver()

    async def reply(self):
        with anyio.fail_after(10):
            return await self.session.wait_for_reply()


@asynccontextmanager
async def on_real_loop(model="openai:gpt-realtime-2.1", **settings):
    call = RealLoopCall()
    with call.installed():
        async with turnlog.connect(model, **settings) as call.session:
            yield call
