"""Steps that mean the same on every provider, and short views of their results.

Each step makes up its words and returns them. They are unique in the call, which is how the invariants trace them.
"""

from collections.abc import Iterable

import turnlog
from turnlog.projections import entries as en
from turnlog.simulation.findings.finding import Unmet
from turnlog.simulation.servers.live.server import LiveServer
from turnlog.simulation.servers.truth import Item, Response
from turnlog.simulation.world.app import Input, Wait
from turnlog.simulation.world.call import Call

_CLOCK_SECONDS = 0.2  # GPT-Live does nothing until it has been sent some audio
_QUIET_SECONDS = 2.5  # longer than the silence that ends its speech


def play(call: Call, moves: str) -> None:
    for move in moves.split():
        getattr(call.provider, move)()


def can(call: Call, move: str) -> bool:
    return move in call.server.possible_moves()


def queued(sent: Input | None) -> Input:
    if sent is None:
        raise Unmet("the session did not take the input")
    return sent


# The caller


def ask(call: Call) -> Input:
    return queued(call.send())


def start_talking(call: Call) -> str:
    call.send_audio()
    call.provider.user_starts(words := f"{call.word('s')} {call.word('s')}")
    return words


def transcribe(call: Call) -> None:
    while can(call, "transcribe"):
        call.provider.transcribe()


def talk(call: Call) -> str:
    """A whole spoken turn, with its transcript."""
    words = start_talking(call)
    call.provider.user_stops()
    transcribe(call)
    return words


def push_to_talk(call: Call) -> tuple[Input, str]:
    """Hold the button, speak and let go. The provider has not transcribed it yet."""
    call.server.next_speech = words = f"{call.word('s')} {call.word('s')}"  # type: ignore[attr-defined]
    call.send_audio()
    return queued(call.commit_audio()), words


# The model


def start_work(call: Call) -> None:
    """Begin the generation that can make calls. On GPT-Live that is the backend's."""
    if not isinstance(call.server, LiveServer):
        call.provider.begin()
        return
    call.advance(_CLOCK_SECONDS)
    call.provider.delegate() if can(call, "delegate") else call.provider.backend_begin()


def start_reply(call: Call) -> None:
    """Begin the generation that speaks."""
    if isinstance(call.server, LiveServer):
        call.advance(_CLOCK_SECONDS)
        while can(call, "backend_begin"):
            call.provider.backend_begin()
            call.provider.backend_finish()
    call.provider.begin()


def say(call: Call, ms: int = 200) -> str:
    """One more word, which follows a space."""
    call.provider.say(f" {(word := call.word('w'))}", ms)
    return word


def end_reply(call: Call) -> None:
    """Finish what is being generated, unless something has cut it off already."""
    if can(call, "finish"):
        call.provider.finish()
    if can(call, "complete_turn"):
        call.provider.complete_turn()
    if isinstance(call.server, LiveServer):
        call.advance(_QUIET_SECONDS)


def answer(call: Call) -> str:
    start_reply(call)
    word = say(call)
    end_reply(call)
    return word


def make_calls(call: Call, count: int = 1) -> list[str]:
    """Call the tool in the generation under way. Returns the keys."""
    keys = [call.word("k") for _ in range(count)]
    call.provider.call([("lookup", {"key": key}) for key in keys])
    return keys


def respond_with_calls(call: Call, count: int = 1) -> list[str]:
    start_work(call)
    keys = make_calls(call, count)
    end_reply(call)
    return keys


def tool_returns(call: Call, which: int = 0) -> str:
    call.tool_returns(which, result := call.word("r"))
    return result


# What came of it


def outcome(awaited: Input | Wait) -> tuple[str, str] | type[turnlog.TurnlogError] | None:
    """A wait's status and text, or the class of its error, or `None` while it is open."""
    wait = awaited.wait if isinstance(awaited, Input) else awaited
    if wait and wait.error:
        return type(wait.error)
    return (wait.reply.status, wait.reply.text) if wait and wait.reply else None


def status(awaited: Input | Wait) -> str | None:
    return awaited.reply.status if awaited.reply else None


def story(entries: Iterable[en.Entry]) -> list[str]:
    """One string for each entry in which something was typed, said, called or returned."""
    told = []
    for entry in entries:
        if isinstance(entry, en.UserEntry):
            told.append(entry.text)
        elif isinstance(entry, en.ToolResultEntry):
            told.append(str(entry.output))
        elif isinstance(entry, en.AssistantEntry) and (words := [w for part in entry.parts for w in _words(part)]):
            told.append(" ".join(words))
    return told


def _words(part: en.Part) -> list[str]:
    if isinstance(part, en.ToolCall):
        return [part.arguments["key"]]
    return part.text.split() if isinstance(part, en.TextPart) else []


def turns(call: Call) -> list[tuple[str, str]]:
    """The user's, each with its status."""
    return [(entry.text, entry.status) for entry in call.session.history if isinstance(entry, en.UserEntry)]


def responses(call: Call) -> list[en.AssistantEntry]:
    return [entry for entry in call.session.history if isinstance(entry, en.AssistantEntry)]


def charged(call: Call) -> dict[str, tuple[int, int]]:
    """The tokens that the session has for each response."""
    return {id: (used.input_tokens, used.output_tokens) for id, used in call.session.usage.by_response.items()}


def billed(*of: Response) -> dict[str | None, tuple[int, int]]:
    """The tokens that the provider billed for each."""
    return {each.id: (bill.input_tokens, bill.output_tokens) for each in of for bill in each.bills}


def received(call: Call, *words: str | None) -> list[str]:
    """These words as the latest connection was given them: in its order, and as often."""
    items = [fact for fact in call.truth.conversations[-1] if isinstance(fact, Item) and fact.kind != "image"]
    found = [(item.kind, word) for item in items for word in words if word and word in item.text]
    # GPT-Live's voice is given, as context, a copy of what its backend is sent.
    return [word for kind, word in found if kind != "context" or ("text", word) not in found]
