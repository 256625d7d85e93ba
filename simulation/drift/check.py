"""Holds the simulated providers to captures of the real ones, to the vendors' SDKs and to what the adapters read."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from turnlog import adapters
from turnlog.core.errors import UsageError
from turnlog.simulation.drift.captures import Connection, read_connections, refusal
from turnlog.simulation.drift.protocols import PROTOCOLS
from turnlog.simulation.drift.rehearsal import Rehearsal
from turnlog.simulation.drift.rules import Comparison, Difference, undeclared, untried
from turnlog.simulation.drift.shapes import Shapes
from turnlog.simulation.drift.types import SDKS, Declared, declared_by_sdk, read_by_adapter
from turnlog.simulation.providers import PROVIDERS

_TAKES_OF_OWN_CALL = 10
_TAKES_OF_CAPTURE = 4
_FRAMES_OF_CAPTURE = 12  # the handshake, any seeded history and the first turns
_WITHOUT_SDK = ("xai", "voice-live")  # the `openai` package does not describe these dialects


@dataclass
class Row:
    provider: str
    kind: str
    subject: str
    detail: str
    captures: list[str]


@dataclass
class Skip:
    source: str
    reason: str


@dataclass
class Report:
    compared: int = 0  # captures
    critical: list[Row] = field(default_factory=list)
    skipped: list[Skip] = field(default_factory=list)
    notes: list[Row] = field(default_factory=list)

    def add(self, provider: str, differences: Iterable[Difference], source: str | None = None) -> None:
        """One row for a difference, however many captures show it."""
        for kind, subject, detail, critical in differences:
            rows, key = self.critical if critical else self.notes, (provider, kind, subject)
            row = next((row for row in rows if (row.provider, row.kind, row.subject) == key), None)
            if row is None:
                rows.append(row := Row(*key, detail, []))
            if source and source not in row.captures:
                row.captures.append(source)


def compare(folder: Path, seed: int = 0) -> Report:
    """Compare every capture, and every log written with `record="frames"`, in the folder and below it."""
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder.")
    report, by_protocol = Report(), defaultdict[str, list[Connection]](list)
    for path in sorted(folder.rglob("*.jsonl")):
        source = path.relative_to(folder).as_posix()
        connections = read_connections(path, source)
        refusals = [refusal(connection) for connection in connections]
        answered = [each for each, why in zip(connections, refusals, strict=True) if any(each.received) and not why]
        for connection in answered:
            by_protocol[adapters.PROVIDERS[connection.provider].protocol].append(connection)
        if answered:
            report.compared += 1
        elif reason := next(filter(None, refusals), None):
            report.skipped.append(Skip(source, f"the provider generated nothing: {reason}"))
        else:
            empty = Difference("empty", source, "it has no frame from the provider, and no reason for that", True)
            report.add(connections[0].provider, [empty], source)
    for protocol, connections in by_protocol.items():
        _compare_protocol(protocol, connections, report, seed)
    if not report.compared:
        report.add("all", [Difference("empty", str(folder), "there is no capture to compare", True)])
    return report


def _compare_protocol(protocol: str, connections: Sequence[Connection], report: Report, seed: int) -> None:
    adapter, sdk, nothing = read_by_adapter(protocol), declared_by_sdk(protocol), Declared({})
    if sdk is None:
        report.skipped.append(Skip(f"{protocol} SDK types", f"pip install --upgrade {SDKS[protocol]} to compare them"))
    simulators = []
    for provider in (name for name in PROVIDERS if adapters.PROVIDERS[name].protocol == protocol):
        own = [connection for connection in connections if connection.provider == provider]
        simulators.append(simulated := _rehearse(provider, protocol, own, seed))
        captures = defaultdict[str, Shapes](lambda: Shapes(PROTOCOLS[protocol]))
        for connection in own:
            captures[connection.source].add(connection.received)
        its_sdk = None if provider in _WITHOUT_SDK else sdk
        stands_in = provider == "voice-live" and all(each.model.startswith("openai:") for each in own)
        comparison = Comparison(simulated, list(captures.values()), adapter, its_sdk or nothing, stands_in)
        for source, capture in captures.items():
            report.add(provider, comparison.differences(capture), source)
        if its_sdk and captures:
            report.add(provider, undeclared(its_sdk, simulated, comparison.recorded))
    report.add(protocol, untried(adapter, sdk or nothing, simulators))


def _rehearse(provider: str, protocol_name: str, connections: Sequence[Connection], seed: int) -> Shapes:
    """The captures' own clients take part, because much of what a provider sends echoes the client's settings."""
    protocol = PROTOCOLS[protocol_name]
    rehearsal, shapes = Rehearsal(provider, protocol, seed), Shapes(protocol)
    calls = [(path, frames, _TAKES_OF_OWN_CALL) for path, frames in protocol.calls(provider)]
    for connection in connections:
        path = protocol.path(provider, connection.model.partition(":")[2], attached=connection.attached)
        frames = [frame for frame in connection.sent if not protocol.is_audio(frame)]
        calls.append((path, frames[:_FRAMES_OF_CAPTURE], _TAKES_OF_CAPTURE))
    for call in calls:
        for heard, settled in rehearsal.play(*call):
            shapes.add(heard, settled=settled)
    return shapes
