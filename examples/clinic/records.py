"""Stands in for the clinic's own systems."""

import anyio

BALANCES = {"1234": 80, "5678": 0}  # in euros, by patient number


async def first_free_slot(city: str) -> str:
    await anyio.sleep(4)  # long enough that a caller would wonder
    return f"Tuesday at ten in {city}"
