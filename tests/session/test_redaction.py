"""Nothing that `redact=` takes out leaves the session, and the live call has all of it."""

import copy
import functools
import itertools
import json
import logging
import re
import traceback
import typing

import anyio
import pytest
from autopilot_support import Wire, speak, virtual
from autopilot_support import call as simulated_call
from hypothesis import given, settings
from hypothesis import strategies as st
from session.open_call import hold_open
from session.test_otel import Backend

import turnlog
from turnlog import otel
from turnlog._runtime.redaction import TEXT_FIELDS, VALUE_FIELDS
from turnlog._transport.network import NETWORK
from turnlog.core.log import events as ev
from turnlog.core.log.values import Content
from turnlog.simulation import ScriptedCall, explore_app
from turnlog.simulation.autopilot import Autopilot, Script
from turnlog.simulation.providers import PROVIDERS
from turnlog.stores import MemoryStore

FIVE = ["openai", "azure", "xai", "gemini", "gpt-live"]
everywhere = pytest.mark.parametrize("provider", FIVE)
MODEL = "openai:gpt-realtime-2.1"
CARD, DIGITS = "4929 7358 6047 9183", "4929735860479183"
PHRASE = "ЖЩЮ ФЫЭ ЦЯБ"  # no other part of a log has any of its letters, so even one of them is a leak


def redact(text):
    return re.sub(r"\d(?: ?\d){15}", "[card]", text).replace(PHRASE, "[phrase]")


def strings_of(value):
    if isinstance(value, dict):
        return [text for key, member in value.items() for text in (key, *strings_of(member))]
    return [text for member in value for text in strings_of(member)] if isinstance(value, list) else [str(value)]


def assert_clean(log, *others):
    events = [json.loads(line)["event"] for line in itertools.islice(log.read(), 1, None)]
    texts = [*strings_of(events), *others]
    assert [text for text in texts if re.search("|".join([*CARD.split(), *PHRASE.replace(" ", "")]), text)] == []
    pieces = [event["text"] for event in events if event["type"] in ("transcript.extended", "call.arguments")]
    assert not any(pieces)


def said(state):
    return [(entry.kind, entry.text.strip()) for entry in state.history if getattr(entry, "text", "")]


def assert_replays_redacted(session):
    replayed = turnlog.replay(session.log)
    assert said(replayed) == [(kind, redact(text)) for kind, text in said(session)]
    assert [entry.kind for entry in replayed.history] == [entry.kind for entry in session.history]
    assert (replayed.usage, replayed.owed) == (session.usage, session.owed)


async def pay(card: str) -> dict:
    return {"paid": card, "number": int(DIGITS), "amount": 12.5, CARD: [float(DIGITS), True]}


def begin(call, *arguments, **settings):
    hold_open(call, *arguments, **{"redact": redact} | settings)
    call.await_connection()
    return call.session


class Splitting(Wire):
    """Cuts each piece of text that the provider sends into smaller ones."""

    def __init__(self, autopilot, sizes):
        super().__init__(autopilot)
        self.sizes, self.splits = itertools.cycle(sizes), 0

    def dial(self, endpoint, listener):
        self._listener, self.on_closed, self.on_pong = listener, listener.on_closed, listener.on_pong
        return super().dial(endpoint, self)

    def on_frames(self, frames):
        for frame in map(json.loads, frames):
            self._listener.on_frames([json.dumps(piece).encode() for piece in self._pieces(frame)])

    def _pieces(self, frame):
        holder, key = self._text_in(frame)
        if not (text := holder.get(key)):
            return [frame]
        pieces = []
        while text:
            holder[key], text = text[: (size := next(self.sizes))], text[size:]
            pieces.append(copy.deepcopy(frame) | ({"event_id": f"e{self.splits}"} if "event_id" in frame else {}))
            self.splits += 1
        return pieces

    def _text_in(self, frame):
        frame, content = frame.get("event", frame), frame.get("serverContent", {})
        if re.search(r"(text|transcript|transcription|arguments)\.delta$", frame.get("type", "")):
            return frame, "delta"
        return content.get("inputTranscription") or content.get("outputTranscription") or {}, "text"


