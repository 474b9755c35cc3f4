import pytest

from benchmarks.attention_kernels import LAYERS, Step, floor_seconds


def test_the_floor_reads_a_shared_prefix_once_and_nothing_before_a_window():
    step = Step([1, 1], [5000, 5000], shared=4096)
    assert floor_seconds(LAYERS["gemma-4-full"], step) == pytest.approx(5904 * 4096 / 3.35e12)
    assert floor_seconds(LAYERS["gemma-4-sliding"], step) == pytest.approx(2048 * 8192 / 3.35e12)


def test_a_long_prefills_floor_is_its_arithmetic():
    flops = 8192 * 8193 // 2 * 20 * 2 * 512
    assert floor_seconds(LAYERS["glm-4.7-flash"], Step([8192], [8192])) == pytest.approx(flops / 989e12)
