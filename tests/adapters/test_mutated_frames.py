"""Whatever happens to a call's frames, nothing crashes, nothing hangs, and the log replays.

TURNLOG_MUTATION_RUNS sets the number of seeds for each provider.
"""

import copy
import json
import os
import random
import warnings
from contextlib import suppress

import pytest
from support import PROVIDERS

import turnlog
from turnlog import events as ev
from turnlog._capture.importing import import_capture
from turnlog.simulation.providers import provider_named
from turnlog.simulation.servers import sound
from turnlog.simulation.world.app import App
from turnlog.simulation.world.world import World
from turnlog.stores import MemoryStore

SEEDS = range(int(os.environ.get("TURNLOG_MUTATION_RUNS", "6")))
REPLY_TIMEOUT = 20
ODD_VALUES = [
    *(None, True, False, 0, -1, 1.5, 2**63 - 1, -(2**63), 10**30, 10**400, 1e308, -1e308),
    *("", " ", "x", "0", "-1s", "nans", "1e999s", "\ud83d", "\x00", "²", "audio/pcm;rate=0", "AA==", "{", "[]"),
    *([], [None], [[]], [{}], ["x"], {}, {"type": None}, {"type": []}, {"": {}}),
]


def places(value):
    """Every (container, key) inside a JSON value."""
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


class Mutator:
    """Turns each frame into none, one or several."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.rate = self.random.choice([0.05, 0.15, 0.4])
        self.seen, self.held = [], []

    def __call__(self, frame):
        self.seen.append(frame)
        if self.random.random() > self.rate:
            held, self.held = self.held, []
            return [frame, *held]
        match self.random.choice(["drop", "repeat", "delay", "change", "change", "change", "both"]):
            case "repeat":
                return [frame, self.random.choice([frame, *self.seen[-20:]])]
            case "delay":
                self.held.append(frame)
            case "change":
                return [self.changed(frame)]
            case "both":
                return [self.changed(frame), frame]
        return []

    def changed(self, frame):
        frame = copy.deepcopy(frame)
        if spots := list(places(frame)):
            container, key = self.random.choice(spots)
            others = list(places(self.random.choice(self.seen))) or spots
            other, other_key = self.random.choice([spot for spot in others if spot[1] == key] or others)
            if (roll := self.random.random()) < 0.2:
                del container[key]
            else:
                container[key] = copy.deepcopy(other[other_key] if roll < 0.45 else self.random.choice(ODD_VALUES))
        return frame


class Tampered:
    """Stands between the simulated network and a session's listener."""

    def __init__(self, listener, tamper):
        self.listener, self.tamper, self.on_closed, self.on_pong = (
            listener,
            tamper,
            listener.on_closed,
            listener.on_pong,
        )

    def on_frames(self, frames):
        self.listener.on_frames([json.dumps(new).encode() for old in frames for new in self.tamper(json.loads(old))])


