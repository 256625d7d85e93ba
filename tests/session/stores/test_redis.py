"""The Redis store against servers that restart, stall, fill up, move its keys and ask for passwords."""

import logging
import subprocess
import traceback
from contextlib import contextmanager

import pytest
from session.stores.lines import HEADER, records, started, stored
from session.stores.redis_servers import RedisServer, free_port, frozen, wait_until
from support import needs

from turnlog import LogConflictError, LogError
from turnlog.stores import open_store
from turnlog.stores.redis import TAIL_BYTES

RIGHTS = "on >hunter2 ~turnlog:* +eval +xadd +xlen +xrange +hget +hset +expire"


@pytest.fixture
def server(tmp_path):
    with RedisServer(tmp_path / "redis") as server:
        yield server


@contextmanager
def forgotten(server):
    """What is written inside is acknowledged, and then lost in a restart."""
    server.admin.save()
    yield
    server.restart()


def test_a_log_that_does_not_exist_cannot_be_read(new_log):
    with pytest.raises(LogError, match="does not exist"):
        stored(new_log("redis"))


def test_calls_share_their_server_s_connections(server):
    before = server.admin.info("stats")["total_connections_received"]
    writers = [started(f"{server.url}#call-{number}", 1) for number in range(50)]
    for writer in writers:
        writer.sync()
    assert server.admin.info("stats")["total_connections_received"] - before == 1


def test_a_long_log_is_read_a_page_at_a_time(server):
    lines = started(f"{server.url}#call", 1000).read()
    assert next(lines) == HEADER
    server.admin.flushall()
    with pytest.raises(LogError, match="lacks lines"):
        list(lines)


# Outages


def test_an_append_that_timed_out_and_landed_anyway_is_not_stored_twice(server):
    writer = started(log := f"{server.url}?timeout=0.5#call", 2)
    with frozen(server), pytest.raises(OSError, match="Timeout"):
        writer.append(2, records(2, 4))
    wait_until(lambda: stored(log) == records(0, 4))
    writer.append(2, records(2, 6))
    assert stored(log) == records(0, 6)


def test_a_create_that_timed_out_and_landed_anyway_can_be_repeated(server):
    started(f"{server.url}?timeout=0.5#another")
    writer = open_store(f"{server.url}?timeout=0.5#call")
    with frozen(server), pytest.raises(OSError, match="Timeout"):
        writer.create(HEADER)
    wait_until(lambda: server.admin.exists("turnlog:{call}:lines"))
    writer.create(HEADER)
    assert list(writer.read()) == [HEADER]


def test_a_server_that_is_down_is_a_passing_failure(server):
    writer = started(log := f"{server.url}#call", 1)
    server.admin.save()
    server.kill()
    for attempt in (lambda: writer.append(1, records(1, 2)), writer.sync, open_store(log).claim, lambda: stored(log)):
        with pytest.raises(OSError, match="refused"):
            attempt()
    server.start()
    writer.append(1, records(1, 3))
    assert stored(log) == records(0, 3)


@pytest.mark.parametrize(("setting", "cause"), [("maxmemory", "memory"), ("min-replicas-to-write", "replicas")])
def test_a_server_that_refuses_writes_for_now_stores_no_part_of_a_batch(server, setting, cause):
    writer = started(log := f"{server.url}#call", 1)
    server.admin.config_set(setting, 1)
    with pytest.raises(OSError, match=cause):
        writer.append(1, records(1, 4))
    assert stored(log) == records(0, 1)
    server.admin.config_set(setting, 0)
    writer.append(1, records(1, 4))
    assert stored(log) == records(0, 4)


@pytest.mark.parametrize("more", [0, 2])
def test_an_acknowledged_tail_that_a_restart_lost_is_written_again(server, more):
    writer = started(log := f"{server.url}#call", 2)
    with forgotten(server):
        writer.append(2, records(2, 5))
    assert stored(log) == records(0, 2)
    writer.append(5, records(5, 5 + more)) if more else writer.sync()
    assert stored(log) == records(0, 5 + more)


