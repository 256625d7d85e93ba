"""Pins a release: writes what its manual offers, and logs of its making, into a new folder beside this file.

    git archive COMMIT --prefix=release/ | tar -x -C /tmp
    uv run --isolated --no-project --with '/tmp/release[cost,guardrails,otel]' --with pytest \
        python tests/release/pin.py /tmp/release tests/release/COMMIT
"""

import json
import re
import sys
from pathlib import Path

from surface import printed, surface

import turnlog
from turnlog.simulation import ScriptedCall

PROVIDERS = ["openai", "azure", "xai", "gemini", "gpt-live"]
# Words that the manual has in another sense, or calls internal.
NOT_OFFERED = re.compile(
    r"Call\.(world|truth|server|connected)\b|autopilot\.(?!Script)|Script\.|serve\.(?!serve)|serve\(\)\.drop"
    r"|events\.(Setup|Problem|ImageRef|Usage)\b|\.Store\(|\.args$|critical\[\]"
)


def write_logs(provider: str, folder: Path) -> None:
    """One call with a tool round, a barge-in and a drop, as it stood at a crash in a tool, suspended, and closed."""

    def copy(moment: str) -> None:
        (folder / f"{provider}-{moment}.jsonl").write_bytes(b"".join(line.rstrip() + b"\n" for line in store.read()))

    async def weather(city: str) -> str:
        """Today's weather."""
        if city == "Bergen":
            copy("crashed")
        return f"Rain in {city}"

    async def listen(session):
        async for _ in session.audio():
            pass

    async def handler():
        settings = {"instructions": "Be brief.", "history": [{"role": "user", "content": "I am Åse."}]}
        async with turnlog.connect("openai:gpt-realtime-2.1", tools=[weather], log=store, **settings) as session:
            await listen(session)
        copy("suspended")
        async with turnlog.resume(store, tools=[weather]) as session:
            await listen(session)

    store = turnlog.stores.MemoryStore()
    with ScriptedCall(provider) as call:
        call.start(handler())
        call.user_says("Is it wet in Oslo?")
        call.model_calls("weather", city="Oslo")
        call.model_says("Yes, it rains.")
        call.do(call.session.send, "What should I see?")
        call.model_starts_saying("Start at the opera")
        call.user_says("Never mind")
        call.model_says("Fine.")
        call.drop()
        call.do(lambda: call.session.update(instructions="Be kind."))
        call.advance(2)
        call.do(call.session.send, "And in Bergen?")
        call.model_calls("weather", city="Bergen")
        call.model_says("There too.")
        call.do(call.session.suspend)
        call.advance(5)
        call.user_says("Thank you")
        call.model_says("Goodbye.")
        call.user_hangs_up()
        call.result()
    copy("closed")


def is_offered(name: str, manual: set[str]) -> bool:
    if NOT_OFFERED.search(name):
        return False
    if name.startswith(("turnlog ", "turnlog.events.")) and " --json: " not in name:
        return True  # the manual offers whatever `--help` lists, and a class for each event
    path = name.rpartition(": ")[2].removeprefix("a ").removeprefix("an ").partition(" is a ")[0]
    return {*re.findall(r"\w+", path)} <= manual | {"obligation", "span", "plugin"}


def main(checkout: Path, folder: Path) -> None:
    folder.mkdir()
    for provider in PROVIDERS:
        write_logs(provider, folder)
    logs = sorted(folder.glob("*.jsonl"))
    for log in logs:
        log.with_suffix(".json").write_text(json.dumps(printed("replay", log)) + "\n")
    pages = "\n".join(page.read_text() for page in (checkout / "docs").glob("*.md"))
    manual = {word for code in re.findall(r"```.*?```|`.*?`", pages, re.S) for word in re.findall(r"\w+", code)}
    offered = {
        name: facts
        for name, facts in surface(logs).items()
        # Whatever its name, an argument that has to be given comes with its function.
        if is_offered(name.partition("(")[0] if facts.get("required") else name, manual)
    }
    lines = (f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in sorted(offered.items()))
    (folder / "surface.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