@everywhere
@settings(max_examples=12, deadline=None)
@given(
    sizes=st.lists(st.integers(1, 24), min_size=1, max_size=8),
    secret=st.sampled_from([CARD, DIGITS, PHRASE]),
    words_per_piece=st.integers(1, 8),
)
def test_however_a_text_is_split_over_frames_no_part_of_it_is_stored(provider, sizes, secret, words_per_piece):
    @virtual
    async def run():
        script = Script([f"It is {secret} thanks"], {"thanks": f"I have {secret} now."}, words_per_piece)
        NETWORK.set(wire := Splitting(Autopilot(PROVIDERS[provider].server(), script), sizes))
        async with turnlog.connect(PROVIDERS[provider].model, api_key="k", url="ws://sim", redact=redact) as session:
            live, replies = session.events(), session.replies()
            await speak(session)
            assert secret in (await anext(replies)).text
            await session.wait_for_idle(2)
        assert wire.splits
        assert said(session) == [("user", f"It is {secret} thanks"), ("assistant", f"I have {secret} now.")]
        assert_clean(session.log)
        assert_replays_redacted(session)
        stored = {(record.seq, record.at, record.event.type) for record in turnlog.replay(session.log).records()}
        assert {(record.seq, record.at, record.event.type) async for record in live} <= stored

    run()


@everywhere
def test_a_tool_gets_the_real_arguments_and_the_model_the_real_result(provider, caplog):
    caplog.set_level(logging.DEBUG, "turnlog")
    with ScriptedCall(provider) as call:
        session = begin(call, tools=[turnlog.tool(pay, approval=True)])
        call.user_says("Take my money")
        call.model_calls("pay", card=CARD)
        call.advance(1)
        call.do(session.approve, next(iter(session._engine.ledger.rounds.unfinished)))
        call.model_says("Done.")
        call.finish()
        assert any(line.startswith("result:") and CARD in line for line in call.received())
    assert_clean(session.log, caplog.text)
    history = turnlog.replay(session.log).history
    assert [made.arguments for entry in history for made in getattr(entry, "tool_calls", ())] == [{"card": "[card]"}]
    assert [entry.output for entry in history if entry.kind == "tool_result"] == [
        {"paid": "[card]", "number": "[card]", "amount": 12.5, "[card]": ["[card]", True]}
    ]


@everywhere
def test_all_that_an_app_can_send_is_redacted(provider):
    past = [
        {"role": "user", "content": CARD},
        {
            "role": "assistant",
            "tool_calls": [{"id": "c", "function": {"name": "pay", "arguments": f'{{"n": {DIGITS}}}'}}],
        },
        {"role": "tool", "tool_call_id": "c", "content": CARD},
    ]
    with ScriptedCall(provider) as call:
        call.autopilot()
        session = begin(call, history=past, instructions=f"The card is {CARD}.", metadata={"card": int(DIGITS), "n": 7})
        for action in (
            lambda: session.send(f"Use {CARD}"),
            lambda: session.send(f"Know {CARD}", role="system"),
            lambda: session.send_keys(f"{DIGITS}#"),
            lambda: session.request_reply(f"Confirm {CARD}"),
            lambda: session.say(f"Is it {CARD}?"),
            lambda: session.say(f"Is it {PHRASE}?", audio=bytes(48000)),
            lambda: session.update(instructions=f"Now it is {CARD}."),
            lambda: session.compact(f"They gave {CARD}.", keep_last=0),
        ):
            call.do(action)
            call.advance(8)
        call.finish()
    assert_clean(session.log)
    assert_replays_redacted(session)
    assert {"keys", "summary", "context"} <= {kind for kind, text in said(session) if redact(text) != text}
    assert turnlog.replay(session.log).metadata == {"card": "[card]", "n": 7}


@virtual
async def test_an_aside_and_its_own_session_are_redacted():
    class Sides(Wire):
        def for_aside(self):
            return Sides(Autopilot(PROVIDERS["openai"].server()))

        def on_session(self, session):
            sessions.append(session)

    sessions = []
    NETWORK.set(Sides(Autopilot(PROVIDERS["openai"].server())))
    async with turnlog.connect(MODEL, api_key="k", url="ws://sim", redact=redact) as session:
        await session.wait_for_reply(await session.send(f"It is {CARD}"))
        assert (await session.aside(f"Is {CARD} valid?")).text == f"You said: Is {CARD} valid?"
    assert len(sessions) == 2
    for each in sessions:
        assert_clean(each.log)


