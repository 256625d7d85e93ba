"""Records one short call with each provider whose key is set."""

import time
from collections.abc import Mapping
from pathlib import Path

import anyio

import turnlog
from turnlog import adapters
from turnlog.simulation.drift.check import Report, Row, Skip, compare
from turnlog.simulation.providers import PROVIDERS

# Vertex reads the same variables as the Gemini API, so a key there does not show that it is meant for Vertex.
_CALLED = [provider for provider in PROVIDERS if provider not in ("vertex", "compatible")]
_LIMITS = turnlog.Limits(seconds=60, responses=8)
_REPLY_SECONDS = 30


async def get_weather(city: str) -> str:
    """The weather in a city."""
    return "Four degrees and raining."


async def _record_calls(
    folder: Path, environ: Mapping[str, str], urls: Mapping[str, str] | None = None
) -> tuple[list[Skip], list[Row]]:
    """Write a log of each call into `folder`. Returns the providers passed over, and the calls that failed."""
    skipped: list[Skip] = []
    failed: list[Row] = []

    async def record(provider: str, model: str, key: str) -> None:
        log = folder / f"{provider}-{time.time_ns() // 10**6}.jsonl"
        settings = turnlog.Model(model, api_key=key, url=(urls or {}).get(provider))
        try:
            problem = await _tool_round(settings, log)
        except turnlog.ConfigError as error:  # such as an Azure key with no endpoint
            skipped.append(Skip(f"live {provider}", str(error)))
            return
        except turnlog.TurnlogError as error:
            problem = str(error)
        has_frames = log.exists() and _has_frames(log)
        if not has_frames:
            log.unlink(missing_ok=True)  # it would be bad input to every later run
        if problem:
            failed.append(Row(provider, "call", model, problem, [log.name] * has_frames))

    async with anyio.create_task_group() as group:
        for provider in _CALLED if urls is None else urls:
            model = PROVIDERS[provider].model
            variables = adapters.resolve(model, {})[1].key_variables
            if key := next(filter(None, map(environ.get, variables)), None):
                group.start_soon(record, provider, model, key)
            else:
                skipped.append(Skip(f"live {provider}", f"there is no key: set {' or '.join(variables)}"))
    return skipped, failed


async def _tool_round(model: turnlog.Model, log: Path) -> str | None:
    async with turnlog.connect(
        model,
        instructions="Use get_weather for the weather, and answer in one short sentence.",
        tools=[get_weather],
        log=log,
        record="frames",
        limits=_LIMITS,
        reconnect=False,
        reply_timeout=_REPLY_SECONDS,
    ) as session:
        await session.send("What is the weather in Oslo?")
        reply = await session.wait_for_reply()
    return None if reply.status == "answered" else f"the reply was {reply.status}: {reply.error or 'no reason given'}"


def _has_frames(log: Path) -> bool:
    return any(isinstance(record.event, turnlog.events.FrameRecorded) for record in turnlog.replay(log).records())


def compare_live(folder: Path, environ: Mapping[str, str], urls: Mapping[str, str] | None = None) -> Report:
    """Record, then compare the folder. A call that failed is critical, unless its capture has the provider's excuse.

    With `urls`, only the providers that it names are called, at those addresses.
    """
    folder.mkdir(parents=True, exist_ok=True)
    skipped, failed = anyio.run(_record_calls, folder, environ, urls)
    report = compare(folder)
    excused = {skip.source for skip in report.skipped}
    report.critical += [row for row in failed if not excused.intersection(row.captures)]
    report.skipped += skipped
    return report
