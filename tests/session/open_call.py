import turnlog


def hold_open(call, opening=turnlog.connect, first="openai:gpt-realtime-2.1", **settings):
    """Start a `ScriptedCall` whose handler does nothing but wait for its session to end."""

    async def handler():
        async with opening(first, **settings) as session:
            async for _ in session.events():
                pass

    call.start(handler())
