"""What a Gemini Live `setup` selects, and which ones are refused."""

import re
from dataclasses import dataclass, field, replace

from turnlog.simulation.servers.gemini.models import V3_8, V4, Model, model_named
from turnlog.simulation.servers.gemini.schema import INVALID_ARGUMENT, Refused, unknown_field
from turnlog.simulation.servers.truth import Json

GEMINI_API, VERTEX = "generativelanguage", "aiplatform"  # as they appear in a path
AFFECTIVE_DIALOG = f"{INVALID_ARGUMENT} This model does not support enableAffectiveDialog."

_RESOURCE = re.compile(r"(?P<vertex>(?:projects/[^/]+/locations/[^/]+/)?publishers/google/)?models/(?P<name>[^/]+)")
_FUNCTION_NAME = re.compile(r"[A-Za-z_][\w.:-]{0,127}", re.ASCII)
_VOICE = re.compile(
    "Achernar|Achird|Algenib|Algieba|Alnilam|Aoede|Autonoe|Callirrhoe|Charon|Despina|Enceladus|Erinome|Fenrir|Gacrux|"
    "Iapetus|Kore|Laomedeia|Leda|Orus|Puck|Pulcherrima|Rasalgethi|Sadachbia|Sadaltager|Schedar|Sulafat|Umbriel|"
    "Vindemiatrix|Zephyr|Zubenelgenubi",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Tool:
    parameters: Json
    blocking: bool


@dataclass
class Setup:
    model: Model = V3_8
    vertex: bool = False
    instructions: str = ""
    tools: dict[str, Tool] = field(default_factory=dict)
    speaks: bool = True
    thinks_aloud: bool = False
    proactive: bool = False
    affective_dialog: bool = False
    detects_voice: bool = True
    barge_in: bool = True
    transcribes_input: bool = False
    transcribes_output: bool = False
    compresses: bool = False
    history_first: bool = False
    resumption: Json | None = None

    def update(self, instruction: Json | None, tools: list[Json] | None) -> None:
        if tools is not None:
            self.tools = _read_tools(tools, self.model)
        if instruction is not None:
            self.instructions = "\n".join(part.get("text", "") for part in instruction.get("parts", ()))


def read_setup(body: Json, path: str) -> Setup:
    resource = body.get("model", "")
    model, vertex = _find_model(resource, path)
    generation = body.get("generationConfig", {})
    thinking = generation.get("thinkingConfig", {})
    _check_generation(generation, model, resource)
    _check_thinking(thinking, model)
    if model is V4 and thinking.get("thinkingLevel", "MINIMAL") != "MINIMAL":
        model = replace(model, non_blocking="only")
    if not vertex and "transparent" in body.get("sessionResumption", {}):
        raise unknown_field("transparent", "sessionResumption")
    if "proactivity" in body and f"{GEMINI_API}.v1beta." in path:
        raise unknown_field("proactivity", "setup")

    activity = body.get("realtimeInputConfig", {})
    setup = Setup(
        model,
        vertex,
        speaks="AUDIO" in (generation.get("responseModalities") or model.modalities),
        thinks_aloud=model.voice == "native" or thinking.get("includeThoughts", False),
        proactive=model.proactive or body.get("proactivity", {}).get("proactiveAudio", False),
        affective_dialog=generation.get("enableAffectiveDialog", False),
        detects_voice=not activity.get("automaticActivityDetection", {}).get("disabled"),
        barge_in=activity.get("activityHandling") != "NO_INTERRUPTION",
        transcribes_input=model.modern or "inputAudioTranscription" in body,
        transcribes_output="outputAudioTranscription" in body,
        compresses="contextWindowCompression" in body,
        history_first=body.get("historyConfig", {}).get("initialHistoryInClientContent", False),
        resumption=body.get("sessionResumption"),
    )
    setup.update(body.get("systemInstruction"), body.get("tools"))
    return setup


def _find_model(resource: str, path: str) -> tuple[Model, bool]:
    reason = f"{resource} is not found, or is not supported for bidiGenerateContent."
    match = _RESOURCE.fullmatch(resource)
    if not match or (GEMINI_API if match["vertex"] else VERTEX) in path:
        raise Refused(reason, 1008)
    if match["name"] == "no-such-model":
        raise Refused(reason, 1008, knowable=False)
    return model_named(match["name"]), bool(match["vertex"])


def _check_generation(generation: Json, model: Model, resource: str) -> None:
    modalities = generation.get("responseModalities", [])
    if len(modalities) > 1 or not set(modalities) <= set(model.modalities):
        raise Refused(f"The requested response modalities ({', '.join(modalities)}) are not supported by the model.")
    voice = generation.get("speechConfig", {}).get("voiceConfig", {}).get("prebuiltVoiceConfig", {}).get("voiceName")
    if voice and not _VOICE.fullmatch(voice):
        raise Refused(f"Requested voice api_name '{voice}' is not available for model {resource}")
    if generation.get("enableAffectiveDialog") and model.affective_dialog == "refused":
        raise Refused(AFFECTIVE_DIALOG)


def _check_thinking(thinking: Json, model: Model) -> None:
    for name in thinking:
        if name not in model.thinking:
            raise Refused(f"{INVALID_ARGUMENT} This model does not support {name}.")
    if model.extended_thinking and thinking.get("thinkingLevel") not in ("LOW", "MEDIUM", "HIGH"):
        raise Refused(f"{INVALID_ARGUMENT} This model needs a thinkingLevel of LOW, MEDIUM or HIGH.")


def _read_tools(groups: list[Json], model: Model) -> dict[str, Tool]:
    tools = {}
    for group in groups:
        for declaration in group.get("functionDeclarations", ()):
            name = declaration.get("name", "")
            if name in tools or not _FUNCTION_NAME.fullmatch(name):
                raise Refused(f"{INVALID_ARGUMENT} Invalid or repeated function name '{name}'.")
            # `parametersJsonSchema` is accepted, but the model never sees it.
            tools[name] = Tool(declaration.get("parameters", {}), _blocks(declaration.get("behavior"), model))
    return tools


def _blocks(behavior: str | None, model: Model) -> bool:
    match model.non_blocking, behavior:
        case ("refused", "NON_BLOCKING") | ("only", "BLOCKING"):
            raise Refused(f"{INVALID_ARGUMENT} This model does not support {behavior} functions.")
        case ("optional", "NON_BLOCKING") | ("only", _):
            return False
        case "default", _:
            return behavior == "BLOCKING"
    return True
