"""The sections `silence` and `soak`. Calls mostly wait, so all are made at once, in a process for each library."""

import asyncio
import json
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from rig import HERE, Rig, SampleFailed
from sections import PEERS
from silence_apps import Plan
from silence_caller import Outcome
from silence_server import Call, Connection

FAULTS = {
    "none": "No fault",
    "freeze": "The link freezes",
    "outage": "The provider is down for 20 s (from its return)",
    "fallback": "It stays down, and there is a fallback",
    "drop": "A drop in mid-sentence",
    "rollover": "The connection's time limit",
    "handoff": "A handoff to another model",
    "overload": "Responses fail for a rate limit, for 1 s",
    "stall": "A response stalls (the next question)",
    "endless": "Its end never comes (the next question)",
    "endless_typed": "The same, and that question is typed",
}
_MOVES = "rollover", "handoff"
_WITHOUT_SECOND_MODEL = "pydantic_ai", "agents"
_IMPORT_SECONDS = 5  # allowed for each peer, so that its import slows nobody's calls
_SOAK_SECONDS = 60
_HOG = f"import time\nend = time.monotonic() + {_SOAK_SECONDS}\nwhile time.monotonic() < end: pass\nprint()"

Results = list[tuple[Call, Outcome]]


async def _make_calls(rig: Rig, plans: Mapping[str, list[Plan]], *, hogs: int = 0) -> dict[str, Results]:
    loop, errors = asyncio.get_running_loop(), []
    loop.set_exception_handler(lambda _, context: errors.append(context.get("exception", context)))
    calls = {library: [Call(plan) for plan in plans[library]] for library in plans}
    server = await loop.create_server(lambda: Connection(calls), "127.0.0.1", 0, backlog=4096)
    script, port = str(HERE / "silence_caller.py"), str(server.sockets[0].getsockname()[1])
    start = str(time.monotonic() + _IMPORT_SECONDS * (len(plans) - 1))
    commands = [(library, script, library, port, start, json.dumps(plans[library])) for library in plans]
    commands += [("hog", "-c", _HOG)] * hogs
    printed = await asyncio.gather(*(asyncio.to_thread(rig.python, *command) for command in commands))
    server.close()
    if errors:
        raise SampleFailed(f"the server failed: {errors[0]!r}")
    return {
        library: [(call, Outcome(**outcome)) for call, outcome in zip(calls[library], json.loads(line), strict=True)]
        for library, line in zip(plans, printed, strict=False)
    }


def _flaws(call: Call, outcome: Outcome) -> set[str]:
    fault, flaws = call.plan.fault, set(outcome.flaws)
    is_move = fault in _MOVES
    took_place = call.dials > 1 or outcome.end if is_move else fault == "none" or call.struck_at
    if not (outcome.waits and took_place):
        raise SampleFailed(f"a call did not get as far as its fault: {call.plan}, {outcome}")
    if outcome.end:
        return {outcome.end}
    if is_move or fault == "none":  # nothing is sent again, so each frame must arrive once, even between turns
        distinct = len(set(call.frames))
        flaws |= {"audio lost"} if distinct <= max(call.frames) else set()
        flaws |= {"audio doubled"} if distinct < len(call.frames) else set()
    return flaws


def _cell(results: Results) -> str:
    waits = [max(outcome.waits[1:]) for _, outcome in results if not outcome.end]
    flaws = Counter(flaw for result in results for flaw in sorted(_flaws(*result)))
    figures = [f"{statistics.median(waits):.1f} s ({min(waits):.1f} to {max(waits):.1f})"] if waits else []
    if waits and results[0][0].plan.fault in _MOVES:
        figures.append(f"gap {statistics.median(call.gap for call, _ in results):.1f} s")
    notes = [flaw if count == len(results) else f"{flaw} in {count} of {len(results)}" for flaw, count in flaws.items()]
    return ", ".join(figures + notes) or "has no such feature"


def silence(rig: Rig) -> Iterator[Sequence[str]]:
    """The longest that a caller waits for an answer, from the end of their question."""
    for library, requirements in PEERS.items():
        rig.install(library, requirements)
    rounds = rig.rounds(5)
    every = [
        Plan(fault, number / rounds, 13 if fault == "rollover" else 4, begins=number + row / len(FAULTS))
        for number in range(rounds)
        for row, fault in enumerate(FAULTS)
    ]
    plans = {
        library: [plan for plan in every if not (plan.has_second_model and library in _WITHOUT_SECOND_MODEL)]
        for library in ("turnlog", *PEERS)
    }
    results = asyncio.run(_make_calls(rig, plans)).values()
    for fault, title in FAULTS.items():
        yield title, *(_cell([each for each in library if each[0].plan.fault == fault]) for library in results)


def soak(rig: Rig) -> Iterator[Sequence[str]]:
    """Healthy calls that could be taken for faulty. The few that do freeze show that a switch would be counted."""
    share = rig.size(125, 2)
    kinds = {
        "plain": ("Prompt", share - 1, 9),
        "busy_worker": ("Prompt, and its app blocks all calls for 4 s", 1, 9),
        "long_thinks": ("Thinks of 9 s", share, 3),
        "slow_pongs": ("Pongs 20 s late", share, 9),
        "long_thinks, slow_pongs": ("Both", share, 3),
        "freeze": ("Control: the link does freeze", 5, 9),
    }
    plans = [
        Plan(fault, number / count, questions, begins=10 * number / count, repeats_questions=False)
        for fault, (_, count, questions) in kinds.items()
        for number in range(count)
    ]
    results = asyncio.run(_make_calls(rig, {"turnlog": plans}, hogs=1))["turnlog"]
    for fault, (title, count, questions) in kinds.items():
        calls, outcomes = zip(*(result for result in results if result[0].plan.fault == fault), strict=True)
        switches = sum(len(outcome.drops) for outcome in outcomes)
        unused = sum(call.dials - 1 for call in calls) - switches
        answers = f"{sum(len(outcome.waits) for outcome in outcomes):,} of {count * questions:,}"
        yield title, str(count), answers, str(switches), str(unused)


SILENCE_TABLES = [
    ("The caller's silence", ("fault", "turnlog", *(pins[0].replace("==", " ") for pins in PEERS.values())), [silence]),
    ("Healthy calls under load", ("provider", "calls", "answered", "switches", "standbys not used"), [soak]),
]
