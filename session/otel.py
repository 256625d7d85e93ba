"""A call as OpenTelemetry spans and metrics, by the GenAI semantic conventions."""

from collections.abc import Sequence
from contextlib import closing

from turnlog._api.replay import read_log
from turnlog._api.session import Session
from turnlog._runtime.journal import call_store
from turnlog._transport.network import NETWORK
from turnlog.core.errors import ConfigError
from turnlog.core.log import events as ev
from turnlog.core.log.records import Record
from turnlog.stores import Location, open_store

try:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider
except ImportError:
    raise ConfigError("Traces need an extra: pip install 'turnlog[otel]'.") from None

from turnlog._telemetry import Telemetry

__all__ = ["export", "follow"]


def export(
    log: Location,
    *,
    content: bool = False,
    tracer_provider: TracerProvider | None = None,
    meter_provider: MeterProvider | None = None,
) -> None:
    """Report a stored call, at the times when it happened. An imported capture has no date, and is taken to end now.

    With `content`, spans also hold instructions, messages, tool arguments and results, and error messages.
    """
    store = open_store(log)
    reader = read_log(store)
    started_at = reader.header.started_at
    if started_at is None:
        started_at = NETWORK.get().wall_time() - max((record.at for record in read_log(store)), default=0)
    with closing(Telemetry(started_at, content, tracer_provider, meter_provider)) as telemetry:
        for record in reader:
            telemetry.add(record)


async def follow(
    session: Session,
    *,
    content: bool = False,
    tracer_provider: TracerProvider | None = None,
    meter_provider: MeterProvider | None = None,
) -> None:
    """Report a live call from its beginning, or from where it was resumed, and return when it ends.

    Run this in a task that outlives the session. The session's own error is left for the app to get.
    """
    live, runtime = session.events(), session._runtime
    stored: dict[int, Record] = {}  # `events()` has what `redact=` keeps out of the log, and so out of traces

    def keep(records: Sequence[Record]) -> None:
        stored.update((record.seq, record) for record in records)

    runtime.journal.readers.append(keep)
    try:
        length = runtime.ledger.log.length
        if session.log.remote and not runtime.over:
            await runtime.journal.make_durable()
        started_at, past, resumed_at = await call_store(session.log, lambda: _read_past(session, length))
        with closing(Telemetry(started_at or 0, content, tracer_provider, meter_provider)) as telemetry:
            telemetry.catch_up(past[:resumed_at])
            for record in past[resumed_at:]:
                telemetry.add(record)
            if not (past and isinstance(past[-1].event, ev.SessionEnded)):
                async for record in live:
                    if (record := stored.pop(record.seq)).seq >= length:
                        telemetry.add(record)
                    # Reading on would raise the session's error here, and count as the app having seen it.
                    if isinstance(record.event, ev.SessionEnded):
                        break
    finally:
        runtime.journal.readers.remove(keep)


def _read_past(session: Session, length: int) -> tuple[float | None, list[Record], int]:
    """The last number is where in the records the call was last resumed."""
    reader = read_log(session.log)
    past: list[Record] = []
    configured_at = resumed_at = 0
    left = False  # a process has let go of the call
    for _, record in zip(range(length), reader, strict=False):
        match record.event:
            case ev.ConnectionDropped(reason="crash"):
                resumed_at = configured_at
            case ev.ConnectionDropped(reason="suspended") | ev.SessionEnded():
                left = True
            case ev.SessionConfigured():
                configured_at = len(past)
                resumed_at, left = configured_at if left else resumed_at, False
        if not isinstance(record.event, ev.AudioRecorded | ev.FrameRecorded):
            past.append(record)
    return reader.header.started_at, past, resumed_at
