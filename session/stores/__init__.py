"""Where logs are kept: memory, a file or Redis. Any object that follows `Store` will do as well."""

import os

from turnlog.core.errors import ConfigError
from turnlog.core.store import Store
from turnlog.stores.file import FileStore
from turnlog.stores.memory import MemoryStore

__all__ = ["FileStore", "MemoryStore", "Store", "open_store"]

Location = str | os.PathLike[str] | Store


def open_store(log: Location) -> Store:
    """The store for a path or a URL. Nothing is opened until it is used."""
    if isinstance(log, str) and "://" in log:
        scheme = log.partition("://")[0]
        if scheme not in ("redis", "rediss", "redis+cluster", "rediss+cluster"):
            raise ConfigError(f"A log is a path or a redis:// URL, not a {scheme[:20]}:// URL.")
        try:
            from turnlog.stores.redis import RedisStore
        except ImportError:
            raise ConfigError("A log in Redis needs an extra: pip install 'turnlog[redis]'.") from None
        return RedisStore(log)
    if isinstance(log, str | os.PathLike):
        return FileStore(log)
    if not hasattr(log, "append") or not hasattr(log, "claim"):
        raise ConfigError(f"A log is a path, a redis:// URL or a store, not {type(log).__name__}.")
    return log