def test_a_lost_tail_too_long_to_restore_is_an_error_and_leaves_no_gap(server):
    writer = started(log := f"{server.url}#call", 2)
    with forgotten(server):
        writer.append(2, records(2, 5, padding=TAIL_BYTES // 3))
    with pytest.raises(LogError, match="lost its last 3 records"):
        writer.append(5, records(5, 6))
    assert stored(log) == records(0, 2)


def test_a_restart_that_loses_a_claim_still_leaves_one_writer(server):
    first, second = started(log := f"{server.url}#call", 2), open_store(log)
    with forgotten(server):
        second.claim()
        second.append(2, [b'{"from":"second"}'])
    first.append(2, records(2, 3))
    with pytest.raises(LogConflictError, match="lost this one's claim"):
        second.append(3, [b'{"from":"second"}'])
    assert stored(log) == records(0, 3)


def test_a_log_that_was_deleted_is_not_brought_back(server):
    writer = started(f"{server.url}#call", 2)
    server.admin.flushall()
    with pytest.raises(LogError, match="is gone"):
        writer.append(2, records(2, 3))
    assert server.admin.keys() == []


def test_a_key_of_another_type_is_left_alone(server):
    server.admin.set("turnlog:{call}:lines", "theirs")
    with pytest.raises(LogError, match="wrong kind of value"):
        started(f"{server.url}#call")
    assert server.admin.get("turnlog:{call}:lines") == b"theirs"


# Retention and durability


def test_retention_counts_from_the_last_write_and_outlives_its_writer(server):
    def lifetimes():
        return {round(server.admin.ttl(key), -2) for key in server.admin.scan_iter()}

    writer = started(f"{server.url}?retention=5000#call", 1)
    assert lifetimes() == {5000}
    for seq, option, expected in [(1, "", 5000), (2, "?retention=9000", 9000)]:
        writer = open_store(f"{server.url}{option}#call")
        writer.claim()
        for key in server.admin.scan_iter():
            server.admin.expire(key, 100)
        writer.append(seq, records(seq, seq + 1))
        assert lifetimes() == {expected}


def test_without_retention_a_log_is_kept(server):
    started(f"{server.url}#call", 1)
    assert [server.admin.ttl(key) for key in server.admin.scan_iter()] == [-1, -1]


@pytest.mark.parametrize("appendfsync", ["always", "everysec", "no"])
def test_what_was_synced_survives_a_killed_server(tmp_path, appendfsync):
    with RedisServer(tmp_path, appendonly="yes", appendfsync=appendfsync) as server:
        started(log := f"{server.url}#call", 3).sync()
        server.restart()
        assert stored(log) == records(0, 3)


def test_sync_waits_for_a_replica(tmp_path):
    with RedisServer(tmp_path / "primary", repl_diskless_sync_delay=0) as primary:
        writer = started(f"{primary.url}?timeout=2#call")
        with RedisServer(tmp_path / "replica", replicaof=f"127.0.0.1 {primary.port}") as replica:
            wait_until(lambda: primary.admin.set("probe", 1) and primary.admin.wait(1, 50))
            with frozen(replica):
                writer.append(0, records(0, 3))
                with pytest.raises(OSError, match="0 of 1 replicas"):
                    writer.sync()
            wait_until(lambda: primary.admin.set("probe", 2) and primary.admin.wait(1, 50))
            writer.sync()
            assert stored(f"{replica.url}#call") == records(0, 3)
            with pytest.raises(OSError, match=r"(?i)read.only"):
                open_store(f"{replica.url}#call").claim()


# Credentials


def test_a_password_with_awkward_characters_logs_in(tmp_path):
    with RedisServer(tmp_path, password="a/b#c?d@e") as server:
        started(log := f"redis://:a%2Fb%23c%3Fd%40e@127.0.0.1:{server.port}/2#call", 2).sync()
        assert stored(log) == records(0, 2)
        assert list(server.admin.info("keyspace")) == ["db2"]


def test_a_user_with_only_the_documented_rights_can_do_everything(server):
    server.admin.execute_command("ACL", "SETUSER", "app", *RIGHTS.split())
    started(log := f"redis://app:hunter2@127.0.0.1:{server.port}?retention=60#call", 2).sync()
    open_store(log).claim()
    assert stored(log) == records(0, 2)


@pytest.mark.parametrize("settings", [{"password": "another"}, {}, {"rename_command": "AUTH HIDDEN"}])
def test_a_refused_password_is_final_and_is_not_shown(tmp_path, caplog, settings):
    caplog.set_level(logging.DEBUG)
    with RedisServer(tmp_path, **settings) as server, pytest.raises(LogError) as refused:
        location = f"redis://:hunter2@127.0.0.1:{server.port}#call"
        started(location)
    assert "hunter2" not in "".join(traceback.format_exception(refused.value)) + caplog.text
    assert refused.value.__context__ is None


def test_tls_checks_the_server_s_certificate(tmp_path):
    certificate, key, port = tmp_path / "certificate.pem", tmp_path / "key.pem", free_port()
    request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([needs("openssl"), *request.split(), *files], check=True, capture_output=True)
    with RedisServer(tmp_path, tls_port=port, tls_cert_file=certificate, tls_key_file=key, tls_auth_clients="no"):
        with pytest.raises(OSError, match="certificate verify failed"):
            started(f"rediss://127.0.0.1:{port}#call")
        started(log := f"rediss://127.0.0.1:{port}?ssl_ca_certs={certificate}#call", 2).sync()
        assert stored(log) == records(0, 2)


# Cluster


def holder(cluster, name):
    (node,) = [node for node in cluster if node.admin.keys(f"turnlog:{{{name}}}:*")]
    return node


def test_any_node_s_url_reaches_logs_on_every_node(cluster):
    names = [f"spread-{number}" for number in range(12)]
    for name in names:
        started(f"{cluster[0].url}#{name}", 2)
    assert {holder(cluster, name) for name in names} == set(cluster)
    assert all(stored(f"{node.url}#{name}") == records(0, 2) for node in cluster for name in names)


def test_a_writer_follows_its_log_to_another_node(cluster):
    writer = started(log := f"{cluster[0].url}#moving", 1)
    source = holder(cluster, "moving")
    target = next(node for node in cluster if node is not source)
    slot = source.cluster("KEYSLOT", "moving")
    target.cluster("SETSLOT", slot, "IMPORTING", source.cluster("MYID"))
    source.cluster("SETSLOT", slot, "MIGRATING", target.cluster("MYID"))
    source.admin.migrate("127.0.0.1", target.port, ["turnlog:{moving}:lines"], 0, 5000)
    with pytest.raises(OSError):  # one key on each node
        writer.append(1, records(1, 2))
    source.admin.migrate("127.0.0.1", target.port, ["turnlog:{moving}:writer"], 0, 5000)
    writer.append(1, records(1, 3))
    for node in (target, *cluster):
        node.cluster("SETSLOT", slot, "NODE", target.cluster("MYID"))
    writer.append(3, records(3, 4))
    writer.sync()
    assert holder(cluster, "moving") is target
    assert stored(log) == records(0, 4)


def test_a_writer_outlasts_a_restart_of_its_node(cluster):
    writer = started(log := f"{cluster[0].url}#restarting", 1)
    node = holder(cluster, "restarting")
    node.kill()
    try:
        with pytest.raises(OSError):
            writer.append(1, records(1, 2))
    finally:
        node.start()
        wait_until(lambda: b"cluster_state:ok" in node.cluster("INFO"))
    writer.append(1, records(1, 3))
    assert stored(log) == records(0, 3)


def test_a_cluster_s_user_needs_the_documented_rights_and_is_told_if_one_is_missing(cluster):
    def allow(rights):
        for node in cluster:
            node.admin.execute_command("ACL", "SETUSER", "app", *rights.split())

    started(f"{cluster[0].url}#rights").close()
    elsewhere = next(node for node in cluster if node is not holder(cluster, "rights"))
    writer = open_store(f"redis://app:hunter2@127.0.0.1:{elsewhere.port}#rights")
    allow(RIGHTS)
    with pytest.raises(LogError, match="may not run CLUSTER SLOTS"):
        writer.claim()
    allow("+cluster|slots +command +asking")
    writer.claim()
    writer.append(0, records(0, 2))
    writer.sync()
    assert list(writer.read(1)) == records(0, 2)


def test_a_cluster_has_only_database_0(cluster):
    with pytest.raises(LogError):
        started(f"redis://127.0.0.1:{cluster[0].port}/1#call")
