"""What a call cost, by the price list that comes with genai-prices. Nothing is fetched."""

from collections.abc import Mapping

from turnlog._api.replay import Replay
from turnlog._api.session import Session
from turnlog._runtime.prices import Cost, PriceList, Tally
from turnlog._runtime.purchases import Purchases
from turnlog.core.errors import UsageError
from turnlog.core.log.records import apply

__all__ = ["Cost", "cost"]


def cost(call: Session | Replay, *, priced_as: Mapping[str, str] | None = None) -> Cost:
    """The price of a call so far, on the day it was made. A session prices each bill once, and reads no log.

    `priced_as` maps a model that the list cannot know, such as an Azure deployment, to one that it does.
    """
    if isinstance(call, Session):
        return call._parts.spending.tally(priced_as or {}).cost()
    if not isinstance(call, Replay):
        raise UsageError(f"cost() takes a session or turnlog.replay(log), not {type(call).__name__}.")
    purchases = Purchases()
    for record in call.records():
        apply((purchases,), record)
    return Tally(purchases, PriceList(priced_as or {}, call.started_at)).cost()