@everywhere
@pytest.mark.parametrize("interruption", ["barge-in", "drop"])
def test_a_number_that_is_cut_short_is_left_out(provider, interruption):
    with ScriptedCall(provider) as call:
        session = begin(call)
        call.user_says("Read it back")
        call.model_starts_saying("Your card is 4929 7358")
        call.drop() if interruption == "drop" else call.user_says("Stop")
        call.finish()
    assert_clean(session.log)
    assert ("assistant", "Your card is […]") in said(turnlog.replay(session.log))


def test_nor_is_it_in_the_text_that_the_next_connection_is_told():
    with ScriptedCall("xai") as call:
        session = begin(call)
        call.user_makes_sound()
        call.provider.user_starts("4929 7358 6047")
        call.provider.transcribe()
        call.drop()
        call.advance(10)
        assert "4929" in str(call.received())
        call.finish()
    assert_clean(session.log)


def test_nor_in_given_words_whose_stream_fails():
    async def stream():
        yield bytes(48 * 1600)
        raise ConnectionError

    with ScriptedCall("openai") as call:
        session = begin(call)
        call.do(session.say, f"Your card is {CARD}, thank you.", stream())
        call.finish()
    assert_clean(session.log)
    assert said(turnlog.replay(session.log)) == [("assistant", "Your card is […]")]


def test_nor_in_a_guardrails_reason():
    async def quote(check):
        return check.text

    with ScriptedCall("openai") as call:
        session = begin(call, guardrails=[turnlog.Guardrail(quote, on=["response"])])
        call.user_says("Read it back")
        call.model_starts_saying("Your card is 4929 7358")
        call.do(session.interrupt)
        call.finish()
    assert_clean(session.log)
    assert "blocked" in [entry.kind for entry in session.history]


@pytest.mark.parametrize("is_over", [False, True])
@pytest.mark.parametrize(
    ("real", "stored"),
    [("Yes", "Yes"), ("Yes it is ЖЩЮ", "Yes it is"), (f"Yes it is {PHRASE} and", "Yes it is [phrase] and")],
)
def test_a_cut_keeps_its_place_in_the_redacted_text(is_over, real, stored):
    with ScriptedCall("openai") as call:
        session = begin(call, output="text")
        call.user_says("Read it back")
        (call.model_says if is_over else call.model_starts_saying)(f"Yes it is {PHRASE} and so on")
        call.do(lambda: session.interrupt(played_chars=len(real)))
        call.finish()
    assert_clean(session.log)
    for state, heard in ((session, real), (turnlog.replay(session.log), stored)):
        assert [entry.heard_text for entry in state.history if entry.kind == "cut"] == [heard]


def test_given_words_that_are_cut_short_leave_no_part():
    with ScriptedCall("openai") as call:
        session = begin(call)
        call.do(session.say, PHRASE, bytes(48000 * 3))
        call.advance(2.5)
        call.do(session.interrupt)
        call.finish()
        assert "assistant: ЖЩЮ ФЫЭ" in call.received()
    assert_clean(session.log)


def test_a_text_that_runs_over_two_parts_of_a_response():
    with ScriptedCall("openai") as call:
        session = begin(call)
        call.user_says("Read it back")
        call.model_starts_saying("It is 4929 7358")
        call.provider.end_message()
        call.model_says("6047 9183 then.")
        call.finish()
    assert_clean(session.log)
    assert_replays_redacted(session)


@pytest.mark.parametrize("raises", [False, True])
def test_a_guardrail_may_quote_what_it_is_shown(raises):
    async def quote(check):
        if raises:
            raise ValueError(f"{check.partial}: {check.text}")
        return f"{check.partial}: {check.text}"

    with ScriptedCall("openai") as call:
        watching = turnlog.Guardrail(quote, mode="monitor", sample_every=1)
        session = begin(call, guardrails=[watching, turnlog.Guardrail(quote, on=["response"])])
        call.user_says(f"It is {CARD}")
        call.model_says(f"Yes {PHRASE} and {CARD}")
        call.finish()
    assert_clean(session.log)
    [blocked] = [entry for entry in turnlog.replay(session.log).history if entry.kind == "blocked"]
    assert blocked.error.message.endswith("False: Yes [phrase] and [card]")


