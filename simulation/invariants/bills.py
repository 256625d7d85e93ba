"""Usage is what the provider billed: in all, by kind of token, by response and by model."""

import re
from collections import Counter
from collections.abc import Iterator

from msgspec import structs

import turnlog
from turnlog.simulation.invariants.evidence import Observed, demand, read, read_tick, received_words, words
from turnlog.simulation.invariants.responses import entries_of
from turnlog.simulation.servers.truth import Bill, Json, Response

_COUNTS = {  # what the protocols call them
    "cached_tokens": "cached_tokens|cachedContentTokenCount",
    "cache_write_tokens": "cache_write_tokens",
    "reasoning_tokens": "reasoning_tokens",
    "thought_tokens": "thoughtsTokenCount",
}
_BY_MODALITY = re.compile("(input|output|cached)_(text|audio|image)_tokens")
_SPLITS = {
    **dict.fromkeys(("input_token_details", "promptTokensDetails", "toolUsePromptTokensDetails"), "input"),
    **dict.fromkeys(("output_token_details", "responseTokensDetails", "candidatesTokensDetails"), "output"),
    **dict.fromkeys(("cached_tokens_details", "cacheTokensDetails"), "cached"),
}


def _read(response: Response) -> list[Bill]:
    return [bill for bill in response.bills if bill.frame.read]


def totals(call: Observed) -> None:
    got = call.state.usage
    for aside in (used for id, used in got.by_response.items() if id.startswith("aside")):
        got = structs.replace(
            got, **{name: getattr(got, name) - getattr(aside, name) for name in aside.__struct_fields__}
        )
    bills = [bill for response in call.truth.responses for bill in _read(response)]
    want = (sum(bill.input_tokens for bill in bills), sum(bill.output_tokens for bill in bills))
    demand((got.input_tokens, got.output_tokens) == want, "usage.total", f"{got}, but {want} was billed")
    demand(got.total_tokens == sum(want), "usage.total", f"{got.total_tokens} tokens in all, but {want} was billed")
    counts = Counter(dict.fromkeys([*_COUNTS, *filter(_BY_MODALITY.fullmatch, got.__struct_fields__)], 0))
    for payload in (bill.frame.payload for bill in bills):
        found = ((name, re.search(rf"'(?:{pattern})': (\d+)", str(payload))) for name, pattern in _COUNTS.items())
        counts.update({name: int(count[1]) for name, count in found if count})
        for name, count in _modalities(payload):
            counts[name] += count
    for name, count in counts.items():
        demand(getattr(got, name) == count, "usage.total", f"{got}, but {count} {name} were billed")
    seconds = sum(seconds for frame, seconds in call.truth.seconds if frame.read)
    demand(abs(got.billed_seconds - seconds) < 1e-6, "usage.total", f"{got}, but {seconds} s was billed")
    demand(got.responses == len(bills), "usage.requests", f"{got.responses} responses, but {len(bills)} bills")


def _modalities(part: object) -> Iterator[tuple[str, int]]:
    """Each count of text, audio or image tokens in a frame, with the name of its field in `Usage`."""
    for key, value in part.items() if isinstance(part, dict) else ():
        if (side := _SPLITS.get(key)) and isinstance(value, list):
            yield from ((f"{side}_{each['modality'].lower()}_tokens", each.get("tokenCount", 0)) for each in value)
        elif side and value:
            yield from (
                (f"{side}_{n}", value[n]) for n in ("text_tokens", "audio_tokens", "image_tokens") if n in value
            )
        yield from _modalities(value)


def by_response(call: Observed) -> None:
    entries, shares = entries_of(call), call.state.usage.by_response
    home = {key: entry.id for entry in entries for key in (*words(entry.text), *(c.call_id for c in entry.tool_calls))}
    for response in call.truth.responses:
        keys = [*received_words(response), *(made.id for made in response.calls), response.id or ""]
        if id := next((home[key] for key in keys if key in home), response.id):
            share = shares.get(id, turnlog.Usage()).input_tokens
            billed = sum(bill.input_tokens for bill in _read(response))
            demand(
                share == billed or call.is_split(response) or _cut_across_result(call, response),
                "usage.attribution",
                f"{id} has {share} input tokens, but was billed {billed}",
            )


def by_model(call: Observed) -> None:
    """Prices differ, so a bill that comes as the call is moving must stay with the model that sent it."""
    models = {model.partition(":")[0].removeprefix("azure-"): model for model in call.models}
    billed, shown = Counter[str](), Counter[str]()
    for response in call.truth.responses:
        model = models[call.world.providers[response.connection]]
        for bill in _read(response):
            backend = re.search(r"'model': '(.*?)'", str(bill.frame.payload)) if "gpt-live" in model else None
            billed[backend[1] if backend else model.partition(":")[2]] += bill.input_tokens
    for model, used in call.state.usage.by_model.items():
        shown[model.partition(":")[2]] += used.input_tokens
    is_right = billed <= shown if call.world.asides else billed == shown
    demand(is_right, "usage.model", f"the input tokens are {shown}, but {billed} were billed")


def _cut_across_result(call: Observed, response: Response) -> bool:
    """Gemini's one bill for a cut blocking round is the call's if the cut came before the result, else the answer's."""
    ids = {made.id for made in response.calls}
    answered = any(id.encode() in frame for frame in call.world.results for id in ids)
    began = read_tick(response.shown)
    frames = (frame.payload for _, frame in call.world.reads if not read(frame, began))
    marks = (content for frame in frames if isinstance(frame, dict) and (content := frame.get("serverContent")))
    first_boundary: Json = next((mark for mark in marks if mark.get("interrupted") or mark.get("turnComplete")), {})
    return answered and "interrupted" in first_boundary and call.excuse("unseen_start")
