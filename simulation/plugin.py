"""The pytest plugin. Every pytest run loads it, so the simulator is imported only when the fixture is used."""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from turnlog.simulation.scripted.call import ScriptedCall

_PROTOCOLS = ("openai", "azure", "xai", "gemini", "gpt-live")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("turnlog_providers", "the providers that the scripted_call fixture runs on", "args", _PROTOCOLS)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "turnlog_providers(*names): run the scripted_call fixture on these providers")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "turnlog_provider" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("turnlog_providers")
        names = marker.args if marker else metafunc.config.getini("turnlog_providers")
        if not names:
            pytest.fail(f"turnlog_providers names no provider. Give some of {', '.join(_PROTOCOLS)}.", pytrace=False)
        metafunc.parametrize("turnlog_provider", names)


@pytest.fixture
def scripted_call(turnlog_provider: str) -> "Iterator[ScriptedCall]":
    """A call on virtual time between your handler and a provider that the test scripts. One test per provider."""
    from turnlog.simulation.scripted.call import ScriptedCall

    call = ScriptedCall(turnlog_provider)
    yield call
    call.close()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    """A handler's crash is the test's failure, not an error in its teardown."""
    call: ScriptedCall | None = getattr(item, "funcargs", {}).get("scripted_call")
    try:
        yield
        if call:
            call.raise_unseen_error()
    except BaseException:
        if call:
            item.add_report_section("call", "transcript", "\n".join(call.transcript()))
        raise
