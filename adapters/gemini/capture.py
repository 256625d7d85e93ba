"""How to read a capture of this protocol that lacks its labels, or one side."""

from collections.abc import Iterator, Sequence

from turnlog.core.log.values import Json

CLIENT_FRAMES = "setup|client_?[cC]ontent|realtime_?[iI]nput|tool_?[rR]esponse|context_?[uU]pdate"
FIRST_FRAMES = ("setup", "setupComplete")
SETTINGS_KEY = "setup"
ECHOES_INPUT = False


def missing(frames: Sequence[Json], sent: Sequence[Json]) -> Iterator[tuple[int, str, Json]]:
    """The server repeats nothing. But a capture that began late lacks the end of the handshake."""
    if any("serverContent" in frame for frame in frames) and not any("setupComplete" in frame for frame in frames):
        yield 0, "recv", {"setupComplete": {}}
