"""Assembling streamed calls."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import turnlog
from turnlog import events as ev
from turnlog.core import limits
from turnlog.core.calls import CallAssembler, Ref

NOTHING = Ref()


class Stream:
    """An assembler that keeps its events."""

    def __init__(self):
        self.assembler, self.events = CallAssembler("r"), []

    def __getattr__(self, name):
        return lambda *args, **kwargs: self.events.extend(getattr(self.assembler, name)(*args, **kwargs) or ())

    def close(self, ref, name=None, arguments=None, completed=True):
        self.events += self.assembler.close(ref, name, arguments, completed=completed)

    @property
    def whole(self):
        return {e.call_id: (e.name, e.arguments) for e in self.events if isinstance(e, ev.CallAssembled)}

    @property
    def rejected(self):
        return [(e.call_id, e.error.code) for e in self.events if isinstance(e, ev.CallRejected)]


@pytest.fixture
def stream():
    return Stream()


# Properties

ANY_IDS = st.tuples(st.booleans(), st.booleans(), st.booleans())
# Digits and nested objects, so that a fragment in the wrong call often still leaves valid JSON.
ARGUMENTS = st.dictionaries(
    st.sampled_from("ab"),
    st.integers(0, 10**6) | st.text("xy😀", max_size=4) | st.fixed_dictionaries({"a": st.just(1)}),
)


@st.composite
def parallel_calls(draw, kept, kept_at_opening=None, overlap=True):
    """The true calls by id, and their frames. `kept` draws which of call id, item id and index a frame keeps."""
    truth, queues = {}, []
    for index in range(draw(st.integers(1, 4))):
        full = Ref(f"call_{index}", f"item_{index}", index)

        def ref(keep, full=full):
            return Ref(*(part if wanted else None for part, wanted in zip(full, keep, strict=True)))

        if draw(st.integers(0, 4)) == 0:
            queues.append([("note_other_item", full), ("extend", Ref(None, full.item_id, None), "77")])
            continue
        name, arguments = truth[full.call_id] = draw(st.sampled_from(["pay", "pay", "book"])), draw(ARGUMENTS)
        text = json.dumps(arguments)
        cuts = sorted({0, len(text), *draw(st.lists(st.integers(0, len(text)), max_size=4))})
        frames = [("open", ref(draw(kept if kept_at_opening is None else kept_at_opening)), name)]
        frames += [("extend", ref(draw(kept)), text[a:b]) for a, b in itertools.pairwise(cuts)]
        if draw(st.booleans()):
            frames.append(("restate", ref(draw(kept)), None, draw(st.sampled_from([None, text]))))
        frames.append(("close", ref((True, *draw(kept)[1:])), name, draw(st.sampled_from([None, None, text]))))
        if draw(st.booleans()):
            frames.append(("close", full, name, text))  # the response's end lists it again
        queues.append(frames)
    frames = []
    while queues:
        queue = queues[draw(st.integers(0, len(queues) - 1)) if overlap else 0]
        frames.append(queue.pop(0))
        queues = [queue for queue in queues if queue]
    return truth, frames


def assemble(frames):
    stream = Stream()
    for method, *arguments in frames:
        getattr(stream, method)(*arguments)
    stream.finish("over")
    return stream


@settings(max_examples=400)
@given(parallel_calls(ANY_IDS))
def test_any_split_gives_the_right_call_or_a_rejection(case):
    truth, frames = case
    stream = assemble(frames)
    assert stream.whole == {id: truth[id] for id in stream.whole}
    # Every id gets exactly one answer, so that the provider gets exactly one output.
    decided = [e.call_id for e in stream.events if not isinstance(e, ev.ArgumentsStreamed) and e.call_id]
    assert sorted(decided) == sorted(truth)


@given(parallel_calls(ANY_IDS.filter(any), kept_at_opening=st.just((True, True, True))))
def test_any_one_id_on_each_fragment_is_enough(case):
    truth, frames = case
    stream = assemble(frames)
    assert (stream.whole, stream.rejected) == (truth, [])
    for id, (_, arguments) in truth.items():
        pieces = [e.text for e in stream.events if isinstance(e, ev.ArgumentsStreamed) and e.call_id == id]
        assert json.loads("".join(pieces)) == arguments


@given(parallel_calls(st.tuples(st.booleans(), st.booleans(), st.just(True))))
def test_the_index_alone_is_enough(case):
    truth, frames = case
    stream = assemble(frames)
    assert (stream.whole, stream.rejected) == (truth, [])


@given(parallel_calls(ANY_IDS, overlap=False))
def test_calls_that_do_not_overlap_need_no_ids_until_they_close(case):
    truth, frames = case
    stream = assemble(frames)
    assert (stream.whole, stream.rejected) == (truth, [])


@given(parallel_calls(ANY_IDS), st.data())
def test_a_stream_that_stops_anywhere_runs_only_the_calls_that_had_closed(case, data):
    truth, frames = case
    frames = frames[: data.draw(st.integers(0, len(frames)))]
    closed = {frame[1].call_id for frame in frames if frame[0] == "close"}
    assert all(id in closed and call == truth[id] for id, call in assemble(frames).whole.items())


# Examples


def test_ids_that_come_late_are_adopted(stream):
    stream.open(NOTHING, "pay")
    stream.extend(Ref(position=3), '{"n"')
    stream.extend(Ref(item_id="i"), ": 1")
    stream.open(Ref("other", "j", 4), "pay")
    stream.extend(Ref("c", position=3), "}")
    stream.close(Ref(item_id="i"))
    assert stream.whole == {"c": ("pay", {"n": 1})}
    assert [(e.position, e.call_id) for e in stream.events[:3]] == [(0, None), (0, None), (0, "c")]


def test_a_name_does_not_say_whose_a_fragment_is(stream):
    stream.open(Ref("a"), "pay")
    stream.open(Ref("b"), "book")
    stream.restate(NOTHING, "pay", "{}")
    assert stream.rejected == [("a", "call_ambiguous"), ("b", "call_ambiguous")]


def test_calls_with_equal_names_stay_apart(stream):
    stream.close(Ref("a"), "pay", '{"n": 1}')
    stream.close(Ref("b"), "pay", '{"n": 2}')
    assert stream.whole == {"a": ("pay", {"n": 1}), "b": ("pay", {"n": 2})}


def test_an_id_counts_for_more_than_an_index(stream):
    stream.open(Ref("a", position=0), "pay")
    stream.open(Ref("b", position=1), "pay")
    stream.extend(Ref("b", position=0), '{"n": 2}')
    stream.close(Ref("b"))
    assert stream.whole == {"b": ("pay", {"n": 2})}


def test_an_index_can_be_used_again(stream):
    for id in "ab":
        stream.open(Ref(id, position=0), "pay")
        stream.extend(Ref(position=0), json.dumps({"to": id}))
        stream.close(Ref(position=0))
    assert stream.whole == {"a": ("pay", {"to": "a"}), "b": ("pay", {"to": "b"})}


def test_a_late_frame_with_a_closed_calls_index_does_not_become_anothers_arguments(stream):
    stream.close(Ref("a", position=0), "pay", '{"n": 1}')
    stream.open(Ref("b"), "pay")
    stream.restate(Ref(position=0), None, '{"n": 1}')
    stream.close(Ref("b"))
    assert (list(stream.whole), stream.rejected) == (["a"], [("b", "call_ambiguous")])


@pytest.mark.parametrize("ref", [Ref("hosted"), Ref(item_id="mcp"), Ref(position=1)])
def test_fragments_of_hosted_and_mcp_items_touch_no_call(stream, ref):
    stream.open(NOTHING, "pay")
    stream.note_other_item(Ref("hosted", "mcp", 1))
    stream.extend(NOTHING, '{"n": 1')
    stream.extend(ref, "000")
    stream.extend(NOTHING, "}")
    stream.close(Ref("a"))
    stream.finish("over")
    assert (stream.whole, stream.rejected) == ({"a": ("pay", {"n": 1})}, [])


def test_a_contradiction_fails_the_calls_it_names_and_no_other(stream):
    for index, id in enumerate("abc"):
        stream.open(Ref(id, f"item_{id}", index), "pay")
    stream.extend(Ref("a", "item_b"), "{}")
    for id in "abc":
        stream.close(Ref(id), "pay", "{}")
    assert (list(stream.whole), stream.rejected) == (["c"], [("a", "call_ambiguous"), ("b", "call_ambiguous")])
    assert not [event for event in stream.events if isinstance(event, ev.ArgumentsStreamed)]


@pytest.mark.parametrize(("ref", "name"), [(Ref("a", "other"), "pay"), (Ref("a"), "refund")])
def test_a_contradicting_end_neither_runs_a_call_nor_closes_it(stream, ref, name):
    stream.open(Ref("a", "i"), "pay")
    stream.close(ref, name, "{}")
    stream.open(Ref("b"), "pay")
    stream.extend(NOTHING, '{"for": "a"}')
    stream.close(Ref("b"))
    assert (stream.whole, stream.rejected) == ({}, [("a", "call_ambiguous"), ("b", "call_ambiguous")])


def test_a_call_that_was_rejected_before_it_had_an_id_is_rejected_under_its_id_too(stream):
    stream.open(Ref(item_id="i"), "pay")
    stream.extend(NOTHING, " " * (limits.TEXT_CHARS + 1))
    for _ in range(2):
        stream.close(Ref("a", "i"), "pay", "{}")
    assert stream.rejected == [(None, "arguments_too_large"), ("a", "arguments_too_large")]


@pytest.mark.parametrize(
    "text",
    ["", "{", '{"a": 1}{"a": 2}', "[]", "null", '"{}"', '{"a": NaN}', '{"a": 1e999}', '{"a":' * 70 + "1" + "}" * 70],
    ids=lambda text: text[:20],
)
def test_arguments_must_be_one_whole_object(stream, text):
    stream.close(Ref("a"), "pay", text)
    assert stream.rejected == [("a", "arguments_malformed")]


@pytest.mark.parametrize(("ref", "name"), [(Ref(item_id="i"), "pay"), (Ref("a"), None)])
def test_a_call_needs_an_id_and_a_name(stream, ref, name):
    stream.close(ref, name, "{}")
    assert stream.rejected == [(ref.call_id, "call_unnamed")]


def test_whole_arguments_do_not_make_an_unfinished_call_run(stream):
    stream.close(Ref("a"), "pay", "{}", completed=False)
    stream.restate(Ref("b"), "pay", "{}")
    stream.finish("over")
    assert (stream.whole, stream.rejected) == ({}, [("a", "call_cut_off"), ("b", "call_cut_off")])


def test_after_an_unreadable_frame_a_call_runs_only_if_its_arguments_are_restated():
    def outcome(restated):
        assembler, ref = CallAssembler("r"), Ref("c")
        assembler.open(ref, "pay")
        assembler.extend(ref, '{"amount": 1')
        assembler.note_gap()  # it held "00"
        assembler.extend(ref, "}")
        [event] = assembler.close(ref, None, restated, completed=True)
        return event.type, event.arguments

    assert outcome(None) == ("call.rejected", None)
    assert outcome('{"amount": 100}') == ("call.assembled", {"amount": 100})


@pytest.mark.parametrize("ref", [Ref(call_id="a", position=0), Ref(item_id="i", position=0)])
def test_an_id_outweighs_a_position_that_another_item_had(stream, ref):
    stream.note_other_item(Ref(item_id="message", position=0))
    stream.extend(ref, "{}")
    stream.close(Ref("a", "i"), "f")
    assert stream.whole == {"a": ("f", {})}


def test_a_position_is_not_given_to_a_call_that_has_another_or_is_closed(stream):
    stream.close(Ref("a"), "f", "{}")
    stream.open(Ref("b", position=0), "f")
    stream.extend(Ref(position=1), '{"x": 1}')
    stream.close(Ref("c", position=1), "g")
    stream.close(Ref("b"), "f", "{}")
    assert stream.whole == {"a": ("f", {}), "b": ("f", {}), "c": ("g", {"x": 1})}


def test_a_call_that_may_lack_a_piece_is_rejected_as_such(stream):
    stream.extend(Ref("a"), "{}")
    stream.note_gap()
    stream.close(Ref("a"), "f")
    assert stream.rejected == [("a", "malformed_frame")]


def test_a_response_with_too_many_calls_is_refused():
    stream = Stream()
    for number in range(limits.OPEN_CALLS):
        stream.extend(Ref(call_id=f"c{number}"), "{")
    with pytest.raises(turnlog.LimitError, match="tool calls in one response"):
        stream.extend(Ref(call_id="one more"), "{")
