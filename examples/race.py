"""A box office on the phone with a race in it, and the tests that find the race.

Run `pytest examples/race.py`. Add `--runxfail` to see the failure, and the script that repeats it.
"""

import asyncio
from collections.abc import AsyncIterable, Callable
from dataclasses import dataclass, field
from typing import Any

import pytest

import turnlog
from turnlog.simulation import explore_app

# The app


@dataclass
class Theatre:
    free_seats: int
    charges: list[int] = field(default_factory=list)

    async def charge(self, seats: int) -> None:
        await asyncio.sleep(1.5)  # the payment service
        self.charges.append(seats)


def racy_tool(theatre: Theatre) -> Callable[..., Any]:
    async def book(seats: int) -> str:
        """Book seats for tonight."""
        if seats > theatre.free_seats:
            return f"Only {theatre.free_seats} left."
        # A model can call again before this returns: when the caller cuts in, or to make two bookings at once.
        await theatre.charge(seats)
        theatre.free_seats -= seats
        return "Booked."

    return book


def fixed_tool(theatre: Theatre) -> Callable[..., Any]:
    async def book(seats: int) -> str:
        """Book seats for tonight."""
        if seats > theatre.free_seats:
            return f"Only {theatre.free_seats} left."
        theatre.free_seats -= seats
        try:
            await theatre.charge(seats)
        except BaseException:  # a tool is cancelled when the caller hangs up, or the provider withdraws the call
            theatre.free_seats += seats
            raise
        return "Booked."

    return book


async def answer_phone(microphone: AsyncIterable[bytes], book: Callable[..., Any]) -> None:
    async with turnlog.connect("openai:gpt-realtime-2.1", instructions="Sell theatre seats.", tools=[book]) as session:
        await session.send_audio(microphone)


# Its tests

SEATS = 4
SAYS = ["I'd like 3 seats", "Make that 2 seats"]


def open_box_office(call, make_tool):
    theatre = Theatre(free_seats=SEATS)

    @call.always
    def nothing_is_oversold():
        assert sum(theatre.charges) <= SEATS

    @call.at_end
    def every_seat_is_free_or_paid_for():
        assert theatre.free_seats + sum(theatre.charges) == SEATS

    call.start(answer_phone(call.microphone(), make_tool(theatre)))


def racy(call):
    open_box_office(call, racy_tool)


def fixed(call):
    open_box_office(call, fixed_tool)


def test_an_ordinary_call_does_not_show_the_race(scripted_call):
    racy(scripted_call)
    scripted_call.user_says("I'd like 3 seats")
    scripted_call.model_calls("book", seats=3)
    scripted_call.model_says("They are yours.")
    scripted_call.user_says("And 2 more")
    scripted_call.model_calls("book", seats=2)
    scripted_call.model_says("I have only one left.")
    scripted_call.finish()

    assert scripted_call.received()[-1] == "result: Only 1 left."


@pytest.mark.xfail(strict=True, raises=AssertionError, reason="exploration finds the race")
def test_the_racy_app(turnlog_provider):
    explore_app(racy, turnlog_provider, says=SAYS, seed=1)


def test_the_fixed_app(turnlog_provider):
    explore_app(fixed, turnlog_provider, says=SAYS, runs=25, seed=1)
