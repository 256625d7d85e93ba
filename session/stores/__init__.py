"""Where logs are kept: memory, a file or Redis. Any object that follows `Store` will do as well."""

import os
import re

from turnlog.core.errors import ConfigError
from turnlog.core.log.store import Store
from turnlog.stores.file import FileStore
from turnlog.stores.memory import MemoryStore

__all__ = ["FileStore", "MemoryStore", "Store", "open_store"]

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
    # Even with its slashes wrong: taken for a path, it would be quoted in errors, password and all.
    if re.match(r"\s*rediss?:", text, re.IGNORECASE):
        try:
            from turnlog.stores.redis import RedisStore
        except ImportError:
            raise ConfigError("A log in Redis needs an extra: pip install 'turnlog[redis]'.") from None
        return RedisStore(text)
    if "://" in text:
        raise ConfigError("A log is a path, or a URL that begins with redis:// or rediss://. No other kind will do.")
    return FileStore(text)
