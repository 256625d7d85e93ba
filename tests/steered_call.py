"""Logs of real sessions with the simulator: one with every control, and those that leave the caller waiting."""

import anyio

import turnlog
from turnlog.simulation import ScriptedCall
from turnlog.stores import MemoryStore

MODEL = "openai:gpt-realtime-2.1"


async def listen(session):
    async for _ in session.audio():
        pass


def steered(provider="openai"):
    """Each text that the app gives has the word `private` in it."""
    log = MemoryStore()

    async def billing() -> str:
        """The balance."""
        return "0"

    async def handler():
        async with anyio.create_task_group() as tasks, turnlog.connect(MODEL, log=log) as session:
            tasks.start_soon(listen, session)

            async def heard(id):
                await session.wait_for_reply(id)
                await session.wait_for_idle(0.5)

            two_seconds = session.output_format.silence(session.output_format.size_of(2000))
            await heard(await session.say("A private disclosure.", audio=two_seconds, interruptible=False))
            await session.say("A private advert that goes on.", audio=two_seconds)
            await anyio.sleep(0.5)
            await session.interrupt()
            await heard(await session.say("A private welcome."))
            await heard(await session.request_reply("Ask a private question"))
            await session.send("A private note", role="system", respond=False)
            await heard(await session.send_keys("1234#"))
            session.mute()
            await anyio.sleep(3)
            session.mute(False)
            await session.update(instructions="The private billing agent", tools=[billing])
            await session.aside("A private aside")
            await session.compact("A private summary", keep_last=1)
            await heard(await session.send("Goodbye"))
            await session.hang_up()

    with ScriptedCall(provider) as call:
        call.autopilot()
        call.start(handler())
        call.result()
    return log


def scripted(script, provider="openai", tool_seconds=20, **settings):
    """`script` plays the caller and the model. There is one slow tool, `look_up`."""
    log = MemoryStore()

    async def look_up() -> str:
        """Look it up."""
        await anyio.sleep(tool_seconds)
        return "found"

    async def handler(microphone):
        tools = [turnlog.tool(look_up, timeout=60)]
        async with (
            anyio.create_task_group() as tasks,
            turnlog.connect(MODEL, log=log, tools=tools, **settings) as session,
        ):
            tasks.start_soon(listen, session)
            await session.send_audio(microphone)

    with ScriptedCall(provider) as call:
        call.start(handler(call.microphone()))
        script(call)
        call.user_hangs_up()
        call.result()
    return log


def dead_air(call):
    """A filler, a slow tool, a drop, failed redials, and the caller gives up."""
    call.user_says("Where is my order?")
    call.advance(0.4)
    call.model_starts_saying("One moment")
    call.model_calls("look_up")
    call.advance(19)
    call.fail_next_dial(6)
    call.drop()
    call.advance(4)
