import json
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest
from cli_support import run
from support import PROVIDERS, ROOT
from websockets.sync.server import serve

import turnlog
from turnlog.cli.commands import findings as command
from turnlog.simulation.findings import script as do
from turnlog.simulation.findings.finding import GEMINI, REALTIME, XAI, Finding, expect
from turnlog.simulation.findings.registry import CATALOGUE, EXPLORED
from turnlog.simulation.findings.triggers import triggers
from turnlog.simulation.invariants import EXEMPTIONS
from turnlog.simulation.providers import provider_named
from turnlog.simulation.world.call import Call

CATALOGUED = {
    "openai azure xai gemini gpt-live": "SIM-2a, SIM-2b, E, SIM-11, 8763c #3, SIM-1, SIM-15",
    "openai azure xai gemini": "G3b",
    "openai azure xai": "8801, SIM-10, SIM-25, SIM-34, SIM-24, SIM-4, SIM-23, SIM-22",
    "openai azure": "SIM-38",
    "xai": "SIM-36, SIM-37, SIM-30",
    "gemini": "8760, 8760-accepted, SIM-13, SIM-33, SIM-19, SIM-17",
    "gpt-live": "SIM-18, SIM-6, SIM-7, SIM-9, SIM-8",
}
SEEN_BY_THE_CLIENT = {"SIM-2b", "SIM-4", "SIM-8", "SIM-15", "SIM-22", "SIM-23", "G3b"}


def python(code, *args):
    return subprocess.run([sys.executable, "-O", "-c", code, *args], capture_output=True, text=True, timeout=120)


def test_every_finding_passes_on_its_providers_without_hypothesis():
    ran = python(
        "import sys; sys.modules['hypothesis'] = None; from turnlog.cli import main; main()", "findings", "--json"
    )
    report = json.loads(ran.stdout)

    assert [failure for row in report["findings"] + report["explored"] for failure in row["failures"]] == []
    assert ran.returncode == 0
    assert len(report["findings"]) == 31
    assert {row["id"]: (row["providers"], row["passed"]) for row in report["findings"]} == {
        id: (providers.split(), True) for providers, ids in CATALOGUED.items() for id in ids.split(", ")
    }
    assert [row["id"] for row in report["explored"]] == [finding.id for finding in EXPLORED]


def test_ids_are_unique_and_the_catalogue_checks_its_triggers():
    assert len({finding.id for finding in (*CATALOGUE, *EXPLORED)}) == len(CATALOGUE) + len(EXPLORED)
    assert all(scenario.trigger == finding.id for finding in CATALOGUE for scenario in finding.scenarios)


@pytest.mark.parametrize("finding", CATALOGUE, ids=lambda finding: finding.id)
def test_a_finding_leans_on_no_exemption_but_those_that_it_names(finding):
    used = {name for scenario in finding.scenarios for name in scenario.play().judge.exemptions}
    about_refusals = {"crossed_on_the_wire", "no_warning"}  # these excuse a frame, and no result
    assert used - about_refusals <= {*finding.unless} <= {*EXEMPTIONS}


def test_the_docs_have_the_registry_as_it_is():
    page = (ROOT / "docs" / "findings.md").read_text(encoding="utf-8")
    assert page[page.index("## ") :] == run("findings", "--markdown").out, "see `turnlog findings --markdown`"


# A finding can fail


def made_up(script, *, providers=XAI):
    finding = Finding("SIM-1", providers, "sim", "It happens.", "It cannot.")
    finding.scenario(XAI)(script)
    return finding


def drops_a_reply(call):
    do.ask(call)
    call.drop()


def test_a_scenario_fails_if_its_trigger_never_comes_up():
    assert made_up(drops_a_reply).failures() == []
    [failure] = made_up(do.ask).failures()
    assert "SIM-1 came up" in failure


def test_a_finding_fails_on_a_provider_that_no_scenario_covers():
    assert made_up(drops_a_reply, providers=XAI + GEMINI).failures() == ["no scenario runs on gemini"]


