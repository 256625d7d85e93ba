import traceback
from pathlib import Path

import pytest

from turnlog import ConfigError
from turnlog.stores import open_store


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("redis://127.0.0.1#call-7", "redis://127.0.0.1:6379/0#call-7"),
        ("REDIS://app:hunter2@127.0.0.1:7000/3?retention=60#a%20b", "redis://127.0.0.1:7000/3#a%20b"),
        ("rediss://:hunter2@[::1]/#tenant/+4420", "rediss://[::1]:6379/0#tenant/+4420"),
        ("redis://:hun@ter2@127.0.0.1#call-7", "redis://127.0.0.1:6379/0#call-7"),
    ],
)
def test_a_store_is_named_by_its_url_less_the_credentials(url, name):
    store = open_store(url)
    assert str(store) == name
    assert repr(store) == f"<RedisStore {name}>"
    assert "hunter2" not in repr(vars(store))


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2@127.0.0.1/0",
        "redis://:hunter2@127.0.0.1/zero#call",
        "redis://:hunter2@127.0.0.1:port#call",
        "redis://:hunter2@127.0.0.1:0#call",
        "redis://:hunter2@a..b#call",
        "redis://:hunter2@/0#call",
        "redis://app:hunter2#call",
        "redis://app:hunter2#x@127.0.0.1/0#call",
        "redis://app:12#hunter2@127.0.0.1/0",
        "redis://app:12/hunter2@127.0.0.1/0#call",
        "redis://app:12?hunter2@127.0.0.1/0#call",
        "redis://:[hunter2]@127.0.0.1/0#call",
        "redis://:hunter2\u2100@127.0.0.1/0#call",
        "redis://:hunter2\udc80@127.0.0.1/0#call",
        "redis://127.0.0.1/0?password=hunter2#call",
        "redis://127.0.0.1/0?hunter2#call",
        "redis://127.0.0.1/0?retention=hunter2#call",
        "redis://:hunter2@127.0.0.1/0?retention=0#call",
        "redis://:hunter2@127.0.0.1/0?timeout=0#call",
        "redis://:hunter2@127.0.0.1/0?ssl_ca_certs=ca.pem#call",
        "redis://:hunter2@127.0.0.1/0#call?retention=60",
        "redis://:hunter2@127.0.0.1/0#}call",
        "redis::hunter2@127.0.0.1/0#call",
        Path("redis://:hunter2@127.0.0.1/0#call"),
        "valkey://:hunter2@127.0.0.1/0#call",
        "hunter2@redis://127.0.0.1/0#call",
    ],
    ids=ascii,
)
def test_a_malformed_url_is_refused_without_being_quoted(url):
    with pytest.raises(ConfigError) as refused:
        open_store(url)
    assert "hunter2" not in "".join(traceback.format_exception(refused.value))
    assert refused.value.__context__ is None


@pytest.mark.parametrize("log", [7, [], b"call.jsonl", "", "a\0b"])
def test_what_is_no_path_url_or_store_is_refused(log):
    with pytest.raises(ConfigError):
        open_store(log)
