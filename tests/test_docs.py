"""The manual says what the code does. To rewrite its generated tables, run this file as a script."""

import ast
import inspect
import itertools
import re
import shlex

import cli_support
import click
import pytest
from support import ROOT

import turnlog
from turnlog import adapters, cli
from turnlog.core.audio import given
from turnlog.core.engine import director, keypad, resending, rollover
from turnlog.core.log.events import Event
from turnlog.simulation.autopilot import Autopilot
from turnlog.simulation.invariants import CODES, EXEMPTIONS
from turnlog.simulation.invariants.diagnostics import OWN_CODES
from turnlog.simulation.providers import PROVIDERS
from turnlog.simulation.world.world import World

PAGES = [ROOT / "README.md", ROOT / "ARCHITECTURE.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M), 1)
]
COMMAND_LINES = sorted(
    {
        line
        for page in PAGES
        for block in re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.S | re.M)
        for line in re.findall(r"(?:^|=\S* )turnlog (.*?) *(?: [#<&].*)?$", block, re.M)
    }
)
CAPABILITIES = {
    "text_output": "Text-only output",
    "push_to_talk": "Push-to-talk",
    "silent_commit": "A commit with no reply",
    "clear": "`clear_audio()`",
    "semantic_vad": "Semantic voice detection",
    "cancel": "Cancelling a response",
    "truncate": "Truncation (`played_ms=`)",
    "images": "Images",
    "video": "Video frames",
    "attach": "`call_id=`",
    "delegate": "`delegate=`",
    "updates_detection": "`update(turn_detection=)` with no new connection",
    "two_connections": "`aside()`, and a standby",
}


def table(heading, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [heading, ["---"] * len(heading), *rows])


def capability_table():
    profiles = {name: adapters.resolve(provider.model, {})[1] for name, provider in PROVIDERS.items()}
    rows = [
        [what, *("yes" if getattr(p, flag) else "no" for p in profiles.values())] for flag, what in CAPABILITIES.items()
    ]
    g711 = turnlog.AudioFormat("ulaw", 8000)
    rows.append(["G.711 without converting", *("yes" if g711 in p.output_formats else "no" for p in profiles.values())])
    return table(["", *(f"`{name}`" for name in profiles)], rows)


GENERATED = {
    "capabilities": ("providers.md", capability_table),
    "exemptions": ("simulator.md", lambda: table(["Name", "When"], [[f"`{n}`", why] for n, why in EXEMPTIONS.items()])),
}


def regenerated(name):
    page, make = GENERATED[name]
    text = (ROOT / "docs" / page).read_text()
    before, rest = text.split(f"<!-- {name} -->\n")
    return text, f"{before}<!-- {name} -->\n{make()}{rest[rest.index(f'<!-- /{name} -->') :]}"


def run_against_autopilots(coroutine):
    world, pilots = World(), {}
    task = world.loop.create_task(coroutine, context=world.context)
    try:
        while not task.done():
            assert world.loop.time() < 300, "the snippet does not end"
            world.advance(0.02)
            for name, server in world.servers.items():
                pilots.setdefault(name, Autopilot(server)).step()
        return task.result()
    finally:
        world.close()


async def make_a_log(log="call.jsonl", **settings):
    def get_weather(city: str) -> str:
        return "sunny"

    async with turnlog.connect("openai:gpt-realtime-2.1", tools=[get_weather], log=log, **settings) as session:
        await session.send("What is the weather in Oslo?")
        await session.wait_for_reply()


@pytest.mark.parametrize("code", SNIPPETS)
def test_a_snippet_runs(code, tmp_path, monkeypatch, pytester):
    monkeypatch.setattr(adapters, "PROVIDERS", adapters.PROVIDERS.copy())
    monkeypatch.chdir(tmp_path)
    if "def test_" in code:
        (tmp_path / "test_snippet.py").write_text(code)
        result = pytester.runpytest_inprocess(tmp_path, "-p", "no:cacheprovider", "--import-mode=importlib")
        assert result.ret == 0
        return
    if 'log="call.jsonl"' not in code:
        run_against_autopilots(make_a_log())
    compiled = compile(code, "snippet", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    started = []
    monkeypatch.setattr("asyncio.run", started.append)
    if coroutine := eval(compiled, {"__name__": "__main__"}):
        started.append(coroutine)
    for coroutine in started:
        run_against_autopilots(coroutine)


@pytest.mark.parametrize("line", COMMAND_LINES)
def test_a_command_line_works(line, tmp_path, monkeypatch):
    """Those that need a key, a server or minutes have their arguments parsed here, and are run by their own tests."""
    monkeypatch.chdir(tmp_path)
    name, *arguments = shlex.split(line)
    (tmp_path / "captures").mkdir()
    (tmp_path / "question.wav").touch()
    (tmp_path / "events.json").write_text('[{"type": "session.updated", "session": {"model": "gpt-realtime"}}]')
    run_against_autopilots(make_a_log("capture.jsonl", record="frames") if name == "import" else make_a_log())
    if name in ("import", "replay", "view") and "://" not in line:
        assert cli_support.run(name, *arguments).status == 0
    else:
        context = click.Context(cli.group)
        cli.group.get_command(context, name).make_context(name, arguments, context).close()


@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_table_is_current(name):
    current, wanted = regenerated(name)
    assert current == wanted


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in readme] == []


