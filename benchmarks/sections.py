"""What is measured, at what size, and against which target."""

import json
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from operator import sub, truediv

from layers import LAYERS
from offline import repeat_log
from rig import FILE, HERE, Rig
from table import HEADINGS, Row, Target, compared, judged
from worker import EARLY_TURN
from workload import TURN_MS, Job, Sample

PEERS = {
    "pydantic_ai": ("pydantic-ai-slim[openai]==2.82.0", "websockets==17.4"),
    "agents": ("openai-agents==0.28.0",),
    "livekit": ("livekit-agents==1.8.10", "livekit-plugins-openai==1.8.9"),
}
IMPORTS = {
    "floor": "websockets.asyncio.client, msgspec",
    "turnlog": "turnlog",
    "pydantic_ai": "pydantic_ai.realtime.openai",
    "agents": "agents.realtime",
    "livekit": "livekit.plugins.openai.realtime",
}
BASELINE = "28d5aff"  # the release that capacity is compared with
STORE_THREADS = 13
CAPACITY_DELAY_MS = 20
CAPACITY_LAG_MS = 250  # an end that is this far behind the clock is not keeping up
LONG_FRAME_MS = 500  # of the microphone, where only what a turn leaves behind matters

MS, KIB, TIMES = "{:.2f} ms", "{:.1f} KiB", "{:.2f}x"


def _of(samples: list[Sample], key: str) -> list[float]:
    return [sample[key] for sample in samples]


def _cpu(measure: str, floor: list[Sample], ours: list[Sample], most: float | None = None) -> Row:
    target = Target(most) if most else None
    return compared(measure, _of(floor, "cpu_ms"), _of(ours, "cpu_ms"), MS, truediv, TIMES, target)


def _delay(measure: str, floor: list[Sample], ours: list[Sample], most: float | None = None, at: str = "p99_ms") -> Row:
    target = Target(most) if most else None
    return compared(measure, _of(floor, at), _of(ours, at), MS, sub, "{:+.2f} ms", target)


def _paced_job(rig: Rig) -> Job:
    return Job(paced=True, calls=rig.size(50, 3))


def _unpaced_job(rig: Rig) -> Job:
    return Job(turns=rig.size(40, 3), log=FILE)


def _per_call_job(rig: Rig) -> Job:
    return Job(measure="memory_per_call", calls=rig.size(100, 5), turns=2, mic_frame_ms=LONG_FRAME_MS)


def _floor(job: Job) -> Job:
    return replace(job, client="floor", log=None)


def paced(rig: Rig) -> Iterator[Row]:
    job = _paced_job(rig)
    logged, batched = replace(job, log=FILE), replace(job, mic_batch_ms=100)
    jobs = {"batching floor": _floor(batched), "batch": batched, "plain": job, "floor": _floor(job), "log": logged}
    jobs |= {"uvloop": replace(logged, uvloop=True), "uvloop floor": _floor(replace(job, uvloop=True))}
    got = rig.interleave(jobs, 5)
    yield _cpu(f"CPU per call-second, {job.calls} calls in real time", got["floor"], got["plain"], 1.15)
    yield _cpu("the same with the file log", got["floor"], got["log"], 0.9)
    yield _cpu("the same with the file log, on uvloop", got["floor"], got["uvloop"], 0.75)
    yield _cpu("the same for the floor, if it is on uvloop too", got["floor"], got["uvloop floor"])
    yield _cpu("the same with `mic_batch_ms=100`", got["floor"], got["batch"], 0.7)
    yield _cpu("the same for the floor, if it batches too", got["floor"], got["batching floor"])
    yield _delay("audio delay, median", got["floor"], got["plain"], at="p50_ms")
    yield _delay("audio delay, p99", got["floor"], got["plain"], 0.5)
    yield _delay("the same with the file log", got["floor"], got["log"])


def unpaced(rig: Rig) -> Iterator[Row]:
    job = _unpaced_job(rig)
    got = rig.interleave({"floor": _floor(job), "log": job}, 5)
    yield _cpu("CPU per call-second, unpaced, with the file log", got["floor"], got["log"], 1.0)


