import itertools

import pytest
from session.stores.redis_servers import RedisServer, redis_cluster

_numbers = itertools.count()


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with RedisServer(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with redis_cluster(tmp_path_factory.mktemp("cluster")) as nodes:
        yield nodes


@pytest.fixture
def new_log(request, tmp_path):
    """Makes a path or a URL, of the kind asked for, at which there is no log yet."""

    def location(kind):
        number = next(_numbers)
        if kind == "file":
            return str(tmp_path / f"call-{number}.jsonl")
        if kind == "cluster":
            return f"{request.getfixturevalue('cluster')[number % 3].url}#call-{number}"
        return f"{request.getfixturevalue('shared_redis').url}#call-{number}"

    return location
