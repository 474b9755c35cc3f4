import pytest
from hypothesis import given
from hypothesis import strategies as st

from vattn.kvmem.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [(4096, 4096), ("512MiB", 512 << 20), (" 1.5 GB", 1_500_000_000), ("2k", 2048), ("7B", 7), ("4.1MB", 4_100_000)],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "MiB", -1, "1e9", "nan", "1.", "5 bits", "1iB", True, None])
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError, match="not a size"):
        parse_size(text)


@given(st.integers(0, 2**63))
def test_a_count_of_bytes_is_exact(size):
    assert parse_size(size) == size


@given(st.integers(0, 2**50))
def test_a_formatted_size_reads_back_to_four_digits(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=1e-3)