@pytest.mark.parametrize("hidden", [False, True])
def test_exceptions_and_refusals_that_quote_the_call(caplog, hidden):
    async def fail(card: str):
        raise ValueError(f"bad card {card}")

    async def speech():
        raise ValueError(f"cannot say {CARD}")
        yield

    with ScriptedCall("openai") as call:
        session = begin(call, tools=[fail, turnlog.tool(pay, approval=True)], hide_tool_errors=hidden)
        call.do(session.say, "One moment", speech())
        call.user_says("Take my money")
        call.model_calls_together(("fail", {"card": CARD}), ("pay", {"card": CARD}))
        call.do(session.reject, next(iter(session._engine.ledger.rounds.unfinished)), f"{CARD} is stolen")
        call.finish()
    assert caplog.text.count("\nValueError") == 2
    assert_clean(session.log, caplog.text.replace(str(session.log), ""))


def test_what_a_provider_quotes_is_in_no_record_log_line_or_error(caplog):
    with ScriptedCall("openai") as call:
        session = begin(call, reconnect=False)
        line = session._runtime.line
        call.do(line.on_frames, [b'{"type": "response.output_text.delta", "delta": "4929 73'])
        call.do(line.on_frames, [json.dumps({"type": "error", "error": {"code": CARD, "message": CARD}}).encode()])
        call.do(line.on_closed, 1011, f"cannot process {CARD}")
        with pytest.raises(turnlog.ConnectionLostError, match=r"cannot process \[card\]") as raised:
            call.result()
    assert {"provider.frame_skipped", "provider.error"} <= {r.event.type for r in turnlog.replay(session.log).records()}
    printed = caplog.text.replace(str(session.log), "")
    assert_clean(session.log, printed, *traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    "broken, cause",
    [
        (lambda text: int(text + "!"), "raised ValueError."),
        (lambda text: text + 1, "raised TypeError."),
        (lambda text: None, "returned NoneType, not a string."),
        (str.encode, "returned bytes, not a string."),
        (lambda text: "\ud800", "returned a string with a lone surrogate"),
    ],
)
def test_a_redactor_that_fails_stores_a_placeholder(broken, cause, caplog):
    with ScriptedCall("openai") as call:
        session = begin(call, redact=broken, tools=[pay], instructions=PHRASE)
        call.user_says(f"It is {CARD}")
        call.model_calls("pay", card=CARD)
        call.model_says(f"Paid with {CARD}")
        call.finish()
    assert said(session) == [("user", f"It is {CARD}"), ("assistant", f"Paid with {CARD}")]
    assert said(turnlog.replay(session.log)) == [("user", "[redacted]"), ("assistant", "[redacted]")]
    assert caplog.text.count("redact=") == caplog.text.count(f"withheld, {cause}") == 1
    assert_clean(session.log, caplog.text.replace(str(session.log), ""))


@pytest.mark.parametrize("record", ["audio", "frames"])
def test_recording_is_refused(record, tmp_path):
    async def attempt():
        async with turnlog.connect(MODEL, redact=redact, record=record, log=tmp_path / "call.jsonl"):
            pass

    with pytest.raises(turnlog.ConfigError, match=r"record=.*redact="):
        anyio.run(attempt)
    assert not list(tmp_path.iterdir())


@everywhere
@pytest.mark.parametrize(
    ("card", "last", "status"),
    [(CARD, "call.assembled", "not_run"), (CARD, "tool.started", "unknown"), ("on file", "tool.started", "ok")],
)
def test_after_a_crash_no_tool_runs_with_placeholders(provider, card, last, status):
    runs = []

    @turnlog.tool(idempotent=True)
    async def charge(card: str):
        runs.append(card)

    with ScriptedCall(provider) as call:
        session = begin(call, tools=[charge])
        call.user_says(f"Take {CARD} please")
        call.model_calls("charge", card=card)
        call.finish()
    end = next(record.seq for record in turnlog.replay(session.log).records() if record.event.type == last)
    left = MemoryStore(itertools.islice(session.log.read(), end + 2))
    with ScriptedCall(provider) as call:
        call.world.truth.serial = 1000  # a provider does not give a resumed call the same ids again
        resumed = begin(call, turnlog.resume, left, tools=[charge])
        call.finish()
    assert [entry.status for entry in resumed.history if entry.kind == "tool_result"] == [status]
    assert runs == [card] * (1 + (status == "ok"))
    assert_clean(left)


