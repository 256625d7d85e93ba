"""A stored call's state, with no network and no event loop."""

from collections.abc import Iterator

from turnlog.core.errors import LogError, UsageError
from turnlog.core.log.records import LogReader, Record, apply
from turnlog.core.log.store import Store
from turnlog.core.log.values import Json, Setup
from turnlog.projections.latency import Latency, latency
from turnlog.projections.obligations import Reply
from turnlog.projections.silences import Silence, silences
from turnlog.projections.state import Projections, State
from turnlog.stores import Location, open_store


def read_log(store: Store) -> LogReader:
    def lines() -> Iterator[bytes]:
        try:
            yield from store.read()
        except OSError as error:
            raise LogError(f"Cannot read the log {store}: {error}.") from None

    return LogReader(lines(), str(store))


class Replay(State):
    """A call as it stood after record `seq`."""

    def __init__(self, store: Store, at: int | None) -> None:
        super().__init__(Projections())
        self._store = store
        self._projections.obligations.settlements = []
        reader, folds = read_log(store), self._projections.folds
        self.started_at = reader.header.started_at
        self.seq = -1
        for record in reader:
            apply(folds, record)
            self.seq = record.seq
            if record.seq == at:
                break
        if at is not None and at != self.seq:
            raise UsageError(f"The log has no record {at}; its last is {self.seq}.")

    @property
    def model(self) -> str | None:
        return self.settings.model if self.settings else None

    @property
    def settings(self) -> Setup | None:
        """As they stood last, after any `update` or failover. They hold no key."""
        return self._projections.facts.setup

    @property
    def metadata(self) -> Json:
        return dict(self.settings.metadata) if self.settings else {}

    @property
    def replies(self) -> tuple[Reply, ...]:
        """What `Session.replies()` gave, in order."""
        settlements = self._projections.obligations.settlements or ()
        return tuple(reply for _, reply, is_announced in settlements if is_announced)

    def records(self) -> Iterator[Record]:
        """Reads them from the log again, so a long call is never held in memory."""
        return (record for _, record in zip(range(self.seq + 1), read_log(self._store), strict=False))

    @property
    def latency(self) -> Latency:
        return latency(self.records())

    @property
    def silences(self) -> tuple[Silence, ...]:
        return silences(self.records())


def replay(log: Location, at: int | None = None) -> Replay:
    """What the live session had after the record numbered `at`, or at the end."""
    return Replay(open_store(log), at)
