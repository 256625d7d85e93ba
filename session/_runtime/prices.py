"""Prices purchases by the list that comes with genai-prices, each bill once. Nothing is fetched."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from types import MappingProxyType

from msgspec import Struct

from turnlog import adapters
from turnlog._runtime.purchases import Bill, Purchases, token_count
from turnlog.core.errors import ConfigError
from turnlog.core.log.values import Usage

try:
    import genai_prices
    from genai_prices.types import ModelPrice, PriceCalculation
except ImportError:
    raise ConfigError("Prices need an extra: pip install 'turnlog[cost]'.") from None

_UNREPORTED_TIME = "time that the provider did not report"
_NO_BILL = "a response whose bill never came"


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


_FREE = Cost()


class Tally:
    def __init__(self, purchases: Purchases, prices: "PriceList") -> None:
        self._purchases, self._prices = purchases, prices
        self._timed: set[str] = set()
        self._priced = 0  # how many of the bills
        self._by_model: dict[str, Cost] = {}
        self._by_response: dict[str, Cost] = {}

    def knows(self, model: str) -> bool:
        return self._prices.rates(model) is not None

    def catch_up(self) -> None:
        new = self._purchases.bills[self._priced :]
        if timed := {bill.model for bill in new if bill.usage.billed_seconds} - self._timed:
            self._timed |= timed  # once for a model: its earlier tokens turn out to be paid for by time
            new, self._by_model, self._by_response = self._purchases.bills, {}, {}
        for bill in new:
            for amount in _amounts(bill, self._prices, bill.model in self._timed):
                _charge(self._by_model, bill.model, bill.model, amount)
                if bill.response_id:
                    _charge(self._by_response, bill.response_id, bill.model, amount)
        self._priced = len(self._purchases.bills)

    def known(self) -> Decimal:
        return sum((share.known for share in self._models().values()), Decimal(0))

    def cost(self) -> Cost:
        by_model, by_response, purchases = self._models(), self._by_response.copy(), self._purchases
        for id, model in purchases.lost.items():
            _charge(by_model, model, model, _NO_BILL)
            _charge(by_response, id, model, _NO_BILL)
        for model, ids in purchases.unbilled.items():
            if ids:
                _charge(by_model, model, model, _NO_BILL)
                by_response.update(dict.fromkeys(ids, Cost(unknown=(f"{model}: {_NO_BILL}",))))
        known = sum((share.known for share in by_model.values()), Decimal(0))
        unknown = tuple(reason for share in by_model.values() for reason in share.unknown)
        return Cost(known, unknown, MappingProxyType(by_model), MappingProxyType(by_response))

    def _models(self) -> dict[str, Cost]:
        self.catch_up()
        by_model = self._by_model.copy()
        for model, amount in self._apart_from_bills():
            _charge(by_model, model, model, amount)
        return by_model

    def _apart_from_bills(self) -> Iterator[tuple[str, Decimal | str]]:
        purchases, prices = self._purchases, self._prices
        for model in purchases.models | purchases.messages:
            if (rates := prices.rates(model)) is None:
                continue
            if rates.audio_hours is not None and (model not in purchases.timed or model in purchases.unmetered):
                yield model, _UNREPORTED_TIME
            if rates.input_text_messages_kcount is not None:
                if model in purchases.messages:
                    yield model, prices.price(model, input_text_messages=purchases.messages[model])
                if model in purchases.seeded:
                    yield model, "the messages that gave a new connection its history"


def _charge(shares: dict[str, Cost], key: str, model: str, amount: Decimal | str) -> None:
    """An amount that is a string says why it is unknown."""
    share = shares.get(key, _FREE)
    if isinstance(amount, Decimal):
        shares[key] = Cost(share.known + amount, share.unknown)
    elif (reason := f"{model}: {amount}") not in share.unknown:
        shares[key] = Cost(share.known, (*share.unknown, reason))


class PriceList:
    def __init__(self, aliases: Mapping[str, str], at: float | None) -> None:
        self._aliases, self._day = dict(aliases), datetime.fromtimestamp(at, UTC) if at else None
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


def _amounts(bill: Bill, prices: PriceList, timed: bool) -> Iterator[Decimal | str]:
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
    if not token_count(usage):
        yield Decimal(0)
    elif rates.input_mtok is None:
        yield Decimal(0) if by_time and timed else _UNREPORTED_TIME if by_time else "tokens"
    elif (usage.input_audio_tokens and rates.input_audio_mtok is None) or (
        usage.output_audio_tokens and rates.output_audio_mtok is None
    ):
        yield "audio tokens"
    elif rates.cache_audio_read_mtok is not None and usage.input_audio_tokens and has_unsorted_cache(usage):
        yield "cached tokens that may be text or audio"
    else:
        yield prices.price(model, **_token_units(usage))


def has_unsorted_cache(usage: Usage) -> bool:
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
