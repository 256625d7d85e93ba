import codecs

import pytest
from session.stores.lines import HEADER, records, started, stored
from session.stores.redis_servers import RedisServer, free_port

from turnlog import ConfigError, LogConflictError, LogError
from turnlog.stores import MemoryStore, delete, list_logs, open_store


def test_a_folder_lists_its_logs_and_no_other_files(tmp_path):
    (tmp_path / "monday").mkdir()
    for name in ("b.jsonl", "monday/a.log"):
        started(tmp_path / name, 1).close()
    (tmp_path / "edited.txt").write_bytes(codecs.BOM_UTF8 + HEADER + b"\r\n")
    (tmp_path / "damaged.jsonl").write_bytes(HEADER[:9])
    (tmp_path / "notes.txt").write_text("turnlog")
    (tmp_path / "capture.jsonl").write_text('{"type": "session.created"}\n')
    (tmp_path / "long.jsonl").write_text('{"audio": "%s"}\n' % ("A" * 9000))
    (tmp_path / "loop").symlink_to(tmp_path)
    expected = [str(tmp_path / name) for name in ("b.jsonl", "damaged.jsonl", "edited.txt", "monday/a.log")]
    assert list_logs(tmp_path) == expected
    assert list_logs(expected[0]) == expected[:1]


def test_redis_lists_urls_that_open(tmp_path):
    with RedisServer(tmp_path, password="s3cret") as server:
        url = server.url.replace("//", "//:s3cret@") + "?timeout=2"
        logs = [f"{url}#{name}" for name in ("a%20%5Bb%5D%40%C3%A9", "call-7", "call-70")]
        for log in logs:
            started(log, 2).close()
        server.admin.set("other", "key")
        assert list_logs(url) == logs
        assert [stored(log) for log in list_logs(url)] == [records(0, 2)] * 3
        assert list_logs(f"{url}#call-*") == logs[1:]
        assert [list_logs(log) for log in logs] == [[log] for log in logs]
        for log in logs:
            delete(log)
        assert server.admin.keys() == [b"other"]


def test_a_cluster_lists_the_logs_of_every_node(cluster):
    logs = [f"{cluster[0].url}#listed-{number:02}" for number in range(20)]
    for log in logs:
        started(log).close()
    assert list_logs(f"{cluster[0].url}#listed-*") == logs


def test_a_place_that_cannot_be_listed_is_an_error(tmp_path):
    with pytest.raises(LogError, match="missing: No such file"):
        list_logs(tmp_path / "missing")
    with pytest.raises(LogError, match="Cannot list") as raised:
        list_logs(f"redis://:s3cret@127.0.0.1:{free_port()}/0")
    assert "s3cret" not in str(raised.value)
    for where in (None, "", "s3://bucket"):
        with pytest.raises(ConfigError):
            list_logs(where)


@pytest.mark.parametrize("kind", ["memory", "file", "redis", "cluster"])
def test_a_deleted_log_is_gone_and_its_name_is_free(kind, new_log):
    log = MemoryStore() if kind == "memory" else new_log(kind)
    started(log, 3).close()
    delete(log)
    with pytest.raises(LogError, match=r"does not exist|holds no log"):
        delete(log)
    started(log, 1).close()
    assert stored(log) == records(0, 1)


def test_a_file_that_is_being_written_or_is_no_log_is_kept(tmp_path):
    writer = started(tmp_path / "live.jsonl", 1)
    with pytest.raises(LogConflictError):
        delete(tmp_path / "live.jsonl")
    writer.close()
    (tmp_path / "notes.txt").write_text("keep me")
    for path in (tmp_path / "notes.txt", tmp_path):
        with pytest.raises(LogError, match="is not a log"):
            delete(path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["live.jsonl", "notes.txt"]


def test_the_writer_of_a_deleted_redis_log_is_told_and_does_not_bring_it_back(new_log):
    writer = started(log := new_log("redis"), 1)
    delete(log)
    with pytest.raises(LogError, match="is gone"):
        writer.append(1, records(1, 2))
    with pytest.raises(LogError, match="does not exist"):
        list(open_store(log).read())
