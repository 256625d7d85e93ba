"""Steps that the guardrail tests share."""

from tool_support import known_to_provider

INPUT, RESULT, RESPONSE = ({"on": [kind], "timeout": 100} for kind in ("input", "tool_result", "response"))


def model_says(call, *pieces, end=True):
    sent = call.send("Tell me.")
    if "backend_begin" in call.server.MOVES:
        call.provider.backend_begin()
        call.provider.backend_finish()
    call.provider.begin()
    for piece in pieces:
        call.provider.say(piece, 1000)
    if end:
        call.provider.finish()
        while not call.open_checks and not sent.reply:
            call.provider.proceed()
            call.advance(0.1)
    return sent


def user_says(call, text, *, transcribed=True):
    call.send_audio()
    call.provider.user_starts(text)
    call.provider.user_stops()
    while transcribed and "transcribe" in call.server.possible_moves():
        call.provider.transcribe()
    return call.wait()


def after_a_reconnect(call):
    call.heal()
    call.drop()
    call.heal()
    return known_to_provider(call)


def audio_of(call):
    return b"".join(chunk.data for chunk in call.app.chunks)