class TamperedCall:
    """A simulated call with no invariants, since the provider's truth is no longer what the session is told."""

    def __init__(self, provider, **settings):
        self.world, self.tamper = World(), lambda frame: [frame]
        self.app, dial = App(self.world), self.world.dial
        self.world.dial = lambda endpoint, listener: dial(endpoint, Tampered(listener, lambda f: self.tamper(f)))
        settings |= {"tools": [self.app.tool()], "record": "frames", "reply_timeout": REPLY_TIMEOUT}
        self.do(self.app.hold_open(turnlog.connect(provider_named(provider).model, **settings)))
        self.session = self.app.session

    def do(self, coroutine):
        self.app.start(coroutine)
        self.world.settle()

    def finish_tools(self):
        for job in self.app.runs:
            if not job.outcome.done():
                job.outcome.set_result("found")

    def step(self, chance):
        world, session, format = self.world, self.session, self.session.input_format
        moves = world.server.possible_moves() if world.pipe else []
        action = chance.choice(["move"] * 12 + ["send", "send", "audio", "commit", "tools", "tools", "wait", "rare"])
        if action == "move" and moves:
            getattr(world.server, chance.choices(moves, [world.server.MOVES[move].weight for move in moves])[0])()
        elif action in ("send", "commit"):
            sending = session.send(f"message {world.next_tick()}") if action == "send" else session.commit_audio()
            self.do(self.app.queue(sending, None, True))
        elif action == "audio":
            self.do(session.send_audio(sound.hum(200, format.encoding, format.rate)))
        elif action == "tools":
            self.finish_tools()
        elif action == "rare":
            world.drop() if chance.random() < 0.5 else self.do(session.interrupt())
        else:
            world.advance(chance.choice([0.1, 0.1, 1, 4]), step=1)
        world.settle()

    def finish(self):
        """The provider falls silent, so every wait must end by a timeout at the latest."""
        self.tamper = lambda frame: [frame]
        for _ in range(12):
            self.finish_tools()
            if all(wait.done for wait in self.app.waits):
                break
            self.world.advance(REPLY_TIMEOUT, step=REPLY_TIMEOUT)
        hung = [wait for wait in self.app.waits if not wait.done]
        self.do(self.session.close())
        self.world.advance(12, step=4)
        ended = self.app.ended
        self.world.close()
        for error in [self.app.error, *self.app.unexpected]:
            if error and ("turnlog failed" in str(error) or not isinstance(error, turnlog.TurnlogError)):
                raise error.__cause__ or error
        assert ended
        assert not hung


def random_call(provider, seed, tamper=None):
    chance = random.Random(seed)
    push_to_talk = provider != "gpt-live" and chance.random() < 0.3
    call = TamperedCall(provider, turn_detection=None if push_to_talk else "server_vad")
    call.tamper = tamper or call.tamper
    try:
        for _ in range(60):
            call.step(chance)
    finally:
        call.finish()
    return call.session


def capture_of(session):
    provider, _, model = session.model.partition(":")
    lines = []
    for record in turnlog.replay(session.log).records():
        if isinstance(event := record.event, ev.FrameRecorded):
            line = {"dir": event.direction, "frame": json.loads(event.frame), "at": record.at}
            is_silence = "A" * 1000 in event.frame  # GPT-Live streams it both ways, and it would crowd out the rest
            lines += [] if is_silence and record.seq % 10 else [line]
        elif isinstance(event, ev.ConnectionDropped):
            lines.append({"dir": "close", "code": event.close_code, "at": record.at})
    return {"provider": provider, "model": model}, lines


def imported(source):
    if isinstance(source, list):
        source = MemoryStore([json.dumps(line).encode() for line in source])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the frames that were passed over
        import_capture(source, log := MemoryStore())
    return read_back(log)


def read_back(log):
    replay = turnlog.replay(log)
    assert isinstance(list(replay.records())[-1].event, ev.SessionEnded)
    assert not replay.owed
    assert not replay.pending
    turnlog.to_transcript(replay.history)
    turnlog.to_messages(replay.history)
    return replay


def check_live(provider, seed):
    session = random_call(provider, seed, Mutator(seed))
    replay = read_back(session.log)
    assert (replay.history, replay.usage) == (session.history, session.usage)
    imported(session.log)


def check_import(provider, seed):
    header, lines = capture_of(random_call(provider, seed))
    for variant in range(4):
        mutate = Mutator(f"{seed}/{variant}")
        mutated = []
        for line in lines:
            mutated += [line | {"frame": frame} for frame in mutate(line["frame"])] if "frame" in line else [line]
        imported([header, *mutated])
    with suppress(turnlog.LogError):  # damage outside a frame is refused
        imported([header, *(new for line in lines for new in mutate(line))])


