"""Bounds on what a provider, an app or a file can make a session hold. All are far above real use."""

MIB = 1 << 20

FRAME_BYTES = 16 * MIB
LINE_BYTES = 48 * MIB  # of a log or capture: a recorded frame, with room for escaping
TEXT_CHARS = MIB  # one message, response, transcript, set of arguments or tool output
ID_CHARS = 1024
IMAGE_BYTES = 10 * MIB
NESTING = 64  # of tool arguments and outputs
OPEN_RESPONSES = 64
OPEN_TURNS = 1024
OPEN_CALLS = 256
TOOL_ROUNDS = 25  # in a row, with no answer in words and no word from the user
UNPLAYED_RESPONSES = 1024  # older ones are taken to have been played
QUEUED_SENDS = 4096
DIAGNOSTIC_CHARS = 500

MIC_BACKLOG_SECONDS = 10
SEEDABLE_IMAGE_BYTES = 16 * MIB  # the newest images are kept for a reconnect