def memory(rig: Rig) -> Iterator[Row]:
    per_turn = Job(measure="memory_per_turn", turns=rig.size(500, 20), log=FILE, mic_frame_ms=LONG_FRAME_MS)
    per_call = _per_call_job(rig)
    for measure, job, most in (
        ("resident memory per open call after two turns, without its audio", per_call, 40),
        ("the same with the file log", replace(per_call, log=FILE), None),
        ("the same with the audio that is kept of a quiet line", replace(per_call, open_microphone="quiet"), 40),
        ("the same with the audio that is kept of a loud line", replace(per_call, open_microphone="loud"), None),
        ("resident memory per turn, with the file log", per_turn, 3),
        ("the same by tracemalloc", replace(per_turn, traced=True, turns=rig.size(150, 20)), 3),
    ):
        got = rig.interleave({"floor": _floor(job), "ours": job}, 1)
        floor, ours = _of(got["floor"], "kib"), _of(got["ours"], "kib")
        yield compared(measure, floor, ours, KIB, sub, "{:+.1f} KiB", Target(most) if most else None)


def work(rig: Rig) -> Iterator[Row]:
    # With few microphone frames, their constant cost cannot hide a growing one.
    job = Job(measure="work", turns=rig.size(500, 20), log=FILE, one_write=True, mic_frame_ms=LONG_FRAME_MS)
    floor = rig.sample(_floor(job))
    for measure, ours in (
        (f"function calls in turn {job.turns} over turn {EARLY_TURN}", rig.sample(job)),
        ("the same, reading `history` each turn", rig.sample(replace(job, reads_history=True))),
    ):
        counts = (f"{sample['late']:,} / {sample['early']:,}" for sample in (floor, ours))
        yield judged(measure, next(counts), next(counts), [ours["late"] / ours["early"]], TIMES, Target(1.05))


def _import_ms(rig: Rig, client: str, modules: str, loaded: str = "asyncio") -> float:
    code = f"import time, {loaded}; began = time.process_time(); import {modules}; print(time.process_time() - began)"
    return float(rig.python(client, "-c", code)) * 1000


def imports(rig: Rig) -> Iterator[Row]:
    whole = "turnlog, turnlog.adapters.realtime, turnlog._transport.socket_asyncio"
    for measure, modules, loaded, target in (
        ("`import turnlog`, in a process that has asyncio", "turnlog", "asyncio", Target(120)),
        ("the same with the adapter and socket that the first call loads", whole, "asyncio", None),
        ("`import turnlog` as a process's first import", "turnlog", "sys", None),
    ):
        _, *rounds = [
            [_import_ms(rig, "turnlog", names, loaded) for names in (IMPORTS["floor"], modules)]
            for _ in range(1 + rig.rounds(7))
        ]
        floor, ours = zip(*rounds, strict=True)  # the round that was dropped wrote the bytecode
        yield judged(
            measure, f"{statistics.median(floor):.0f} ms", _times_floor(floor, ours), ours, "{:.0f} ms", target
        )


def _times_floor(floor: Sequence[float], ours: Sequence[float]) -> str:
    return f"{statistics.median(map(truediv, ours, floor)):.2f}x the floor's time"


def _long_log(rig: Rig, events: int) -> Callable[[], Sample]:
    """Write a log, and return what times a replay of it in microseconds an event."""
    source, path = rig.folder / "source-1.jsonl", rig.folder / f"{events}.jsonl"
    if not source.exists():
        rig.sample(Job(turns=10, log=str(rig.folder / "source-{}.jsonl")))  # call 0 is the warm-up
    count, turns = repeat_log(source, path, events)

    def time_it() -> Sample:
        seconds = json.loads(rig.python("turnlog", str(HERE / "offline.py"), str(path), str(turns)))
        return {"floor": seconds["floor_seconds"] * 1e6 / count, "ours": seconds["seconds"] * 1e6 / count}

    return time_it


