"""Takes one sample of one client in this process, and prints it as JSON."""

import asyncio
import gc
import importlib
import json
import random
import resource
import statistics
import sys
import threading
import time
import tracemalloc
from array import array
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from pathlib import Path

from layers import time_layers
from workload import (
    BYTES_PER_MS,
    MIC_FRAME_MS,
    STAGGER_MS,
    STAMP_BYTES,
    TURN_MS,
    WARM_UP,
    WARM_UP_MS,
    Job,
    Line,
    Sample,
    even_noise,
    sound,
)

PATIENCE_SECONDS = 60
EARLY_TURN = 10
COUNTED_TURNS = 5
OPEN_FRAMES = 200
PEAKS = {"quiet": 32, "loud": 8000}  # about -60 and -12 dBFS


class Call:
    line: Line

    def __init__(self, job: Job, microphone: list[bytes]) -> None:
        self._job, self._microphone = job, microphone
        self.sent = self.heard = self.turns = 0
        self.delays_ns = array("q")
        self._all_heard = asyncio.Event()
        self._expected = 0

    def on_audio(self, data: bytes) -> None:
        if self._job.paced:
            self.delays_ns.append(time.monotonic_ns() - int.from_bytes(data[:STAMP_BYTES]))
        self.heard += len(data)
        if self.heard >= self._expected:
            self._all_heard.set()

    async def turn(self, *, warm_up: bool = False) -> None:
        self.turns += 1
        ms, text = (WARM_UP_MS, WARM_UP) if warm_up else (TURN_MS, f"Where is parcel number {self.turns}?")
        frames = self._microphone[: ms // self._job.mic_frame_ms]
        self._expected += ms * BYTES_PER_MS
        self._all_heard.clear()
        async with asyncio.timeout(PATIENCE_SECONDS):
            if self._job.paced and not warm_up:
                await asyncio.gather(self._speak_in_time(frames, self._job.mic_frame_ms), self.line.ask(text))
            else:
                for frame in frames:
                    await self.line.send_audio(frame)
                await self.line.ask(text)
            await self._all_heard.wait()
        self.sent += ms * BYTES_PER_MS
        if self.heard != self._expected:
            raise RuntimeError(f"{self.heard} bytes of audio came out, not {self._expected}")

    async def leave_microphone_open(self, frame: bytes, count: int) -> None:
        """Each frame is a new object, as a real microphone's is, so those that are kept take memory."""
        await self._speak_in_time((bytes(memoryview(frame)) for _ in range(count)), MIC_FRAME_MS)
        self.sent += count * len(frame)

    async def _speak_in_time(self, frames: Iterable[bytes], frame_ms: int) -> None:
        due, step = time.monotonic(), frame_ms / 1000
        for frame in frames:
            await self.line.send_audio(frame)
            due += step
            await asyncio.sleep(due - time.monotonic())


class Worker:
    """A method per `Job.measure`."""

    def __init__(self, job: Job, url: str) -> None:
        self.job = job
        self.calls: list[Call] = []
        self._dial = importlib.import_module(f"client_{job.client}").prepare(job, url)
        self._microphone = sound(job.mic_frame_ms)
        if job.open_microphone == "quiet":  # or what follows the turns would be kept as the end of speech
            self._microphone = [even_noise(PEAKS["quiet"], job.mic_frame_ms)] * len(self._microphone)

    @asynccontextmanager
    async def open(self, count: int) -> AsyncIterator[list[Call]]:
        """Each call is held by a task of its own, as in a server."""

        async def hold(call: Call) -> None:
            async with self._dial(call.on_audio) as call.line:
                connected.release()
                await finished.wait()

        calls = [Call(self.job, self._microphone) for _ in range(count)]
        self.calls += calls
        connected, finished = asyncio.Semaphore(0), asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            for call in calls:
                tasks.create_task(hold(call))
                await connected.acquire()
            await asyncio.sleep(0.05)  # some clients are still shaking hands
            yield calls
            await asyncio.sleep(0.05)  # and some still have audio to send
            finished.set()

    async def speed(self) -> Sample:
        async def talk(call: Call, wait_ms: float) -> float:
            await asyncio.sleep(wait_ms / 1000)
            for _ in range(job.turns):
                await call.turn()
            return (time.monotonic() - began) * 1000 - wait_ms - job.turns * TURN_MS

        job, chance = self.job, random.Random(0)
        async with self.open(job.calls) as calls:
            gc.collect()
            cpu, began = time.process_time(), time.monotonic()
            overruns = await asyncio.gather(*(talk(call, chance.uniform(0, STAGGER_MS) * job.paced) for call in calls))
            cpu, threads = time.process_time() - cpu, threading.active_count()
        sample = {"cpu_ms": cpu * 1000 / (job.calls * job.turns * TURN_MS / 1000), "threads": threads}
        if job.paced:
            delays = [delay / 1e6 for call in calls for delay in call.delays_ns]
            centiles = statistics.quantiles(delays, n=100)
            sample |= {"p50_ms": centiles[49], "p99_ms": centiles[98], "overrun_ms": max(overruns)}
        return sample

    async def profile(self) -> Sample:
        seconds, job = time_layers(), self.job
        sample = await self.speed()
        return sample | {layer: spent * 1e6 / (job.calls * job.turns * TURN_MS) for layer, spent in seconds.items()}

    async def memory_per_call(self) -> Sample:
        before = self._memory_kib()
        async with self.open(self.job.calls) as calls:
            for call in calls * self.job.turns:  # one at a time: a burst of them all would measure socket buffers
                await call.turn()
            if level := self.job.open_microphone:
                frame = even_noise(PEAKS[level], MIC_FRAME_MS)
                # Their lengths differ, or all would be caught at the same point between two prunings.
                counts = (OPEN_FRAMES + number % 25 for number in range(len(calls)))
                await asyncio.gather(*(call.leave_microphone_open(frame, next(counts)) for call in calls))
            return {"kib": (self._memory_kib() - before) / len(calls)}

    async def memory_per_turn(self) -> Sample:
        async with self.open(1) as (call,):
            await _until_turn(call, EARLY_TURN)
            before = self._memory_kib()
            await _until_turn(call, self.job.turns)
            return {"kib": (self._memory_kib() - before) / (self.job.turns - EARLY_TURN)}

    async def work(self) -> Sample:
        async with self.open(1) as (call,):
            return {"early": await _calls_made(call, EARLY_TURN), "late": await _calls_made(call, self.job.turns)}

    async def ageing(self) -> Sample:
        """The last tenth of a long call against a new call, turn and turn about, so that drift cancels."""
        tenth, old_cpu, new_cpu = self.job.turns // 10, 0.0, 0.0
        async with self.open(2) as (old, new):
            await _until_turn(old, EARLY_TURN)
            before = self._memory_kib()
            await _until_turn(old, self.job.turns - tenth)
            kib = (self._memory_kib() - before) / (old.turns - EARLY_TURN)
            for _ in range(tenth):
                old_cpu += await _cpu_of_turn(old)
                new_cpu += await _cpu_of_turn(new)
        return {"old_ms": old_cpu * 1000 / tenth, "new_ms": new_cpu * 1000 / tenth, "kib": kib}

    def _memory_kib(self) -> float:
        gc.collect()
        if self.job.traced:
            return tracemalloc.get_traced_memory()[0] / 1024
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1024


async def _until_turn(call: Call, turn: int) -> None:
    while call.turns < turn:
        await call.turn()


async def _cpu_of_turn(call: Call) -> float:
    began = time.process_time()
    await call.turn()
    return time.process_time() - began


async def _calls_made(call: Call, turn: int) -> int:
    """Of Python and C functions. The least of the turns up to `turn`: an extra read or a timer only ever adds."""

    def count(frame: object, event: str, argument: object) -> None:
        counts[-1] += event in ("call", "c_call")

    counts: list[int] = []
    await _until_turn(call, turn - COUNTED_TURNS)
    while call.turns < turn:
        counts.append(0)
        sys.setprofile(count)
        await call.turn()
        sys.setprofile(None)
    return min(counts)


async def take_sample(job: Job, url: str) -> Sample:
    worker = Worker(job, url)
    async with worker.open(1) as (call,):  # lazy imports and caches are not what a call costs
        await call.turn(warm_up=True)
    if job.traced:
        tracemalloc.start()
    sample: Sample = await getattr(worker, job.measure)()
    calls = worker.calls
    return sample | {"mic_bytes": sum(call.sent for call in calls), "reply_bytes": sum(call.heard for call in calls)}


def main() -> None:
    job = Job(**json.loads(sys.argv[1]))
    run = importlib.import_module("uvloop").run if job.uvloop else asyncio.run
    print(json.dumps(run(take_sample(job, sys.argv[2]))))


if __name__ == "__main__":
    main()