@everywhere
def test_a_redacted_call_is_resumed_only_with_a_redactor(provider):
    def marking(text):
        return f"{redact(text)}!"

    with ScriptedCall(provider) as call:
        session = begin(call, redact=marking, instructions="Be kind")
        call.user_says(f"It is {CARD}")
        call.model_says("Thank you.")
        call.advance(3)
        call.do(session.suspend)
    before = list(session.log.read())
    with ScriptedCall(provider) as call, pytest.raises(turnlog.ConfigError, match="redact="):
        call.do(lambda: turnlog.resume(session.log).__aenter__())
    assert list(session.log.read()) == before
    with ScriptedCall(provider) as call:
        call.world.truth.serial = 1000
        resumed = begin(call, turnlog.resume, session.log, redact=marking)
        call.user_says(f"Or {DIGITS}")
        call.model_says("Fine.")
        call.finish()
        assert "It is [card]!" in json.dumps(call.sent_frames())
    assert_clean(session.log)
    assert [text for _, text in said(turnlog.replay(session.log))] == [
        "It is [card]!",
        "Thank you.!",
        "Or [card]!",
        "Fine.!",
    ]
    assert resumed._projections.facts.setup.instructions == "Be kind!"


def test_every_field_that_can_hold_text_has_been_thought_about():
    """A new field fails here until it is redacted, or is listed as holding nothing of the call."""
    ids_and_words_of_ours = {
        *("id", "ids", "turn_id", "response_id", "call_id", "subject_id", "continued_as", "during", "cause", "causes"),
        *(
            "turn_ids",
            "commit_ids",
            "answers",
            "guessed",
            "status",
            "channel",
            "name",
            "model",
            "role",
            "guardrail",
            "changes",
        ),
    }
    own_reasons = {ev.SessionEnded, ev.ConnectionDropped, ev.SeedTrimmed, ev.InputDiscarded, ev.AudioDiscarded}
    reasons = {*own_reasons, ev.RequestLapsed, ev.ApprovalDecided, ev.VerdictGiven}
    unknown = [
        (kind.__name__, name)
        for kind in (*ev.Event.__subclasses__(), *typing.get_args(Content))
        for name, hint in typing.get_type_hints(kind).items()
        if re.search(r"\b(str|Any)\b", str(hint)) and kind is not ev.FrameRecorded
        if name not in {*TEXT_FIELDS, *VALUE_FIELDS, *ids_and_words_of_ours}
        and (name != "reason" or kind not in reasons)
    ]
    assert unknown == []


@virtual
async def test_a_live_trace_has_the_stored_text():
    backend = Backend()
    async with anyio.create_task_group() as tasks, simulated_call("openai", redact=redact) as session:
        await session.wait_for_reply(await session.send(f"Before {PHRASE}"))
        tasks.start_soon(functools.partial(otel.follow, session, content=True, **backend.providers))
        await anyio.sleep(1)
        await session.wait_for_reply(await session.send(f"After {PHRASE}"))
    traced = [str(value) for span in backend.spans() for value in span.attributes.values()]
    assert all(f"You said: {when} [phrase]" in "".join(traced) for when in ("Before", "After"))
    assert_clean(session.log, *traced)


@everywhere
def test_under_any_faults_the_stored_call_is_the_live_one_redacted(provider):
    def outline(state, change):
        """A cut of an open response is stored with that response's end, so cuts are compared apart."""
        entries = [(entry.kind, change(getattr(entry, "text", ""))) for entry in state.history]
        cuts = sorted(change(entry.heard_text) for entry in state.history if entry.kind == "cut")
        return [(kind, re.sub(r"[\W\d]", "", text)) for kind, text in entries if kind != "cut"], cuts, state.owed

    def setup(call):
        begin(call, redact=str.upper, tools=[pay])

        @call.at_end
        def agrees():
            assert outline(turnlog.replay(call.session.log), str) == outline(call.session, str.upper)

    explore_app(setup, provider, says=["Pay by card", "No wait"], runs=10, seed=1)
