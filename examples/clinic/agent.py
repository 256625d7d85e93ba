"""A clinic's phone agent. `clinic()` gives a session that is ready for the caller's audio and keys."""

import wave
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
import mcp

import turnlog
from examples.clinic import directory, records
from turnlog.entries import KeysEntry

DISCLOSURE = "This call is transcribed, and you are speaking with an automated assistant."
with wave.open(str(Path(__file__).with_name("disclosure.wav"))) as recording:  # those words, as 24 kHz PCM
    DISCLOSURE_AUDIO = recording.readframes(recording.getnframes())

MANNER = "Speak in short sentences. When the caller needs nothing more, call end_call and say goodbye."
TRIAGE = (
    "You answer a clinic's phone. Find out what the caller needs. Give no medical advice: in an emergency, tell them "
    f"to hang up and dial the emergency number. For anything about a bill, call transfer_to_billing. {MANNER}"
)
BILLING = (
    "You are the clinic's billing desk. Ask the caller to key in their patient number and then the hash key, and "
    f"call read_balance. For anything but a bill, call back_to_reception. {MANNER}"
)
IDLE_SECONDS = 8


@turnlog.tool(background=True, idempotent=True)  # without `background`, Gemini could not speak while it runs
async def find_appointment(city: str) -> str:
    """The first free appointment at our branch in a city."""
    await turnlog.current_call().session.say("One moment while I check the calendar.")
    return await records.first_free_slot(city)


async def read_balance() -> str:
    """What the patient owes. They must have keyed in their patient number."""
    # The number comes from the keypad and not from the model, which could mishear it or make one up.
    session = turnlog.current_call().session
    keyed = [entry.text for entry in (*session.history, *session.pending) if isinstance(entry, KeysEntry)]
    if not keyed:
        raise turnlog.ToolError("Ask the caller to key in their patient number first.")
    if (balance := records.BALANCES.get(keyed[-1].removesuffix("#"))) is None:
        raise turnlog.ToolError("No patient has that number. Ask the caller to key it in again.")
    return f"{balance} euros"


async def end_call() -> str:
    """End the call."""
    await turnlog.current_call().session.hang_up()  # once the goodbye has been heard
    return "Say goodbye, unless you have already."


async def lead(session: turnlog.Session) -> None:
    """What the agent says unasked: the disclosure, a greeting, and a prompt when the line goes quiet."""
    with suppress(turnlog.SessionClosedError):
        await session.wait_for_reply(await session.say(DISCLOSURE, DISCLOSURE_AUDIO, interruptible=False))
        await session.request_reply("Greet the caller, and ask how you can help.")
        prompted_at = None
        while await session.wait_for_idle(IDLE_SECONDS):
            turns = sum(entry.kind in ("user", "keys") for entry in (*session.history, *session.pending))
            if turns == prompted_at:
                await session.say("I cannot hear you, so I will hang up. Goodbye.")
                await session.hang_up()
            else:
                prompted_at = turns
                await session.say("Are you still there?")


@asynccontextmanager
async def clinic(model: str, **settings: Any) -> AsyncIterator[turnlog.Session]:
    """`settings` are for `turnlog.connect`. It speaks first, so take `session.audio()` before you await anything."""

    async def transfer_to_billing() -> str:
        """Hand the caller to the billing desk."""
        await session.update(instructions=BILLING, tools=[read_balance, back_to_reception, end_call])
        return "You are the billing desk now. Say so, and ask for the patient number."

    async def back_to_reception() -> str:
        """Hand the caller back to reception."""
        await session.update(instructions=TRIAGE, tools=reception)
        return "You are reception again."

    async with turnlog.mcp.opened(mcp.Client(directory.server)) as client:  # or a URL, or `mcp.StdioServerParameters`
        looked_up = await turnlog.mcp.tools(client, timeout=5)
        reception: list[Callable[..., Any]] = [find_appointment, *looked_up, transfer_to_billing, end_call]
        async with (
            turnlog.connect(model, instructions=TRIAGE, tools=reception, **settings) as session,
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(lead, session)
            yield session
            tasks.cancel_scope.cancel()
