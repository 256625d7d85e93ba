"""Measures that need no server. Each runs in a fresh process and prints JSON."""

import collections
import json
import re
import sys
import time
from pathlib import Path

import msgspec

import turnlog


def repeat_log(source: Path, target: Path, events: int) -> tuple[int, int]:
    """Write the turns of a real log over and over, under new ids. Returns how many events and turns that makes."""
    header, *lines = source.read_text().splitlines()
    kinds = [json.loads(line)["event"]["type"] for line in lines]
    first = kinds.index("input.queued")
    last = min(kinds.index(kind) for kind in ("playback.cut", "session.ended") if kind in kinds)  # the hang-up
    turns = [re.sub(r'"((?:in|resp)_\w+)"', r'"\1_#"', line[line.index('"event"') :]) for line in lines[first:last]]
    seq, copies = first, -(-events // len(turns))
    with target.open("w") as file:
        file.writelines(f"{line}\n" for line in [header, *lines[:first]])
        for copy in map(str, range(copies)):
            for rest in turns:
                file.write(f'{{"seq":{seq},"at":{1 + seq / 8},{rest.replace("#", copy)}\n')
                seq += 1
    return seq, copies * kinds.count("input.queued")


def time_replay(path: str, turns: int) -> dict[str, float]:
    """The floor parses each line as JSON, and keeps nothing."""
    began = time.process_time()
    with open(path, "rb") as file:
        collections.deque(map(msgspec.json.decode, file), maxlen=0)
    parsed = time.process_time()
    entries = len(turnlog.replay(path).history)
    if entries != 2 * turns:
        raise RuntimeError(f"{turns} turns were replayed as {entries} entries")
    return {"floor_seconds": parsed - began, "seconds": time.process_time() - parsed}


if __name__ == "__main__":
    print(json.dumps(time_replay(sys.argv[1], int(sys.argv[2]))))
