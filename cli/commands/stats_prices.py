"""Prices a call in a few look-ups. One for each bill would take longer than all the rest of reading its log."""

import functools

from msgspec import structs

from turnlog._runtime.prices import PriceList, Tally, has_unsorted_cache
from turnlog._runtime.purchases import Bill, Purchases
from turnlog.core.errors import TurnlogError
from turnlog.core.log.values import Usage


def price(purchases: Purchases, started_at: float | None) -> tuple[float | None, bool]:
    """What could be priced, and whether that is all. The bills of `purchases` are added up in place."""
    try:
        prices = _prices_at(started_at and started_at - started_at % 3600)
        alike: dict[object, list[Bill]] = {}
        for number, bill in enumerate(purchases.bills):
            adds_up = _is_proportional(bill.model, prices) and _is_consistent(bill.usage)
            kind = (bill.model, has_unsorted_cache(bill.usage), *map(bool, structs.astuple(bill.usage)))
            alike.setdefault(kind if adds_up else number, []).append(bill)
        purchases.bills = [
            Bill(bills[0].model, None, Usage(*map(sum, zip(*(structs.astuple(b.usage) for b in bills), strict=True))))
            for bills in alike.values()
        ]
        cost = Tally(purchases, prices).cost()
    except (TurnlogError, OverflowError, ValueError, OSError):  # a date or a profile that this release cannot use
        return None, False
    return float(cost.known), not cost.unknown


@functools.lru_cache(256)
def _prices_at(hour: float | None) -> PriceList:
    return PriceList({}, hour)


@functools.lru_cache(256)
def _is_proportional(model: str, prices: PriceList) -> bool:
    """No rate depends on the size of a request, or is charged for each."""
    rates = prices.rates(model)
    return rates is None or not (rates.requests_kcount or any(hasattr(rate, "tiers") for rate in vars(rates).values()))


def _is_consistent(used: Usage) -> bool:
    """A bill whose parts pass its totals has no price, which a sum would hide."""
    uncached_media = (
        used.input_audio_tokens + used.input_image_tokens - used.cached_audio_tokens - used.cached_image_tokens
    )
    return (
        used.cached_audio_tokens <= used.input_audio_tokens
        and used.cached_image_tokens <= used.input_image_tokens
        and used.cached_audio_tokens + used.cached_image_tokens <= used.cached_tokens
        and uncached_media + used.cached_tokens + used.cache_write_tokens <= used.input_tokens
        and used.output_audio_tokens + used.reasoning_tokens <= used.output_tokens
    )
