"""Lines for tests of stores, which do not look inside them."""

from turnlog.stores import open_store

HEADER = b'{"format":"turnlog","version":1}'


def records(start, stop, padding=0):
    return [b'{"seq":%d,"padding":"%s"}' % (seq, b"x" * padding) for seq in range(start, stop)]


def started(location, count=0):
    """The writer of a new log with `count` records."""
    store = open_store(location)
    store.create(HEADER)
    store.append(0, records(0, count))
    return store


def stored(location):
    return list(open_store(location).read(1))
