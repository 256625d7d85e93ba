"""Where logs are kept: memory, a file or Redis. Any object that follows `Store` will do as well."""

import importlib
import os
import re

from turnlog.core.errors import ConfigError, LogError
from turnlog.core.log.store import Store
from turnlog.stores.file import FileStore, is_log, logs_in
from turnlog.stores.memory import MemoryStore

__all__ = ["FileStore", "MemoryStore", "Store", "delete", "list_logs", "open_store"]

Location = str | os.PathLike[str] | Store

_STORE_MEMBERS = ("remote", "create", "claim", "append", "sync", "read", "close")


def open_store(log: Location) -> Store:
    """The store for a path or a URL. Nothing is opened until it is used."""
    if not isinstance(log, str | os.PathLike):
        if not all(hasattr(log, member) for member in _STORE_MEMBERS):
            raise ConfigError(
                f"A log is a path, a redis:// URL or a store, not {type(log).__name__}. "
                f"A store has {', '.join(_STORE_MEMBERS)}."
            )
        return log
    text = os.fsdecode(log)
    if _is_redis(text):
        from turnlog.stores.redis import RedisStore

        return RedisStore(text)
    return FileStore(text)


def list_logs(where: str | os.PathLike[str]) -> list[str]:
    """The paths of the logs in a folder and those below it, or the URLs of the logs in a Redis database, sorted.

    The URLs keep the password and options of `where`, so that they can be opened. `str(open_store(url))` has neither.
    """
    if not isinstance(where, str | os.PathLike):
        raise ConfigError(f"Logs are listed in a folder or at a redis:// URL, not in {type(where).__name__}.")
    text = os.fsdecode(where)
    try:
        if _is_redis(text):
            from turnlog.stores.redis import logs_at

            return sorted(logs_at(text))
        return sorted(logs_in(text))
    except OSError as error:
        raise LogError(f"Cannot list the logs in {error.filename or 'Redis'}: {error.strerror or error}.") from None


def delete(log: Location) -> None:
    """Remove a log for good. A file that a session is writing to is refused; a call that is live in Redis fails."""
    store = open_store(log)
    if not (remove := getattr(store, "delete", None)):
        raise ConfigError(f"The log {store} cannot be deleted: its store has no delete().")
    try:
        if isinstance(store, FileStore) and os.path.exists(store.path) and not is_log(store.path):
            raise LogError(f"{store} is not a log, so it was not deleted.")
        store.claim()
        try:
            remove()
        finally:
            store.close()
    except OSError as error:
        raise LogError(f"Cannot delete the log {store}: {error.strerror or error}.") from None


def _is_redis(text: str) -> bool:
    # Even with its slashes wrong: taken for a path, it would be quoted in errors, password and all.
    if re.match(r"\s*rediss?:", text, re.IGNORECASE):
        try:
            importlib.import_module("turnlog.stores.redis")
        except ImportError:
            raise ConfigError("A log in Redis needs an extra: pip install 'turnlog[redis]'.") from None
        return True
    if "://" in text:
        raise ConfigError("A log is a path, or a URL that begins with redis:// or rediss://. No other kind will do.")
    return False
