"""Answers calls that reach OpenAI over SIP. Run it with `uvicorn examples.sip:app`.

Point the project's webhook at `/webhook`. The audio stays between the phone network and OpenAI. This app attaches to
each call by its id, to run the tools and keep the log.
"""

import logging
import os
import uuid
from contextlib import suppress

import anyio
import openai
from fastapi import BackgroundTasks, FastAPI, HTTPException, Request, status

import turnlog
from turnlog.entries import CutEntry

MODEL = "gpt-realtime-2.1"
INSTRUCTIONS = "You answer a bicycle shop's phone. Keep your answers short. If you cannot help, transfer the caller."
URL = os.environ.get("VOICE_URL")  # unset for the real provider
STAFF = os.environ["TRANSFER_TO"]  # such as tel:+15550100; the model gets no say in what is dialled

app = FastAPI()
client = openai.AsyncOpenAI(webhook_secret=os.environ["OPENAI_WEBHOOK_SECRET"], timeout=10)
answering: set[str] = set()


@app.post("/webhook")
async def webhook(request: Request, afterwards: BackgroundTasks) -> None:
    try:
        event = client.webhooks.unwrap(await request.body(), request.headers)
    except ValueError:  # a signature that is wrong, old or missing
        raise HTTPException(status.HTTP_403_FORBIDDEN) from None
    if event.type == "realtime.call.incoming" and event.data.call_id not in answering:  # a webhook may come twice
        answering.add(event.data.call_id)
        afterwards.add_task(answer, event.data.call_id)


async def answer(call_id: str) -> None:
    try:
        await client.realtime.calls.accept(call_id, type="realtime", model=MODEL, instructions=INSTRUCTIONS)
        try:
            await converse(call_id)
        finally:
            # Closing the session leaves the caller on the line, so the call is ended here, whatever happened.
            with anyio.CancelScope(shield=True), suppress(openai.NotFoundError):  # it is over already
                await client.realtime.calls.hangup(call_id)
    except (openai.APIError, turnlog.TurnlogError) as error:
        logging.error("The call failed: %s", error)
    finally:
        answering.discard(call_id)


async def converse(call_id: str) -> None:
    @turnlog.tool(timeout=60)
    async def transfer() -> str:
        """Put the caller through to a member of staff."""
        said = await session.wait_for_reply(await session.say("I will put you through."))
        await session.wait_for_playback()
        cuts = {entry.response_id for entry in (*session.history, *session.pending) if isinstance(entry, CutEntry)}
        if said.status == "interrupted" or cuts.intersection(said.response_ids):
            raise turnlog.ToolError("The caller cut in, and was not transferred. Ask whether they still want that.")
        try:
            await client.realtime.calls.refer(call_id, target_uri=STAFF)
        except openai.APIError as error:
            raise turnlog.ToolError("The transfer failed. Apologise, and offer to take a message.") from error
        return "The transfer has begun. Say nothing more."  # the carrier ends this leg once it has gone through

    async def end_call() -> str:
        """End the call, when the caller needs nothing more."""
        await session.update(turn_detection={"interrupt_response": False, "create_response": False})
        await session.hang_up()  # once the goodbye has been heard
        return "Say goodbye, unless you have already."

    async with turnlog.connect(
        f"openai:{MODEL}",
        call_id=call_id,
        url=URL,
        instructions=INSTRUCTIONS,
        tools=[transfer, end_call],
        log=f"turnlog-{uuid.uuid4().hex}.jsonl",
        limits=turnlog.Limits(seconds=30 * 60),
    ) as session:
        await session.request_reply("Greet the caller.")
        async for _ in session.replies():  # until the call ends
            pass