def replay(rig: Rig) -> Iterator[Row]:
    time_it = _long_log(rig, events := rig.size(100_000, 2000))
    got = [time_it() for _ in range(rig.rounds(5))]
    floor, ours = _of(got, "floor"), _of(got, "ours")
    floor_rate, rates = f"{1e6 / statistics.median(floor):,.0f}", [1e6 / micros for micros in ours]
    measure = f"events replayed a second, from a file of {events:,}"
    yield judged(measure, floor_rate, _times_floor(floor, ours), rates, "{:,.0f}", Target(200_000, at_least=True))


def variants(rig: Rig) -> Iterator[Row]:
    job = _paced_job(rig)
    with rig.redis() as redis:
        for name, ours, most in (
            ("Gemini", replace(job, provider="gemini"), None),
            ("GPT-Live", replace(job, provider="gpt-live"), 1.0),
            ("TLS", replace(job, tls=True), None),
            ("Redis store", replace(job, log=redis) if redis else None, 1.2),
        ):
            if ours is None:
                yield Row(name, "", "", "not measured: `redis-server` is not installed")
                continue
            got = rig.interleave({"floor": _floor(ours), "ours": ours}, 3)
            yield _cpu(f"{name}: CPU per call-second, {job.calls} calls in real time", got["floor"], got["ours"], most)
            yield _delay(f"{name}: audio delay, p99", got["floor"], got["ours"])
            if ours.log:
                more = map(sub, _of(got["ours"], "threads"), _of(got["floor"], "threads"))
                yield judged(f"{name}: threads for all those calls", "", "", [*more], "{:.0f}", Target(STORE_THREADS))


