import pytest
from cli_support import run
from steered_call import dead_air, scripted, steered
from written_call import WrittenCall

import turnlog
from turnlog.core.log import events as ev
from turnlog.core.log.values import Request
from turnlog.projections.steering import controls


def saved(store, folder):
    (log := folder / "call.jsonl").write_bytes(b"\n".join(store.read()))
    return log


def rows(result):
    """Without their times."""
    return [" ".join(line.split()[1:]) for line in result.out.splitlines()]


@pytest.mark.parametrize("options", [[], ["--follow"], ["--explain"]])
def test_each_control_is_told_and_none_as_the_callers_words(tmp_path, options):
    told = rows(run("replay", log := saved(steered(), tmp_path), *options))
    [bill] = [used for id, used in turnlog.replay(log).usage.by_response.items() if id.startswith("aside")]
    tokens = f"{bill.input_tokens:,} input and {bill.output_tokens:,} output tokens"
    assert [row for row in told if row.startswith(">") and row.split()[1] not in ("system", "keys", "summary")] == [
        "> say A private disclosure. [the app's audio; uninterruptible; heard in full]",
        "> say A private advert that goes on. [the app's audio; interrupted; not heard in full]",
        "> say A private welcome. [the model's voice; heard in full]",
        "> prompt Ask a private question [heard in full]",
        "> mute for 3.0 s",
        "> handoff new instructions: The private billing agent [tools billing]",
        f"> aside A private aside -> You said: A private aside [answered; {tokens}]",
        "> hang up requested",
    ]
    assert all(any(text in row for row in told) for text in ("A private note", "1234#", "A private summary"))
    assert not [row for row in told if row.startswith("user") and "private" in row]


def test_explain_marks_what_the_app_asked_for(tmp_path):
    told = run("replay", saved(steered(), tmp_path), "--explain", "--json").json
    assert [each["subject"] for each in told["obligations"][2:]] == [
        "(say) A private welcome.",
        "(instructions) Ask a private question",
        "(keys) 1234#",
        "Goodbye",
    ]
    assert [control["heard_in_full"] for control in told["controls"][:3]] == [True, False, True]


def test_explain_ends_with_the_longest_silence_first(tmp_path):
    log = saved(scripted(dead_air), tmp_path)
    assert (
        "0:00.8  silence    23.0 s, until the call was hung up" in run("replay", log, "--explain").out.split("\n\n")[-2]
    )
    assert [each["seconds"] for each in run("replay", log, "--explain", "--json").json["silences"]] == [0.4, 23]


@pytest.mark.parametrize("after, heard", [("plays out", True), ("cut", False), ("crash", None), ("hang-up", None)])
def test_words_that_outlast_their_reply_are_followed_until_they_have_played(after, heard):
    call = WrittenCall()
    words = "one two three four five six seven eight nine ten"
    response = call.model_says(call.ledger.queue(Request(words=words), respond=True), words)
    if after == "crash":
        call.crash(60)
    call.add(*{"plays out": [5], "cut": [ev.PlaybackCut(response, 1000, 3000), 5]}.get(after, []))
    (said,) = controls(turnlog.replay(call.end().log).records())
    assert said.heard_in_full is heard
