"""Beginning a log, and reading one back to go on with it."""

from collections.abc import Sequence
from contextlib import suppress

from turnlog._api.replay import read_log
from turnlog.core import jsontext
from turnlog.core.errors import LogConflictError, LogError
from turnlog.core.log import events as ev
from turnlog.core.log.records import Fold, Record, apply
from turnlog.core.log.store import Store
from turnlog.core.state.ledger import Ledger


def begin_log(store: Store, header: bytes, records: Sequence[Record]) -> None:
    """The settings and `history=` are stored before anything is dialled, so a call that began can be resumed."""
    try:
        store.create(header)
    except LogConflictError:
        if not _deleted_if_unused(store):
            raise
        store.create(header)
    try:
        store.append(0, list(map(jsontext.encode, records)))
    except BaseException:
        store.close()
        raise


def _deleted_if_unused(store: Store) -> bool:
    with suppress(LogError):
        if (delete := getattr(store, "delete", None)) and _is_unused(store):
            store.claim()
            try:
                if _is_unused(store):  # another process may have begun a call in it meanwhile
                    delete()
                    return True
            finally:
                store.close()
    return False


def _is_unused(store: Store) -> bool:
    """Whether `connect` made it and failed. An imported log has no date, and need not show a connection."""
    reader, last = read_log(store), None
    for record in reader:
        if isinstance(last := record.event, ev.ConnectionOpened):
            return False
    return reader.header.started_at is not None and (last is None or isinstance(last, ev.SessionEnded))


def restore_log(store: Store, ledger: Ledger, *folds: Fold) -> float | None:
    """Returns when the call began."""
    reader, needed = read_log(store), 1
    for record in reader:
        ledger.log.restore(record)
        apply(folds, record)
        if record.seq == 0 and isinstance(record.event, ev.SessionConfigured):
            needed += record.event.history_records
    if ledger.log.length < needed or not ledger.connections.setup.model:
        raise LogError(f"{store} ends before the call's settings and history do, so that call never began.")
    return reader.header.started_at
