"""The profile, the address of a connection, and its `session.start`."""

from collections.abc import Mapping
from typing import Annotated
from urllib.parse import quote

from msgspec import Meta, structs

from turnlog.adapters import common, seeds
from turnlog.core import jsontext
from turnlog.core.adapter import Endpoint, Profile
from turnlog.core.log.values import Json, Message, Said, Setup

SEED_MESSAGES = 128
_APPEND_BYTES = 500  # the limit is 500 tokens, and no token is shorter than a byte
MOST_APPENDS = 8  # for one text; the model invents user speech after very long ones


class LiveProfile(Profile, frozen=True, kw_only=True):
    azure: bool = False
    backend: str = "gpt-6-luna"
    quiet_ms: Annotated[int, Meta(gt=0)] = 2000  # silence that ends the model's speech, or the user's
    silent_ms: Annotated[int, Meta(gt=0)] = 6000  # silence after which something is taken to go unanswered
    fork: bool = False  # have the provider store the session, and reconnect by forking it
    seed_tokens: int = 8192
    item_bytes: int = 0  # a longer message or result is shortened for the backend; 0 until it has refused one

    @property
    def seed_room(self) -> tuple[float, float]:
        return self.seed_tokens, SEED_MESSAGES


_FORMATS = (*common.pcm(24000, 16000), *common.G711)
_OPENAI = LiveProfile(
    key_variables=("OPENAI_API_KEY",),
    input_formats=_FORMATS,
    output_formats=_FORMATS,
    images=True,
    attach=True,
    delegate=True,
    seed_entry_bytes=8000,  # a third of a seed
)


def profile_for(provider: str, name: str) -> LiveProfile:
    if provider == "gpt-live":
        return _OPENAI
    return structs.replace(_OPENAI, azure=True, key_variables=("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"))


def endpoint(
    profile: LiveProfile, key: str, url: str | None, environ: Mapping[str, str], action: tuple[str, str] | None
) -> Endpoint:
    """`action` is a session's id, and `attach` or `fork`."""
    if url is None and profile.azure:
        url = common.azure_host(environ, "AZURE_OPENAI_ENDPOINT") + "/openai/v1/live/sessions"
    url = url or common.socket_url(environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1", "/live/sessions")
    path = f"/{quote(action[0], safe='')}/{action[1]}" if action else ""
    headers = common.azure_auth(key) if profile.azure else {"Authorization": f"Bearer {key}"}
    return Endpoint(common.socket_url(url, path), headers)


def backend_update(**changes: object) -> Json:
    return {"delegation": {"type": "responses", "responses": changes}}


def backend_options(setup: Setup) -> Json:
    return dict(setup.options.get("delegation", {}).get("responses", {}))


def tools(setup: Setup) -> list[Json]:
    hosted: list[Json] = backend_options(setup).get("tools", [])
    # Left to itself, Responses tries strict mode, which makes optional arguments required (vendor's guide).
    return [common.function_tool(tool) | {"strict": False} for tool in setup.tools] + hosted


def configuration(profile: LiveProfile, setup: Setup) -> Json:
    format = common.format_json(setup.input_format) | {"rate": setup.input_format.rate}
    session: Json = {"model": setup.model_name, "audio": {"format": format}}
    instructions = {"instructions": setup.instructions} if setup.instructions else {}
    if setup.voice:
        session["audio"]["output"] = {"voice": setup.voice}
    if profile.fork:
        session["store"] = True
    backend = {"type": "responses", "responses": {"model": profile.backend} | instructions}
    session["delegation"] = {"type": "client"} if setup.delegate else backend
    session = jsontext.merged(session | instructions, setup.options)
    if declared := tools(setup):
        session = jsontext.merged(session, {"delegation": {"responses": {"tools": declared}}})
    return session


def seed_message(said: Said) -> Json:
    role = said.role if isinstance(said, Message) else "context"
    content = [{"type": "output_text" if role == "assistant" else "input_text", "text": seeds.text_of(said)}]
    return {"role": "developer" if role == "context" else role, "content": content}


def append_pieces(text: str) -> list[str]:
    """`text` in pieces that each fit an append, broken between words where there are any. One too many at most."""
    pieces: list[str] = []
    while text and len(pieces) <= MOST_APPENDS:
        piece = text[:_APPEND_BYTES].encode()[:_APPEND_BYTES].decode(errors="ignore")
        if len(piece) < len(text):
            piece = piece[: piece.rfind(" ") + 1] or piece
        pieces.append(piece)
        text = text[len(piece) :]
    return pieces
