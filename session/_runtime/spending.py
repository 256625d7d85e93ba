"""A live call's running cost, and `Limits(dollars=)`."""

import logging
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING

from turnlog._runtime.logger import CallLogger
from turnlog._runtime.purchases import Purchases
from turnlog._runtime.runtime import Runtime
from turnlog.core.errors import LimitError
from turnlog.core.log import events as ev
from turnlog.core.log.records import Record

if TYPE_CHECKING:
    from turnlog._runtime.prices import Tally

_MOVES_THE_COST = (ev.UsageReported, ev.InputSent, ev.SessionConfigured)


class Spending:
    def __init__(
        self,
        runtime: Runtime,
        purchases: Purchases,
        started_at: float,
        dollars: float | Decimal | None,
        logger: CallLogger,
    ) -> None:
        self._runtime, self._purchases, self._started_at, self._logger = runtime, purchases, started_at, logger
        self._limit = Decimal(str(dollars)) if dollars else None
        self._tallies: dict[frozenset[tuple[str, str]], Tally] = {}
        self._unpriced: set[str] = set()
        if self._limit:
            self.tally({}).knows(runtime.engine.setup.model)  # so the list is loaded, or found missing, before the dial

    def tally(self, priced_as: Mapping[str, str]) -> "Tally":
        """From the first look on, it keeps up with the bills as they come."""
        if (key := frozenset(priced_as.items())) not in self._tallies:
            from turnlog._runtime.prices import PriceList, Tally

            self._tallies[key] = Tally(self._purchases, PriceList(priced_as, self._started_at))
        return self._tallies[key]

    def read(self, records: Sequence[Record]) -> None:
        self._purchases.read(records)
        if self._tallies and any(isinstance(record.event, _MOVES_THE_COST) for record in records):
            for tally in self._tallies.values():
                tally.catch_up()
            if self._limit and not self._runtime.over:
                self._enforce(self._limit)

    def _enforce(self, limit: Decimal) -> None:
        tally, model = self.tally({}), self._runtime.engine.setup.model
        if model not in self._unpriced and not tally.knows(model):
            self._unpriced.add(model)
            self._logger.tell(logging.WARNING, "%s is not in the price list, so Limits.dollars leaves it out.", model)
        if (spent := tally.known()) > limit:
            self._runtime.fail(LimitError(f"The session cost ${spent.normalize():f}, past its limit of ${limit:f}."))