def test_the_command_names_what_failed_and_exits_1(monkeypatch):
    def expects_too_much(call):
        expect("the wait", do.outcome(do.ask(call)), "over")

    group = (made_up(expects_too_much),)
    for name, value in {"CATALOGUE": group, "EXPLORED": (), "GROUPS": {"Made up": group}}.items():
        monkeypatch.setattr(command, name, value)

    table, as_json = run("findings"), run("findings", "--json")

    assert table.status == as_json.status == 1
    assert "FAILED" in table.out and "0 of 1 findings" in table.out
    assert "expects_too_much[xai:grok-voice-latest]: Unmet: the wait: expected 'over', got None" in table.out
    assert json.loads(as_json.out)["findings"][0]["passed"] is False


def test_a_defect_fails_its_finding_even_when_asserts_are_off():
    ran = python(
        "from turnlog.adapters.realtime.speech import Speech\n"
        "from turnlog.simulation.findings.ordering import CLEARED_SPEECH\n"
        "Speech._supersede = lambda self, successor: None\n"
        "print(CLEARED_SPEECH.failures())"
    )
    assert "Unmet: what is owed" in ran.stdout, ran.stderr


# Triggers


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_calm_call_has_none_of_the_triggers_that_the_client_sees(provider):
    with Call(provider) as call:
        do.talk(call)
        do.answer(call)
        call.wait()
        do.ask(call)
        do.answer(call)
    assert SEEN_BY_THE_CLIENT.isdisjoint(triggers(call))


@pytest.mark.parametrize("provider", REALTIME)
def test_a_failed_send_that_no_frame_released_is_not_sim_4(provider):
    with Call(provider) as call:
        do.ask(call)
        do.answer(call)
        call.fail_next_send()
        call.send_audio()
    assert "send_failed" in triggers(call)
    assert "SIM-4" not in triggers(call)


@pytest.mark.parametrize(("reconnect", "count"), [(True, 2), (turnlog.Reconnect(attempts=2), 0)])
def test_sends_count_as_g3b_only_if_the_reconnect_succeeds(reconnect, count):
    with Call("openai", reconnect=reconnect) as call:
        call.fail_next_dial()
        call.fail_next_dial()
        call.drop()
        do.ask(call)
        do.ask(call)
        call.advance(2)
    assert triggers(call).count("G3b") == count


# SIM-8 and SIM-22 are about the socket, which the in-memory network replaces. These use a real one.


@contextmanager
def vanishing(provider):
    """The URL of a provider that sends all it has for the first message, and then goes with no closing handshake."""
    server = provider_named(provider).server()

    def converse(connection):
        headers = {name.lower(): value for name, value in connection.request.headers.raw_items()}
        server.accept(connection.request.path, headers)
        while True:
            while server.ready and server.proceed():
                pass
            while server.outgoing:
                connection.send(json.dumps(server.outgoing.popleft().payload))
            if server.truth.responses:
                connection.socket.shutdown(socket.SHUT_WR)
                return
            server.receive(json.loads(connection.recv()))

    with serve(converse, "127.0.0.1", 0, close_timeout=1) as listening:
        thread = threading.Thread(target=listening.serve_forever)
        thread.start()
        yield f"ws://127.0.0.1:{listening.socket.getsockname()[1]}", server.truth
    thread.join()


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
@pytest.mark.parametrize("provider", PROVIDERS)
async def test_a_real_socket_that_dies_gives_up_its_last_frames_and_then_our_own_error(provider):
    model = provider_named(provider).model
    with vanishing(provider) as (url, truth), pytest.raises(turnlog.ConnectionLostError):
        address = f"{url}/?model={model.partition(':')[2]}"
        async with turnlog.connect(model, url=address, api_key="any", reconnect=False) as session:
            events = session.events()
            await session.send("Hello")
            async for _ in events:
                pass

    [bill] = truth.responses[0].bills
    assert (session.usage.input_tokens, session.usage.output_tokens) == (bill.input_tokens, bill.output_tokens)
