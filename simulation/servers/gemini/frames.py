"""The shapes of the frames that Gemini Live sends, where they differ by model or by host."""

from turnlog.simulation.servers.gemini.setup import Setup
from turnlog.simulation.servers.sound import hum_base64
from turnlog.simulation.servers.truth import Json


def content(**fields: object) -> Json:
    return {"serverContent": fields}


TRANSCRIPT_END = content(outputTranscription={"finished": True})


def duration(seconds: float) -> str:
    return f"{seconds:.3f}".removesuffix(".000") + "s"


def uuid(serial: int) -> str:
    return f"00000000-0000-4000-8000-{serial:012x}"


def call_id(setup: Setup, serial: int) -> str:
    if setup.vertex:
        return uuid(serial)
    return f"fc_{serial:019}" if setup.model.modern else f"function-call-{serial:019}"


def model_turn(setup: Setup, *parts: Json) -> Json:
    return {"role": "model", "parts": list(parts)} if setup.model.voice == "cascade" else {"parts": list(parts)}


def hint(setup: Setup) -> Json | None:
    """The undocumented empty frame that comes before a generation's first output."""
    if setup.model.modern:
        return content()
    return content(outputTranscription={}) if brackets_transcript(setup) else None


def brackets_transcript(setup: Setup) -> bool:
    return setup.model.voice == "cascade" and setup.speaks and setup.transcribes_output


def speech(setup: Setup, text: str, ms: int) -> list[Json]:
    """The frames for some words. The first one carries their text, if any does."""
    transcript = {"outputTranscription": {"text": text}}
    if not setup.speaks:
        written = {"modelTurn": model_turn(setup, {"text": text})}
        return [content(**(written if setup.model.voice == "cascade" else transcript))]
    if not ms:
        return [content(**transcript)] if setup.transcribes_output else []
    if not setup.transcribes_output:
        return [content(**audio(setup, ms))]
    if setup.model.voice == "combined":
        return [content(**audio(setup, ms), **transcript)]
    return [content(**transcript), content(**audio(setup, ms))]


def audio(setup: Setup, ms: int) -> Json:
    mime_type = "audio/pcm" if setup.model.voice == "cascade" else "audio/pcm;rate=24000"
    blob = {"mimeType": mime_type, "data": hum_base64(ms, "pcm16", 24000)}
    return {"modelTurn": model_turn(setup, {"inlineData": blob})}


def turn_complete(setup: Setup, reason: str | None, *, in_progress: bool) -> Json:
    fields: Json = {"turnComplete": True}
    if reason:
        fields["turnCompleteReason"] = reason
    if setup.model.extended_thinking:
        fields["interactionStatus"] = "IN_PROGRESS" if in_progress else "IDLE"
    if setup.model.voice == "cascade":
        fields["groundingMetadata"] = {}
    return content(**fields)


def usage(setup: Setup, input_tokens: int, output_tokens: int, thought_tokens: int) -> Json:
    """Only some bills show a cache hit, or input from tools, which is counted apart from the prompt."""
    output = "candidates" if setup.vertex else "response"
    from_tools = input_tokens // 8 if input_tokens % 5 == 0 else 0
    prompt = input_tokens - from_tools
    metadata = {
        "promptTokenCount": prompt,
        f"{output}TokenCount": output_tokens,
        "totalTokenCount": input_tokens + output_tokens,  # as recorded, without the thoughts
        "promptTokensDetails": _by_modality(prompt, AUDIO=prompt // 4, IMAGE=prompt // 16),
        f"{output}TokensDetails": _by_modality(output_tokens, AUDIO=output_tokens * 3 // 4 if setup.speaks else 0),
    }
    if thought_tokens:
        metadata["thoughtsTokenCount"] = thought_tokens
    if from_tools:
        metadata |= {"toolUsePromptTokenCount": from_tools, "toolUsePromptTokensDetails": _by_modality(from_tools)}
    if input_tokens % 2 == 0 and (cached := prompt // 2):
        details = _by_modality(cached, AUDIO=cached // 4, IMAGE=cached // 16)
        metadata |= {"cachedContentTokenCount": cached, "cacheTokensDetails": details}
    return {"usageMetadata": metadata}


def _by_modality(total: int, **shares: int) -> list[Json]:
    counts = {"TEXT": total - sum(shares.values()), **shares}
    return [{"modality": modality, "tokenCount": count} for modality, count in counts.items() if count]