def test_the_reference_names_all_that_is_public():
    page = (ROOT / "docs/api.md").read_text()
    members = [name for name in dir(turnlog.Session) if not name.startswith("_")]
    arguments = [*inspect.signature(turnlog.connect).parameters, *inspect.signature(turnlog.resume).parameters]
    names = [*turnlog.__all__, *members, *arguments, *turnlog.Usage.__struct_fields__, *turnlog.Reply.__struct_fields__]
    assert [name for name in names if not re.search(rf"[`.(]{name}\b", page)] == []


def test_the_log_format_lists_every_event_and_field():
    rows = re.findall(r"^\| `([\w.]+)` \| `(\w+)` \|([^|]*)\|", (ROOT / "docs/log-format.md").read_text(), re.M)
    documented = {tag: (getattr(turnlog.events, name), tuple(re.findall(r"\w+", fields))) for tag, name, fields in rows}
    assert documented == {kind.__struct_config__.tag: (kind, kind.__struct_fields__) for kind in Event.__subclasses__()}


def test_the_manual_names_only_files_that_exist():
    paths = re.findall(
        r"`((?:core|projections|adapters|session|simulation|cli|tests|docs)/[\w./-]*)`",
        "".join(page.read_text() for page in {ROOT / "ARCHITECTURE.md", *PAGES}),
    )
    assert len(paths) > 30 and [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize(("page", "model"), [("gemini", "gemini:gemini-3.8-live"), ("gpt-live", "gpt-live:gpt-live-1")])
def test_each_profile_key_has_the_default_that_is_stated(page, model):
    profile = adapters.resolve(model, {})[1]
    rows = re.findall(
        r"^\| (`.*?) \| (.*?) \|", (ROOT / f"docs/{page}.md").read_text().split("`profile=` key")[1], re.M
    )
    assert len(rows) > 5
    for keys, values in rows:
        defaults = itertools.cycle(ast.literal_eval(value.strip("`").replace(",", "")) for value in values.split(", "))
        assert all(getattr(profile, key) == next(defaults) for key in re.findall(r"\w+", keys)), keys


def test_each_provider_reads_the_key_variables_that_are_stated():
    rows = re.findall(r"^\| (`[\w-]+:`.*?) \| (`[A-Z].*?) \|", (ROOT / "docs/providers.md").read_text(), re.M)
    assert len(rows) > 4
    for prefixes, variables in rows:
        for prefix in re.findall(r"[\w-]+:", prefixes):
            assert [*adapters.resolve(f"{prefix}m", {})[1].key_variables] == re.findall("`(.+?)`", variables)


@pytest.mark.parametrize(
    ("page", "words"),
    [
        ("steering", f"up to {given.POLITE_SECONDS} s for a caller"),
        ("steering", f"gives nothing for {given.STALL_SECONDS} s"),
        ("steering", f"you have {given.AGAIN_SECONDS} s to say"),
        ("steering", f"a pause of {keypad.PAUSE_SECONDS} s"),
        ("steering", f"gives up after {director.HANG_UP_SILENCE_SECONDS} s"),
        ("steering", f"after {director.HANG_UP_SECONDS} s in all"),
        ("recovery", f"From {rollover.ROLLOVER_SECONDS} s before the limit"),
        ("recovery", f"no pause by {rollover.FORCED_ROLLOVER_SECONDS} s before"),
        ("recovery", f"started no turn for {rollover.NOISE_SECONDS} s"),
        ("recovery", f"heard within {resending.HEARING_SECONDS} s"),
    ],
)
def test_a_time_is_as_stated(page, words):
    assert words in " ".join((ROOT / f"docs/{page}.md").read_text().split())


def test_every_error_code_is_described():
    sources = (path for folder in ("core", "adapters", "session") for path in (ROOT / folder).rglob("*.py"))
    made = {code for path in sources for code in re.findall(r'Problem\("(\w+)"', path.read_text())}
    section = (ROOT / "docs/api.md").read_text().partition("### Error codes")[2]
    described = {code for row in re.findall(r"^\| (`.*?) \|", section, re.M) for code in re.findall(r"`(\w+)`", row)}
    assert made <= set(OWN_CODES) == described - {"close_N", "http_N"}


def test_every_invariant_is_described():
    page = (ROOT / "docs/simulator.md").read_text()
    assert [code for code in CODES if f"`{code}`" not in page] == []


if __name__ == "__main__":
    for name, (page, _) in GENERATED.items():
        (ROOT / "docs" / page).write_text(regenerated(name)[1])
