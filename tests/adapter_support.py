"""What the tests of an adapter alone have in common."""

from turnlog import adapters
from turnlog.core.adapter import Link
from turnlog.core.log.values import Clock
from turnlog.core.state.ledger import Ledger
from turnlog.projections.state import Projections


def new_adapter(setup, ledger=None, profile=None, resumption=None, tag=""):
    kind, profile = adapters.resolve(setup.model, profile or {})
    link = Link.to(ledger or Ledger(Clock(), Projections()), tag)
    link.resumption = resumption
    return kind(setup, profile, link)


def pass_time(adapter, seconds):
    """Each timer runs at its own time."""
    end = adapter.clock.now + seconds
    while adapter.deadline <= end:
        adapter.clock.now = max(adapter.clock.now, adapter.deadline)
        adapter.tick()
    adapter.clock.now = end


class Lagging:
    """A converter that keeps the last byte back."""

    kept = b""

    def convert(self, data):
        data, self.kept = self.kept + data[:-1], data[-1:]
        return data

    def flush(self):
        data, self.kept = self.kept, b""
        return data
