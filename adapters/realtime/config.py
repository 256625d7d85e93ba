"""The `session` of a `session.update`, in each dialect's shape, and the way back from one to a `Setup`."""

from msgspec import structs

from turnlog.adapters import common
from turnlog.adapters.realtime.dialects import Dialect
from turnlog.core import jsontext
from turnlog.core.log.values import AudioFormat, Json, Setup

_DEFAULTS = Setup(model="")


def update(dialect: Dialect, setup: Setup, *, with_tools: bool, with_detection: bool) -> Json:
    detection: Json = {"turn_detection": setup.turn_detection}
    placed = {"audio": {"input": detection}} if dialect.session_shape == "nested" else detection
    return _changeable(dialect, setup, with_tools) | (placed if with_detection else {})


def _changeable(dialect: Dialect, setup: Setup, with_tools: bool) -> Json:
    session: Json = {"type": "realtime"} if dialect.session_shape == "nested" else {}
    if setup.instructions is not None:
        session["instructions"] = setup.instructions
    tools = [common.function_tool(tool) for tool in setup.tools] + setup.options.get("tools", [])
    return session | ({"tools": tools} if tools or with_tools else {})


def configuration(dialect: Dialect, setup: Setup, *, with_tools: bool = True) -> Json:
    shaped = _flat if dialect.session_shape == "flat" else _nested
    session = _changeable(dialect, setup, with_tools) | shaped(dialect, setup)
    return jsontext.merged(session, {key: value for key, value in setup.options.items() if key != "tools"})


def missing_transcription(dialect: Dialect, setup: Setup, echo: Json) -> Json | None:
    """A further update for an attached call that turns out to have no transcription, which history needs."""
    stated = "transcription" in _heard(configuration(dialect, setup))
    if stated or not setup.transcription or _heard(echo).get("transcription", True):
        return None
    return {"type": "realtime", "audio": {"input": {"transcription": _transcription(dialect, setup)}}}


def _transcription(dialect: Dialect, setup: Setup) -> Json:
    return {"model": setup.transcription if isinstance(setup.transcription, str) else dialect.transcription_model}


def _nested(dialect: Dialect, setup: Setup) -> Json:
    def states(field: str) -> bool:
        """An attached call keeps its settings, so our defaults stay out. xAI's gets them only from us."""
        keeps_its_own = setup.call_id and dialect.session_shape == "nested"
        return not keeps_its_own or getattr(setup, field) != getattr(_DEFAULTS, field)

    heard: Json = {}
    spoken: Json = {}
    session: Json = {"audio": {"input": heard, "output": spoken}}
    if setup.transcription and states("transcription"):
        heard["transcription"] = _transcription(dialect, setup)
    if not setup.call_id:  # an attached call has negotiated its own formats
        heard["format"] = common.format_json(setup.input_format)
        spoken["format"] = common.format_json(setup.output_format)
    mixed = dialect.session_shape == "mixed"
    if setup.voice:
        (session if mixed else spoken)["voice"] = setup.voice
    if states("turn_detection"):
        (session if mixed else heard)["turn_detection"] = setup.turn_detection
    if states("output") and not mixed:
        session["output_modalities"] = [setup.output]
    return session


def _flat(dialect: Dialect, setup: Setup) -> Json:
    def name(format: AudioFormat) -> str:
        return "pcm16" if format.encoding == "pcm16" else f"g711_{format.encoding}"

    spoken = setup.output_format
    unusual_rate = spoken.encoding == "pcm16" and spoken.rate != 24000
    session: Json = {
        "modalities": ["text", "audio"] if setup.output == "audio" else ["text"],
        "input_audio_format": name(setup.input_format),
        "input_audio_sampling_rate": setup.input_format.rate,
        "output_audio_format": f"pcm16_{spoken.rate}hz" if unusual_rate else name(spoken),
        "turn_detection": setup.turn_detection,
    }
    if setup.transcription:
        session["input_audio_transcription"] = _transcription(dialect, setup)
    if setup.voice:
        is_azure_voice = "Neural" in setup.voice
        session["voice"] = {"type": "azure-standard" if is_azure_voice else dialect.voice_type, "name": setup.voice}
    return session


def adopted(setup: Setup, session: Json) -> Setup:
    """`setup` with what a `session.update` says about the things that change how frames are read."""
    heard, spoken = _heard(session), _section(_section(session, "audio"), "output")
    detection = heard.get("turn_detection", session.get("turn_detection", setup.turn_detection))
    instructions = session.get("instructions", setup.instructions)
    modalities = session.get("output_modalities", session.get("modalities"))
    transcriber = (_section(heard, "transcription") or _section(session, "input_audio_transcription")).get("model")
    return structs.replace(
        setup,
        output=("audio" if "audio" in modalities else "text") if isinstance(modalities, list) else setup.output,
        transcription=transcriber if isinstance(transcriber, str) and transcriber else setup.transcription,
        instructions=instructions if isinstance(instructions, str) else None,
        turn_detection=detection if isinstance(detection, dict) and detection.get("type") else None,
        input_format=common.format_from_json(
            heard.get("format", session.get("input_audio_format")), setup.input_format
        ),
        output_format=common.format_from_json(
            spoken.get("format", session.get("output_audio_format")), setup.output_format
        ),
    )


def _heard(session: Json) -> Json:
    return _section(_section(session, "audio"), "input")


def _section(parent: Json, key: str) -> Json:
    return value if isinstance(value := parent.get(key), dict) else {}
