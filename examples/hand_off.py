"""Has a text model write the follow-up note for a finished call: `python examples/hand_off.py LOG`."""

import os
import sys
from typing import cast

from openai import OpenAI
from openai.types.chat import ChatCompletionMessageParam

import turnlog

TEXT_MODEL = os.environ.get("TEXT_MODEL", "gpt-5-mini")
INSTRUCTIONS = "What follows is a phone call, as the caller heard it. An assistant's turn may be cut short."
REQUEST = "The call is over. Write a note for a colleague: what the caller wanted, what was done, and what is left."


def follow_up_note(log: str, client: OpenAI) -> str:
    call = turnlog.replay(log)
    # `pending` is empty after a normal end. If the process died, the last turns are there.
    messages = turnlog.to_messages([*call.history, *call.pending], instructions=INSTRUCTIONS)
    messages.append({"role": "user", "content": REQUEST})
    answer = client.chat.completions.create(model=TEXT_MODEL, messages=cast(list[ChatCompletionMessageParam], messages))
    return answer.choices[0].message.content or ""


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("Usage: python hand_off.py LOG")
    try:
        print(follow_up_note(sys.argv[1], OpenAI()))
    except turnlog.LogError as error:
        sys.exit(str(error))
