import msgspec
import pytest

from turnlog.core.jsontext import Malformed, decode_loosely, shortened


@pytest.mark.parametrize("most_bytes", range(100, 103))
def test_a_text_is_shortened_between_its_characters(most_bytes):
    short = shortened("€" * 100, most_bytes)
    assert short.startswith("€") and "\ufffd" not in short and most_bytes - 3 < len(short.encode()) <= most_bytes


class Bill(msgspec.Struct):
    seconds: float = 0
    counts: list[int] = []


class Frame(msgspec.Struct):
    type: str
    index: int = 0
    usage: Bill | None = None


@pytest.mark.parametrize(
    ("rest", "frame", "left_out"),
    [
        ('"index": null', Frame("a"), []),
        ('"index": "2", "unknown": 1', Frame("a", 2), []),
        ('"usage": "unimplemented"', Frame("a"), ["unimplemented"]),
        ('"usage": {"seconds": "inf", "counts": [1, "x", null, 2.0]}', Frame("a", 0, Bill(0, [1, 2])), ["inf", "x"]),
    ],
)
def test_a_loose_reading(rest, frame, left_out):
    assert decode_loosely(msgspec.json.Decoder(Frame), f'{{"type": "a", {rest}}}'.encode(), {"usage"}) == (
        frame,
        left_out,
    )


@pytest.mark.parametrize("data", [b"null", b"[]", b"{", b'{"type": null}', b'{"type": "a", "index": "x"}'])
def test_a_loose_reading_leaves_nothing_out_that_is_not_spare(data):
    with pytest.raises(Malformed):
        decode_loosely(msgspec.json.Decoder(Frame), data, {"usage"})


def test_a_loose_reading_of_a_huge_frame_is_refused():
    with pytest.raises(Malformed, match="too long"):
        decode_loosely(
            msgspec.json.Decoder(Frame), b'{"type": "a", "usage": {"counts": [%b1]}}' % (b"1," * 2**19), {"usage"}
        )