@pytest.mark.parametrize("check", [check_live, check_import])
@pytest.mark.parametrize("provider", PROVIDERS)
def test_mutated_dropped_repeated_and_reordered_frames(provider, check):
    for seed in SEEDS:
        try:
            check(provider, seed)
        except Exception as error:
            error.add_note(f"Run it again with {check.__name__}({provider!r}, {seed}).")
            raise


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_lone_surrogate_does_not_lose_its_frame(provider):
    call = TamperedCall(provider)
    call.tamper = lambda frame: [json.loads(json.dumps(frame).replace("HALF", r"\ud83d"))]
    call.do(call.session.send("Hi"))
    server = call.world.server
    for _ in range(100):
        if server.MOVES["say"].when(server):
            break
        server.proceed()
        call.world.advance(0.1)
    server.say("before HALF after")
    call.world.advance(1)
    call.finish()

    assert "before \ufffd after" in turnlog.to_transcript(call.session.history)
    assert "before \ufffd after" in turnlog.to_transcript(imported(call.session.log).history)


@pytest.mark.parametrize("rate", [True, 10**400], ids=["true", "huge"])
def test_found_by_fuzzing_a_rate_that_is_no_rate(rate):
    audio = {"format": {"type": "audio/pcm", "rate": rate}}
    update = {"type": "session.update", "session": {"audio": {"input": audio, "output": audio}}}
    replay = imported([{"provider": "openai"}, {"dir": "send", "frame": update}])
    setups = [record.event.setup for record in replay.records() if isinstance(record.event, ev.SessionConfigured)]
    assert all(setup.input_format.rate == 24000 for setup in setups)


def answered_with(provider, respell):
    """A typed question, whose frames have each number of a bill respelled."""

    def tamper(frame):
        bills = [holder[key] for holder, key in places(frame) if key in ("usage", "usageMetadata")]
        for holder, key in [place for bill in bills for place in places(bill)]:
            holder[key] = respell(key, holder[key]) if isinstance(holder[key], int) else holder[key]
        return [frame]

    return answered(provider, tamper)


def answered(provider, tamper):
    call = TamperedCall(provider)
    call.tamper = tamper
    call.do(call.app.queue(call.session.send("Hi"), None, True))
    for _ in range(100):
        call.world.server.proceed()
        call.world.advance(0.1)
    [wait] = call.app.waits
    assert (wait.reply.status, wait.reply.error) == ("answered", None)
    call.finish()
    assert imported(call.session.log).usage.by_model == call.session.usage.by_model
    skipped = [r.event for r in turnlog.replay(call.session.log).records() if isinstance(r.event, ev.FrameSkipped)]
    return call.session.usage, skipped


@pytest.mark.parametrize("spelling", [str, float])
@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_count_that_is_spelled_otherwise_is_billed_all_the_same(provider, spelling):
    plain, _ = answered_with(provider, lambda _, count: count)
    assert plain.input_tokens
    assert answered_with(provider, lambda _, count: spelling(count)) == (plain, [])


@pytest.mark.parametrize("odd", [None, "many", "nan", [1], 1.5])
@pytest.mark.parametrize("provider", PROVIDERS)
def test_an_unreadable_count_costs_neither_the_reply_nor_the_other_counts(provider, odd):
    plain, _ = answered_with(provider, lambda _, count: count)
    usage, skipped = answered_with(provider, lambda key, n: odd if key in ("input_tokens", "promptTokenCount") else n)
    assert usage.input_tokens < plain.input_tokens
    assert (usage.output_tokens, usage.input_text_tokens) == (plain.output_tokens, plain.input_text_tokens)
    assert bool(skipped) == (odd is not None)


@pytest.mark.parametrize(
    ("provider", "beside", "odd"),
    [
        ("openai", "status_details", {"status_details": []}),
        ("openai", "status_details", {"metadata": ""}),
        ("xai", "status_details", {"output": {}}),
        ("gemini", "turnComplete", {"turnCompleteReason": 0}),
        ("gemini", "turnComplete", {"interactionStatus": 2}),
        ("gpt-live", "incomplete_details", {"incomplete_details": "none"}),
    ],
)
def test_an_unreadable_detail_does_not_cost_a_reply_its_end_or_its_bill(provider, beside, odd):
    def tamper(frame):
        for holder in [holder for holder, key in places(frame) if key == beside]:
            holder |= odd
        return [frame]

    usage, skipped = answered(provider, tamper)
    assert skipped and usage == answered(provider, lambda frame: [frame])[0]