class _CapacitySearch:
    """Doubles the calls until they are too many, then halves the gap."""

    def __init__(self, job: Job) -> None:
        self._job, self._too_many = job, 0
        self.held = 0
        self._at_held = self._at_too_many = ""

    def step(self, rig: Rig) -> None:
        calls, got = self._job.calls, rig.sample(self._job)
        server_kept_up = got["server_lag_ms"] < CAPACITY_LAG_MS
        seen = f"{calls}: p99 {got['p99_ms']:.1f} ms, {got['cpu_ms'] * calls / 10:.0f}% of a core"
        if got["p99_ms"] < CAPACITY_DELAY_MS and got["overrun_ms"] < CAPACITY_LAG_MS and server_kept_up:
            self.held, self._at_held = calls, seen
        else:
            self._too_many, self._at_too_many = calls, seen if server_kept_up else f"{calls}: the server fell behind"
        calls = max(1, (self.held + self._too_many) // 2) if self._too_many else 2 * calls
        self._job = replace(self._job, calls=calls)

    def row(self, measure: str) -> Row:
        seen = "; ".join(filter(None, [self._at_held, self._at_too_many]))
        return Row(measure, "", seen, f"{self.held}" if self._too_many else f"{self.held} or more")


def capacity(rig: Rig) -> Iterator[Row]:
    """The searches take their steps in turn, so that a drift favours none."""
    job = Job(paced=True, calls=rig.size(256, 4))
    ours, on_uvloop = _CapacitySearch(job), _CapacitySearch(replace(job, uvloop=True))
    baseline = _CapacitySearch(replace(job, commit=BASELINE)) if rig.check_out(BASELINE) else None
    for _ in range(rig.size(5, 2)):
        for search in filter(None, [baseline, ours, on_uvloop]):
            search.step(rig)
    yield ours.row(f"calls that one core holds with p99 delay under {CAPACITY_DELAY_MS} ms")
    yield on_uvloop.row("the same on uvloop")
    measure = f"the same at commit {BASELINE}, on asyncio"
    yield baseline.row(measure) if baseline else Row(measure, "", "", "not measured: git does not have the commit")
    if baseline and baseline.held:
        ratio = [ours.held / baseline.held]
        yield judged("calls held on asyncio, over that commit's", "", "", ratio, TIMES, Target(1.4, at_least=True))


def linearity(rig: Rig) -> Iterator[Row]:
    turns = rig.size(10 * 3600 * 1000 // TURN_MS, 40)
    job = Job(measure="ageing", turns=turns, log=FILE, reads_history=True, one_write=True, mic_frame_ms=LONG_FRAME_MS)
    got = rig.sample(job)
    measure = f"CPU per turn in the last tenth of a {turns * TURN_MS / 3.6e6:.2g}-hour call, over a new call"
    costs = f"{MS.format(got['old_ms'])} / {MS.format(got['new_ms'])}"
    yield judged(measure, "", costs, [got["old_ms"] / got["new_ms"]], TIMES)
    yield judged("resident memory per turn of that call", "", "", [got["kib"]], KIB)

    events = rig.size(100_000, 2000)
    time_usual, time_long = _long_log(rig, events), _long_log(rig, 10 * events)
    before, long, after = time_usual(), time_long(), time_usual()
    usual = {key: (before[key] + after[key]) / 2 for key in long}
    floor, ours = (f"{long[key]:.2f} µs / {usual[key]:.2f} µs" for key in ("floor", "ours"))
    measure = f"replay time per event, of {10 * events:,} over {events:,}"
    yield judged(measure, floor, ours, [long["ours"] / usual["ours"]], TIMES)


PROFILE_HEADINGS = ("layer", "by default", "with `mic_batch_ms=100`")


def profile(rig: Rig) -> Iterator[Sequence[str]]:
    job = replace(_paced_job(rig), measure="profile", turns=rig.size(2, 1))
    got = [rig.sample(job), rig.sample(replace(job, mic_batch_ms=100))]
    for layer in LAYERS:
        yield layer, *(MS.format(sample[layer]) for sample in got)
    rest = (sample["cpu_ms"] - sum(sample[layer] for layer in LAYERS) for sample in got)
    yield "the event loop, and the app's timers and tasks", *map(MS.format, rest)
    yield "all, with the cost of this timing", *(MS.format(sample["cpu_ms"]) for sample in got)


PEER_HEADINGS = ("library", "CPU in real time", "CPU unpaced", "p99 delay", "memory per call", "import")


def peers(rig: Rig) -> Iterator[Sequence[str]]:
    """Every figure but the import is set against the floor. turnlog has its default log, in memory."""
    for client, requirements in PEERS.items():
        rig.install(client, requirements)
    clients = "pydantic_ai", "agents", "floor", "turnlog", "livekit"  # the floor in the middle, near to all
    for client in clients:
        _import_ms(rig, client, IMPORTS[client])  # writes the bytecode
    few_calls = replace(_per_call_job(rig), calls=rig.size(50, 5))
    timed, hurried, sized = (
        rig.interleave({client: replace(job, client=client) for client in clients}, rounds)
        for job, rounds in ((_paced_job(rig), 3), (Job(turns=rig.size(15, 2)), 3), (few_calls, 1))
    )
    for client in ("turnlog", *PEERS):
        kib = _of(sized["floor"], "kib"), _of(sized[client], "kib")
        yield (
            PEERS[client][0].replace("==", " ") if client in PEERS else client,
            _cpu("", timed["floor"], timed[client]).result,
            _cpu("", hurried["floor"], hurried[client]).result,
            _delay("", timed["floor"], timed[client]).result,
            compared("", *kib, KIB, sub, "{:+.0f} KiB").result,
            f"{_import_ms(rig, client, IMPORTS[client]):,.0f} ms",
        )


Section = Callable[[Rig], Iterator[Sequence[str]]]
TABLES: list[tuple[str, Sequence[str], list[Section]]] = [
    ("Targets", HEADINGS, [paced, unpaced, memory, work, imports, replay]),
    ("Other protocols, stores and sizes", HEADINGS, [variants, capacity, linearity]),
    ("CPU per call-second in real time, by layer", PROFILE_HEADINGS, [profile]),
    ("Peers, against the floor", PEER_HEADINGS, [peers]),
]
