import asyncio
import json
from pathlib import Path

import numpy as np
import pytest

from benchmarks import kernel_times
from benchmarks.floors import Floor
from tests.families import save_family
from vattn import AsyncLLM
from vattn.bench.offline import Timer
from vattn.runtime.config import EngineConfig
from vattn.workers.batch import Batch, SharedPrefix
from vattn.workers.spec.model_config import read_model_config


def floor_of(shape):
    return Floor(read_model_config(f"benchmarks/{shape}"), "H100")


def step(starts, count, prefixes=()):
    counts = np.full(len(starts), count)
    return Batch(np.arange(len(starts)), np.array(starts), counts, np.zeros(counts.sum(), int), 0, prefixes)


@pytest.mark.parametrize(
    ("shape", "gigabytes"),
    [
        ("llama-3.1-8b", 15.01),
        ("qwen3-30b-a3b", 6.08),
        ("qwen3.5-27b", 51.24 + 0.15),
        ("llama-3.1-8b-w4a16", 6.98 * 4.25 / 8 + 1.05),
        ("gpt-oss-20b", 2.437 + 2.389 * 4.25 / 8),
        ("gemma-4-26b-a4b", 7.64),
        ("glm-4.7-flash", 7.16),
    ],
)
def test_one_token_takes_as_long_as_reading_the_weights_that_it_uses(shape, gigabytes):
    assert floor_of(shape).seconds(step([0], 1)) == pytest.approx(gigabytes / 3100, rel=0.002)


def test_a_long_chunk_takes_as_long_as_its_arithmetic():
    matmuls, attention = 2 * 6.98e9 * 8192, 32 * 4 * 4096 * 8192**2 / 2
    assert floor_of("llama-3.1-8b").seconds(step([0], 8192)) == pytest.approx((matmuls + attention) / 700e12, rel=0.002)


@pytest.mark.parametrize(
    ("shape", "cache_bytes"),
    [("gemma-4-26b-a4b", 25 * 1023 * 8192 + 5 * 9000 * 4096), ("glm-4.7-flash", 47 * 9000 * 1152)],
)
def test_decoding_reads_only_a_window_or_a_latent_vector(shape, cache_bytes):
    floor = floor_of(shape)
    assert floor.seconds(step([9000], 1)) - floor.seconds(step([0], 1)) == pytest.approx(cache_bytes / 3.1e12)


def test_a_shared_prefix_is_read_once():
    floor, starts = floor_of("llama-3.1-8b"), [5000] * 3
    saved = floor.seconds(step(starts, 1)) - floor.seconds(step(starts, 1, [SharedPrefix(4096, np.arange(3))]))
    assert saved == pytest.approx(2 * 4096 * (128 << 10) / 3.1e12)


def test_no_floor_is_given_for_fp8_or_for_an_unknown_card(tmp_path):
    def floor(gpu_name, model="benchmarks/llama-3.1-8b", **settings):
        config = EngineConfig.of(model, **settings)
        return kernel_times.floor_for(config, config.read_model(), gpu_name)

    config = json.loads(Path("benchmarks/llama-3.1-8b/config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "fp8"}}))
    assert floor("NVIDIA H200", model=tmp_path) is None

    assert floor("NVIDIA H200").seconds(step([0], 1)) == pytest.approx(15.01 / 4300, rel=0.002)
    assert floor("NVIDIA A100") is None
    assert floor("NVIDIA H200", quantization="fp8") is None
    assert floor("NVIDIA H200", kv_cache_dtype="fp8_e4m3") is None


def test_a_kernel_that_starts_early_is_charged_from_the_end_of_the_one_before():
    times = kernel_times.charged([("b", 2, 14), ("a", 0, 10), ("a", 20, 25)])
    assert times == {"a": 15, "b": 4, kernel_times.IDLE: 6}


def test_the_distinct_experts_of_decoding_steps_are_counted(tmp_path, monkeypatch):
    model = save_family(tmp_path, "qwen3_moe")
    moe = read_model_config(model).moe
    with AsyncLLM(model, device="cpu", skip_tokenizer_init=True) as llm:

        def count(prompts):
            monkeypatch.setattr(kernel_times.workloads, "built_in", lambda *_: [(each, 0) for each in prompts])
            return asyncio.run(kernel_times.count_experts(Timer(llm), 256))["distinct"]

        assert count([[1, 2, 3]]) == moe.top_k < count([[n, n, n] for n in range(5)]) <= moe.experts
