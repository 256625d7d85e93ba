import pytest

from turnlog.core.jsontext import shortened


@pytest.mark.parametrize("most_bytes", range(100, 103))
def test_a_text_is_shortened_between_its_characters(most_bytes):
    short = shortened("€" * 100, most_bytes)
    assert short.startswith("€") and "\ufffd" not in short and most_bytes - 3 < len(short.encode()) <= most_bytes
