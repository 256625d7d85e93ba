"""Tells what another client repeats on a later connection from what is new. Clients word their history differently."""

from msgspec import structs

from turnlog.core import jsontext, wording
from turnlog.core.adapter import Followed
from turnlog.core.log.values import Content, Message, PastCall, Said, ToolOutput
from turnlog.core.state.ledger import Ledger


class Repeats:
    def __init__(self, ledger: Ledger, expected: list[str], cut_speech: list[str]) -> None:
        """Make it after a drop, with the texts that may yet be told after the seed."""
        self._ledger, self._cut_speech = ledger, cut_speech
        told = [*ledger.conversation.seed()[0], *ledger.outbox.waiting.items()]
        self._untold = [(id, said) for id, said in told if isinstance(said, Message) and said.role != "assistant"]
        self._owed = set(ledger.conversation.causes())
        self._in_doubt = [said.text for said in ledger.outbox.waiting.values() if isinstance(said, Message)]
        expected = [*expected, *cut_speech, *self._in_doubt]
        self.expected = [*dict.fromkeys(filter(None, expected))]  # also of the next connection
        self._told: set[str] = set()  # those of them that this one has had
        self._seeded_calls = {said.call_id for _, said in told if isinstance(said, PastCall)}
        self._renamed: dict[str, str] = {}  # call ids that were too long for the next provider
        self.is_seeding = bool(told)

    def sent_again(self, command: Followed) -> str | None:
        """The id of the input that this repeats, if that may not have arrived."""
        waiting, said = self._ledger.outbox.waiting, command.content
        if isinstance(said, ToolOutput):
            return said.call_id if said.call_id in waiting else None
        return next((id for id, content in waiting.items() if content == said and isinstance(said, Said)), None)

    def note_new_message(self) -> None:
        """What is repeated comes ahead of it. But what was repeated here may be again, after another drop."""
        self.expected = [text for text in self.expected if text in self._told]

    def note_refusal(self, said: Content | None) -> None:
        """It is in no history, so it is new if it comes again."""
        self.expected = [text for text in self.expected if text != getattr(said, "text", None)]

    def with_notes_read(self, command: Followed) -> Followed:
        """A note of turnlog's is read as what it stands for. One in a seed keeps the brackets that mark it as old."""
        command = command._replace(content=self._as_known(command.content))
        said = wording.read_note(command.content) if isinstance(command.content, Message) else command.content
        if isinstance(said, ToolOutput):
            id = self._renamed.get(said.call_id, said.call_id)
            is_awaited = id in self._ledger.rounds.unfinished or id in self._ledger.outbox.waiting
            return command._replace(content=structs.replace(said, call_id=id)) if is_awaited else command
        as_read = command._replace(content=said)
        return as_read if command.respond or self.sent_again(as_read) or not self.is_seeding else command

    def _as_known(self, said: Content) -> Content:
        """A seed, or a provider with little room, may have been given only the beginning of a message.

        And the client may have parted the speech that the drop cut, by a timer of its own, and retell only its end.
        """
        if isinstance(said, Message):
            for text in (*self.expected, *(known.text for _, known in self._untold)):
                if jsontext.have_one_source(text, said.text):
                    return structs.replace(said, text=text)
            for text in self._cut_speech if said.role == "user" else ():
                if text in self.expected and text.endswith(f" {said.text}"):
                    return structs.replace(said, text=text)
        return said

    def sift(self, commands: list[Followed]) -> list[bool]:
        """Which of one frame's commands are history. A message ahead of history in the same frame is history too."""
        if not self.is_seeding:
            return [self._is_expected(command.content) for command in commands]
        known = [self._knows(command) for command in commands]
        return [
            known[index] or (isinstance(command.content, Message) and (any(known[index:]) or _is_note(command)))
            for index, command in enumerate(commands)
        ]

    def _is_expected(self, said: Content) -> bool:
        if not (isinstance(said, Message) and said.text in self.expected and said.text not in self._told):
            return False
        self._told.add(said.text)
        return True

    def _knows(self, command: Followed) -> bool:
        said, rounds = command.content, self._ledger.rounds
        if isinstance(said, PastCall) and said.call_id not in rounds.calls:
            self._match_renamed(said)
        if isinstance(said, ToolOutput):
            return said.call_id not in rounds.unfinished
        if not isinstance(said, Message):
            return isinstance(said, PastCall)
        is_retold = said.role == "assistant" or self._retells(said, asking=command.respond)
        if is_retold and said.text in self._in_doubt and said.text not in self.expected:
            self.expected.append(said.text)  # it came behind a new message, so the next seed has it out of our order
        return self._is_expected(said) or is_retold or command.seed

    def _match_renamed(self, said: PastCall) -> None:
        """A model may make the same call twice, and a seed has them in order."""
        calls = self._ledger.rounds.calls.values()
        alike = [call.id for call in calls if (call.name, call.arguments) == (said.name, said.arguments)]
        untold = self._seeded_calls.difference(self._renamed.values())
        if alike:
            self._renamed[said.call_id] = next((id for id in alike if id in untold), alike[-1])

    def _retells(self, message: Message, *, asking: bool) -> bool:
        """Whether it is one earlier message, or several in a row. Only an unanswered one can be asked again."""
        wanted = "".join(message.text.split())
        for start in range(len(self._untold)):
            told, has_images = "", False
            for end in range(start, len(self._untold)):
                id, known = self._untold[end]
                told, has_images = told + "".join(known.text.split()), has_images or bool(known.images)
                if not wanted.startswith(told):
                    break
                if told == wanted and (told or has_images == bool(message.images)) and (id in self._owed or not asking):
                    del self._untold[start * (message.role == "context") : end + 1]  # a summary goes ahead
                    return True
        return False


def _is_note(command: Followed) -> bool:
    """Text in brackets stands for what cannot be replayed: a tool round, or speech with no transcript."""
    text = command.content.text if isinstance(command.content, Message) and not command.respond else ""
    return text.startswith("[") and (text.endswith("]") or text.partition("\n")[0].endswith("]"))
