"""What a new connection is told of the conversation. Whatever has to be left out is to be logged."""

from collections.abc import Container

from msgspec import structs

from turnlog.core import jsontext
from turnlog.core.adapter import Profile
from turnlog.core.log import events as ev
from turnlog.core.log.values import Message, PastCall, Said, Seed, ToolOutput
from turnlog.core.state.ledger import Ledger


def seed_for(ledger: Ledger, profile: Profile, without: Container[str]) -> tuple[Seed, list[ev.SeedTrimmed]]:
    whole, wordless = ledger.conversation.seed()
    seed = [(id, said) for id, said in whole if id not in without]
    unknown = tuple(id for id in wordless if id not in without)
    trimmed = [ev.SeedTrimmed(unknown, "speech without a transcript")] if unknown else []
    for index, (id, said) in enumerate(seed):
        if (short := _shortened(said, profile.seed_entry_bytes)) is not said:
            seed[index] = id, said = id, short
            trimmed.append(ev.SeedTrimmed((id,), "too long to be given whole"))
        if isinstance(said, Message) and said.images:
            kept = tuple(image for image in said.images if profile.images and image.digest in ledger.images.kept)
            if kept != said.images:
                seed[index] = (id, Message(said.role, said.text, kept))
                trimmed.append(ev.SeedTrimmed((id,), "an image that is no longer kept, or not supported"))
    return [(id, said) for id, said in seed if not isinstance(said, Message) or said.text or said.images], trimmed


def _shortened(said: Said, most_bytes: int) -> Said:
    match said:
        case Message(text=text) if (short := jsontext.shortened(text, most_bytes)) is not text:
            return structs.replace(said, text=short)
        case ToolOutput() if len(jsontext.as_text(said.output).encode()) > most_bytes:
            return structs.replace(said, output=jsontext.shortened(jsontext.as_text(said.output), most_bytes))
        case PastCall() if len(jsontext.encode(said.arguments)) > most_bytes:
            return structs.replace(
                said, arguments={"arguments": jsontext.shortened(jsontext.as_text(said.arguments), most_bytes)}
            )
    return said
