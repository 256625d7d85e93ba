"""What a log needs of redis-py: one client for each server or cluster, and errors in a store's terms."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from redis import Redis, RedisCluster, exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry

from turnlog.core.errors import LogError
from turnlog.stores._redis_url import Address, Server

Client = Redis | RedisCluster
Commands = Sequence[tuple[Any, ...]]

# A thread uses one connection at a time, so their number is the real bound. redis-py's own is 100.
_CONNECTIONS = 1 << 16
_SILENT_REPLICA_SECONDS = 3  # a healthy replica reports every second
_PASSING_ERRORS = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ClusterError,
    exceptions.RedisClusterException,
    exceptions.AskError,
)
_PASSING_CODES = {"BUSY", "MISCONF", "NOREPLICAS", "OOM", "READONLY", "TRYAGAIN", "UNBLOCKED"}

_clients: dict[Server, Client] = {}


@contextmanager
def connected(address: Address) -> Iterator[Any]:
    """Inside, a failure that may pass becomes an `OSError`, and any other a `LogError`."""
    server = address.server
    try:
        yield _clients.get(server) or _first_client(server)
        return
    except exceptions.MovedError:
        if isinstance(_clients.get(server), RedisCluster):
            may_pass, cause = True, "the cluster is moving the log to another node"
        else:
            _clients.pop(server, None)
            may_pass, cause = False, "the server is part of a cluster, and this user may not run CLUSTER SLOTS"
    except (exceptions.RedisError, exceptions.RedisClusterException) as error:
        if isinstance(error, exceptions.ReadOnlyError) and isinstance(client := _clients.get(server), Redis):
            # After a failover the host name leads to the new primary, but open connections lead to the old one.
            client.connection_pool.disconnect(inuse_connections=False)
        may_pass = _may_pass(error)
        # A server that does not know a command quotes its arguments, which for AUTH are the password.
        cause = str(error).partition(", with args")[0].partition(" script: ")[0].rstrip(". ")
    raise OSError(cause) if may_pass else LogError(f"Cannot use the log {address}: {cause}.")


def node_name(server: Server, key: str) -> str | None:
    """Which node of a cluster has the key, as far as is known without asking."""
    if isinstance(client := _clients.get(server), RedisCluster):
        with suppress(exceptions.RedisClusterException):
            return getattr(_holder(client, key), "name", None)
    return None


def write_together(client: Client, key: str, commands: Commands) -> list[Any]:
    """In one round trip to the node that has `key`. A command that fails has its error for a reply."""
    pipeline = _node(client, key).pipeline(transaction=False)
    for command in commands:
        pipeline.execute_command(*command)
    return list(pipeline.execute(raise_on_error=False))


def write_durably(client: Client, server: Server, key: str, commands: Commands) -> list[Any]:
    """`write_together`, which returns once these and all before them are on the disk and on the live replicas."""
    node = _node(client, key)
    # Any of these may be forbidden to this user, or unknown to this server.
    facts = node.pipeline(transaction=False).info("replication").config_get("appendfsync")
    replication, config = (_if_offered(reply) or {} for reply in facts.execute(raise_on_error=False))
    replicas = sum(
        isinstance(replica, dict) and replica.get("state") == "online" and replica["lag"] <= _SILENT_REPLICA_SECONDS
        for replica in replication.values()
    )
    ever_syncs = config.get("appendfsync") != "no"

    # WAIT and WAITAOF cover only the writes of their own connection, hence one pipeline.
    patience_ms = max(1, int(server.timeout * 400))
    waits = [("WAIT", replicas, patience_ms), ("WAITAOF", int(ever_syncs), 0, patience_ms)]
    *replies, copies, synced = write_together(node, key, [*commands, *waits])
    if all(isinstance(reply, Exception) for reply in replies):
        raise replies[0]
    if _if_offered(copies) is not None and copies < replicas:
        raise OSError(f"only {copies} of {replicas} replicas confirmed the write in time")
    if _if_offered(synced) is not None and ever_syncs and not synced[0]:
        raise OSError("the server did not sync its append-only file in time")
    return replies


def _holder(cluster: Any, key: str) -> Any:
    return cluster.get_node_from_key(key)


def _node(client: Any, key: str) -> Any:
    return client.get_redis_connection(_holder(client, key)) if isinstance(client, RedisCluster) else client


def _if_offered(reply: Any) -> Any:
    if not isinstance(reply, Exception):
        return reply
    if _may_pass(reply):
        raise reply
    return None


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, exceptions.RedisClusterException) and error.__cause__:
        return _may_pass(error.__cause__)
    if isinstance(error, exceptions.AuthenticationError | exceptions.AuthorizationError):
        return False
    return isinstance(error, _PASSING_ERRORS) or getattr(error, "status_code", None) in _PASSING_CODES


def _first_client(server: Server) -> Client:
    # No lock: behind one, each call would wait out the timeouts of all the calls before it.
    client = _dial(server)
    if (shared := _clients.setdefault(server, client)) is not client:
        client.close()
    return shared


def _dial(server: Server) -> Client:
    settings: dict[str, Any] = {
        "host": server.host,
        "port": server.port,
        "username": server.username,
        "password": server.password,
        "protocol": 2,
        "socket_timeout": server.timeout,
        "socket_connect_timeout": server.timeout,
        "max_connections": _CONNECTIONS,
        # Once, for a pooled connection that died while idle. Waiting out an outage is the journal's job.
        "retry": Retry(NoBackoff(), 1, (exceptions.ConnectionError,)),
        **({"ssl": True, **dict(server.tls_files)} if server.tls else {}),
    }
    node = Redis(db=server.db, **settings)
    if _if_offered(node.pipeline(transaction=False).cluster("SLOTS").execute(raise_on_error=False)[0]) is None:
        return node
    node.close()
    if server.db:
        raise exceptions.DataError("a log in a cluster must be in database 0")
    # The URL's host stays a way into the cluster, even if every node comes back at another address.
    return RedisCluster(dynamic_startup_nodes=False, require_full_coverage=False, **settings)
