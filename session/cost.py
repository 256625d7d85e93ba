"""What a call cost, by the price list that comes with genai-prices. Nothing is fetched."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from types import MappingProxyType
from typing import NamedTuple

from msgspec import Struct

from turnlog import adapters
from turnlog._api.replay import Replay, read_log
from turnlog._api.session import Session
from turnlog.core.errors import ConfigError, UsageError
from turnlog.core.log import events as ev
from turnlog.core.log.records import Fold, Record, apply, on
from turnlog.core.log.values import Message, Setup, Usage

try:
    import genai_prices
    from genai_prices.types import ModelPrice, PriceCalculation
except ImportError:
    raise ConfigError("Prices need an extra: pip install 'turnlog[cost]'.") from None

__all__ = ["Cost", "cost"]

_UNREPORTED_TIME = "time that the provider did not report"


class Cost(Struct, frozen=True):
    """In US dollars, at list prices."""

    known: Decimal = Decimal(0)  # the sum of all that could be priced
    unknown: tuple[str, ...] = ()  # what could not, in words
    by_model: Mapping[str, "Cost"] = MappingProxyType({})
    by_response: Mapping[str, "Cost"] = MappingProxyType({})

    @property
    def total(self) -> Decimal | None:
        """`None` if any part is unknown."""
        return None if self.unknown else self.known

    def __str__(self) -> str:
        dollars = f"${self.known:.{6 if 0 < self.known < Decimal('0.0001') else 4}f}"
        if not self.unknown:
            return dollars
        return f"at least {dollars}" if self.known else "unknown"


def cost(call: Session | Replay, *, priced_as: Mapping[str, str] | None = None) -> Cost:
    """The price of a call so far, on the day it was made. For a session, this reads its log.

    `priced_as` maps a model that the list cannot know, such as an Azure deployment, to one that it does.
    """
    records: Iterable[Record]
    if isinstance(call, Replay):
        started_at, records = call.started_at, call.records()
    elif isinstance(call, Session):
        records = reader = read_log(call.log)
        started_at = reader.header.started_at
    else:
        raise UsageError(f"cost() takes a session or turnlog.replay(log), not {type(call).__name__}.")
    purchases = _Purchases()
    for record in records:
        apply([purchases], record)
    prices = _PriceList(priced_as or {}, datetime.fromtimestamp(started_at, UTC) if started_at else None)
    charges = list(_charges(purchases, prices))
    by_model: dict[str, list[_Charge]] = {}
    by_response: dict[str, list[_Charge]] = {}
    for charge in charges:
        by_model.setdefault(charge.model, []).append(charge)
        if charge.response_id:
            by_response.setdefault(charge.response_id, []).append(charge)
    whole = _sum(charges)
    return Cost(whole.known, whole.unknown, _sums(by_model), _sums(by_response))


class _Bill(NamedTuple):
    model: str
    response_id: str | None
    usage: Usage


class _Charge(NamedTuple):
    model: str
    response_id: str | None
    amount: Decimal | str  # or why it is unknown


class _Purchases(Fold):
    """Bills are kept apart, because a rate can depend on the size of one request."""

    def __init__(self) -> None:
        self.models: dict[str, None] = {}
        self.bills: list[_Bill] = []
        self.messages: list[str] = []  # the model that each text message went to
        self.seeded: list[str] = []  # models that were told the conversation so far
        self.responses: dict[str, str] = {}  # and their models
        self.lost: set[str] = set()
        self.unmetered: list[str] = []  # the model of each connection whose last seconds went unreported
        self._setup = Setup(model="")
        self._metered_at: float | None = None
        self._connected = False
        self._message_ids: set[str] = set()
        self._has_history = False

    @on(ev.SessionConfigured)
    def _configured(self, event: ev.SessionConfigured) -> None:
        self._setup = event.setup

    @on(ev.InputQueued)
    def _queued(self, event: ev.InputQueued) -> None:
        if isinstance(event.content, Message):
            self._message_ids.add(event.id)

    @on(ev.InputSent)
    def _sent(self, event: ev.InputSent) -> None:
        if event.id in self._message_ids:
            self.messages.append(self._setup.model)

    @on(ev.InputJoined, ev.SpeechJoined)
    def _joined(self, event: ev.InputJoined | ev.SpeechJoined) -> None:
        self._has_history = True

    @on(ev.ConnectionOpened)
    def _opened(self, event: ev.ConnectionOpened) -> None:
        if self._has_history and not event.resumed:
            self.seeded.append(self._setup.model)
        if event.resumed and self.unmetered:
            self.unmetered.pop()  # the running total goes on
        self.models[self._setup.model] = None
        self._connected = True

    @on(ev.ConnectionDropped)
    def _dropped(self, event: ev.ConnectionDropped) -> None:
        if self._connected and self._metered_at != self.at:
            self.unmetered.append(self._setup.model)
        self._connected = False

    @on(ev.ResponseEnded)
    def _ended(self, event: ev.ResponseEnded) -> None:
        self.responses[event.response_id] = self._setup.model
        if event.status == "lost":
            self.lost.add(event.response_id)

    @on(ev.UsageReported)
    def _billed(self, event: ev.UsageReported) -> None:
        usage = event.usage
        heard = Usage(
            input_tokens=usage.transcription_input_tokens,
            input_audio_tokens=usage.transcription_input_tokens,
            output_tokens=usage.transcription_output_tokens,
            billed_seconds=usage.transcription_seconds,
        )
        if usage.billed_seconds:
            self._metered_at = self.at
        if heard != Usage():
            self.bills.append(_Bill(_transcriber(self._setup), None, heard))
        if usage.responses or usage.billed_seconds or _token_count(usage):
            self.bills.append(_Bill(event.model or self._setup.model, event.response_id, usage))


def _transcriber(setup: Setup) -> str:
    name = setup.transcription
    if not isinstance(name, str):
        profile = (
            adapters.resolve(setup.model, setup.profile)[1] if adapters.provider_of(setup.model).protocol else None
        )
        name = getattr(profile, "transcription_model", "transcription")
    return f"{setup.model.partition(':')[0]}:{name}"


class _PriceList:
    def __init__(self, aliases: Mapping[str, str], day: datetime | None) -> None:
        self._aliases, self._day = aliases, day
        self._rates: dict[str, ModelPrice | None] = {}

    def rates(self, model: str) -> ModelPrice | None:
        if model not in self._rates:
            try:
                self._rates[model] = self._calculate(model, {}).model_price
            except LookupError:
                self._rates[model] = None
        return self._rates[model]

    def price(self, model: str, **counts: float) -> Decimal | str:
        try:
            return self._calculate(model, counts).total_price
        except ValueError:
            return "a bill whose parts do not fit its totals"

    def _calculate(self, model: str, counts: Mapping[str, float]) -> PriceCalculation:
        model = self._aliases.get(model, model)
        if (seller := adapters.provider_of(model).seller) is None:
            raise LookupError(model)
        usage, name = genai_prices.Usage(**counts), model.partition(":")[2]
        return genai_prices.calc_price(usage, name, provider_id=seller, genai_request_timestamp=self._day)


def _charges(purchases: _Purchases, prices: _PriceList) -> Iterator[_Charge]:
    timed = {bill.model for bill in purchases.bills if bill.usage.billed_seconds}
    for bill in purchases.bills:
        for amount in _amounts(bill, prices, bill.model in timed):
            yield _Charge(bill.model, bill.response_id, amount)

    billed_models = {bill.model for bill in purchases.bills}
    billed_responses = {bill.response_id for bill in purchases.bills}
    for id, model in purchases.responses.items():
        if id not in billed_responses and (id in purchases.lost or model not in billed_models):
            yield _Charge(model, id, "a response whose bill never came")

    for model in purchases.models:
        rates = prices.rates(model)
        if rates is not None and rates.audio_hours is not None and (model not in timed or model in purchases.unmetered):
            yield _Charge(model, None, _UNREPORTED_TIME)

    def charges_for_messages(model: str) -> bool:
        rates = prices.rates(model)
        return rates is not None and rates.input_text_messages_kcount is not None

    for model in filter(charges_for_messages, purchases.messages):
        yield _Charge(model, None, prices.price(model, input_text_messages=1))
    for model in filter(charges_for_messages, purchases.seeded):
        yield _Charge(model, None, "the messages that gave a new connection its history")


def _amounts(bill: _Bill, prices: _PriceList, timed: bool) -> Iterator[Decimal | str]:
    """genai-prices counts a unit that it has no rate for as free, or audio as text. So the rates are checked first."""
    model, _, usage = bill
    if (rates := prices.rates(model)) is None:
        yield "not in the price list"
        return
    by_time = rates.audio_hours is not None
    if seconds := usage.billed_seconds:
        # Only transcribers have a rate for input audio, and all that they hear is input.
        heard = seconds if rates.input_audio_hours is not None else 0
        yield prices.price(model, audio_seconds=seconds, input_audio_seconds=heard) if by_time else "billed seconds"
    if not _token_count(usage):
        yield Decimal(0)
    elif rates.input_mtok is None:
        yield Decimal(0) if by_time and timed else _UNREPORTED_TIME if by_time else "tokens"
    elif (usage.input_audio_tokens and rates.input_audio_mtok is None) or (
        usage.output_audio_tokens and rates.output_audio_mtok is None
    ):
        yield "audio tokens"
    elif rates.cache_audio_read_mtok is not None and usage.input_audio_tokens and _unsorted_cache(usage):
        yield "cached tokens that may be text or audio"
    else:
        yield prices.price(model, **_token_units(usage))


def _token_count(usage: Usage) -> int:
    return usage.total_tokens + usage.thought_tokens


def _unsorted_cache(usage: Usage) -> bool:
    return usage.cached_tokens > usage.cached_text_tokens + usage.cached_audio_tokens + usage.cached_image_tokens


def _token_units(usage: Usage) -> dict[str, int]:
    """In genai-prices each count includes the more specific ones, and the output includes all reasoning."""
    return {
        "input_tokens": usage.input_tokens,
        "input_audio_tokens": usage.input_audio_tokens,
        "input_image_tokens": usage.input_image_tokens,
        "cache_read_tokens": usage.cached_tokens,
        "cache_audio_read_tokens": usage.cached_audio_tokens,
        "cache_image_read_tokens": usage.cached_image_tokens,
        "cache_write_tokens": usage.cache_write_tokens,
        "output_tokens": usage.output_tokens + usage.thought_tokens,
        "output_audio_tokens": usage.output_audio_tokens,
        "output_reasoning_tokens": usage.reasoning_tokens + usage.thought_tokens,
    }


def _sum(charges: list[_Charge]) -> Cost:
    known = sum((charge.amount for charge in charges if isinstance(charge.amount, Decimal)), Decimal(0))
    unknown = (f"{charge.model}: {charge.amount}" for charge in charges if isinstance(charge.amount, str))
    return Cost(known, tuple(dict.fromkeys(unknown)))


def _sums(groups: dict[str, list[_Charge]]) -> Mapping[str, Cost]:
    return MappingProxyType({key: _sum(charges) for key, charges in groups.items()})
