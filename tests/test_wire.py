import pytest

from phasewise_wire.kv import KvFormat, KvMismatchError, KvReader
from phasewise_wire.tokens import block_hashes

FORMAT = KvFormat("layers=2", "bfloat16", block_tokens=4, block_bytes=10)


def reader_after_header():
    header = FORMAT.header(7, "r1", prompt_tokens=14, first_block=1)
    reader = KvReader(header)
    assert reader.feed(header.SerializeToString()) is None
    return reader


def test_a_block_hash_covers_all_that_came_before():
    first, second = block_hashes([1, 2, 3, 4, 5], 2), block_hashes([9, 2, 3, 4], 2)
    assert len(first) == 2
    assert not set(first) & set(second)
    assert block_hashes([3, 4], 2, parent=first[0]) == first[1:]


def test_chunks_are_placed_after_the_blocks_that_decode_has():
    reader = reader_after_header()
    assert reader.feed(bytes(20)) == slice(1, 3)
    assert not reader.complete
    assert reader.feed(bytes(10)) == slice(3, 4)
    assert reader.complete


@pytest.mark.parametrize("size", [0, 15, 40])
def test_a_chunk_of_the_wrong_length_is_refused(size):
    with pytest.raises(KvMismatchError, match="length"):
        reader_after_header().feed(bytes(size))


@pytest.mark.parametrize(
    ("field", "value"),
    [("revision", "r2"), ("layout", "layers=3"), ("dtype", "float16"), ("prompt_tokens", 15)],
)
def test_decode_refuses_another_header_by_name(field, value):
    sent = FORMAT.header(7, "r1", 14, 1)
    setattr(sent, field, value)
    with pytest.raises(KvMismatchError, match=f"{field} differs"):
        KvReader(FORMAT.header(7, "r1", 14, 1)).feed(sent.SerializeToString())


def test_a_stream_without_a_header_is_refused():
    with pytest.raises(KvMismatchError, match="header"):
        KvReader(FORMAT.header(7, "r1", 14, 1)).feed(b"\xff" * 10)
