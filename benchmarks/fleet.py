"""How long `turnlog stats` takes over many five-minute calls, and in how much memory.

    uv run python benchmarks/fleet.py 10000 100000

A few dozen calls are made by real sessions on the five simulated providers, and hard links make a fleet of them. So
each is read and worked out in full, but from the page cache. Linux only.
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import turnlog
from turnlog.simulation import ScriptedCall

PROVIDERS = ("openai", "azure", "xai", "gemini", "gpt-live")
ORIGINALS = 30
SECONDS = 300
# A process inherits its parent's peak memory, so the command is started from one that has imported nothing.
METER = """
import json, resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(json.dumps([used.ru_utime + used.ru_stime, used.ru_maxrss / 1024]))
"""


def make_call(number: int) -> bytes:
    """A turn about every ten seconds. One in four calls a tool, one in eight is cut into, and some end in a drop."""
    dice = random.Random(number)

    async def look_up(order: int) -> str:
        await asyncio.sleep(dice.uniform(0.2, 2))
        return "on its way"

    async def handler(microphone) -> None:
        labels = {"line": f"line-{number % 4}", "region": "ab"[number % 2]}
        async with turnlog.connect("openai:gpt-realtime-2.1", tools=[look_up], metadata=labels) as session:
            await session.send_audio(microphone)

    def words(fewest: int, most: int) -> str:
        return " ".join(
            dice.choices(["order", "the", "tomorrow", "please", "is", "parcel"], k=dice.randint(fewest, most))
        )

    with ScriptedCall(PROVIDERS[number % len(PROVIDERS)]) as call:
        call.start(handler(call.microphone()))
        while call.world.loop.time() < SECONDS:
            call.user_says(words(4, 16))
            call.advance(dice.uniform(0.3, 1.2))
            if dice.random() < 1 / 4:
                call.model_calls("look_up", order=dice.randrange(1000))
            if dice.random() < 1 / 8:
                call.model_starts_saying(words(5, 15))
                continue
            call.model_says(words(15, 35))
            if dice.random() < 1 / 100:
                call.drop()
            call.advance(dice.uniform(3, 6))
        call.user_hangs_up()
        call.result()
        return b"".join(line + b"\n" for line in call.session.log.read())


def measure(name: str, calls: int, folder: Path, *options: str) -> None:
    command = [sys.executable, "-P", "-m", "turnlog.cli", "stats", str(folder / "logs"), "--json", *options]
    environment, began = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}, time.perf_counter()
    ran = subprocess.run([sys.executable, "-c", METER, *command], env=environment, stdout=subprocess.PIPE, check=True)
    seconds = time.perf_counter() - began
    figures, (cpu, memory) = map(json.loads, ran.stdout.splitlines())
    if figures["calls"] != calls or figures["damaged"]:
        raise RuntimeError(f"{calls} logs were counted as {figures['calls']} calls")
    print(f"| {calls:,} | {name} | {figures['read']:,} | {seconds:.1f} | {cpu:.1f} | {memory:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sizes", nargs="*", type=int, default=[10_000], help="how many calls")
    sizes = parser.parse_args().sizes
    originals = [make_call(number) for number in range(ORIGINALS)]
    records, size = sum(log.count(b"\n") - 1 for log in originals), sum(map(len, originals))
    print(f"A call has {records / ORIGINALS:,.0f} records and {size / ORIGINALS / 1000:.0f} kB on average.\n")
    print("| Calls | Run | Logs read | Seconds | CPU seconds | Largest process, MiB |\n|---|---|---|---|---|---|")
    for calls in sizes:
        with tempfile.TemporaryDirectory(prefix="turnlog-fleet-") as name:
            folder = Path(name)
            for number, log in enumerate(originals):
                (folder / f"{number}").write_bytes(log)
            for number in range(calls):
                (shelf := folder / "logs" / f"{number // 1000}").mkdir(parents=True, exist_ok=True)
                os.link(folder / f"{number % ORIGINALS}", shelf / f"call-{number}.jsonl")
            measure("first", calls, folder)
            measure("again", calls, folder)
            measure("again, with `--parquet`", calls, folder, "--parquet", str(folder / "tables"))


if __name__ == "__main__":
    main()
