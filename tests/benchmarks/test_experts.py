import pytest

from benchmarks import experts


def test_the_floor_is_the_reading_for_one_token_and_the_arithmetic_for_many():
    layer = experts.LAYERS["qwen3-30b-a3b"]
    assert experts.floor_seconds(layer, 1, 8) == pytest.approx(22.5e-6, rel=0.01)
    assert experts.floor_seconds(layer, 8192, 128) == pytest.approx(625e-6, rel=0.01)
    assert experts.floor_seconds(layer._replace(fp8=True), 8192, 128) == pytest.approx(313e-6, rel=0.01)


def test_a_sweep_comes_after_the_table_and_takes_its_cases_in_turn():
    jobs = experts.plan(["qwen3-30b-a3b", "qwen3.5-35b-a3b-fp8"], [24, 8192], ["qwen3-30b-a3b"], {})
    assert [job.label for job in jobs[:4]] == ["table"] * 4
    assert [job.tokens for job in jobs[4:8]] == [24, 8192] * 2
    assert {job.layer for job in jobs[4:]} == {"qwen3-30b-a3b"}
    assert len({(job.tokens, job.kernels.args) for job in jobs[4:]}) == len(jobs) - 4
