"""Evicted prefixes go to host memory and come back."""

import random

import pytest

from tests.support import assert_greedy, greedy, random_prompts, save_random_llama, wait_until
from vattn import LLM, ConfigError
from vattn.runtime.config import EngineConfig


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """16 KiB a token, so a block is 1 MiB and a GPU's page 128 tokens."""
    shape = {"num_hidden_layers": 4, "num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 1024}
    return save_random_llama(tmp_path_factory.mktemp("wide"), initializer_range=0.08, **shape)


def engine(model, device="cpu", **more):
    settings = {"kv_cache_memory": "16MiB", "kv_offloading_size": "64MiB", "max_num_seqs": 4, "dtype": "float32"}
    return LLM(model, device=device, **settings | more)


def cached(llm, model, prompt, **more):
    (result,) = llm.generate(prompt, greedy(4, **more))
    assert_greedy(model, result)
    return result.num_cached_tokens


def crowd_out(llm):
    """Twice what the pool holds."""
    for prompt in random_prompts([500] * 4, seed=random.getrandbits(32)):
        llm.generate(prompt, greedy(2))


@pytest.fixture(autouse=True)
def _seeded():
    random.seed(0)


@pytest.mark.parametrize("layout", ["interleaved", "per-layer"])
def test_an_evicted_prefix_comes_back(wide, device, layout):
    (prompt,) = random_prompts([400])
    with engine(wide, device, kv_layout=layout) as llm:
        assert cached(llm, wide, prompt) == 0
        crowd_out(llm)
        assert cached(llm, wide, [*prompt[:30], 1]) == 0
        assert cached(llm, wide, [*prompt, 7]) == 384  # 30 tokens from the device, and the rest of six blocks
        crowd_out(llm)
        assert cached(llm, wide, [*prompt[:200], 3, 4]) == 192
        assert cached(llm, wide, prompt, cache_salt="another tenant") == 0
        llm.reset_prefix_cache()
        assert cached(llm, wide, prompt) == 0


@pytest.mark.parametrize("size", [None, "3MiB"])
def test_without_enough_host_memory_it_is_computed_again(wide, size):
    (prompt,) = random_prompts([400])
    with engine(wide, kv_offloading_size=size) as llm:
        cached(llm, wide, prompt)
        crowd_out(llm)
        assert cached(llm, wide, prompt) == 0


def test_pages_that_an_idle_engine_gives_back_are_saved_first(wide):
    prompts = random_prompts([300, 130])
    with engine(wide, kv_cache_memory="1GiB", kv_cache_idle_seconds=0) as llm:
        llm.generate(prompts, greedy(1))
        wait_until(lambda: llm.stats().pool_bytes == 0)
        assert [cached(llm, wide, prompt) for prompt in prompts] == [256, 128]


def test_random_trees_of_prompts_stay_exact(tiny):
    rng, prompts = random.Random(1), random_prompts([150, 260, 330, 90])
    settings = {"kv_cache_memory": "300KiB", "kv_offloading_size": "640KiB", "page_size": 4096}
    hits = []
    for size in (settings["kv_offloading_size"], None):
        rng.seed(1)
        with engine(tiny, **settings | {"kv_offloading_size": size}, max_num_batched_tokens=100) as llm:
            for _ in range(12):
                stems = rng.choices(prompts, k=3)
                batch = [stem[: rng.randint(60, 330)] + rng.choices(range(256), k=rng.randint(1, 70)) for stem in stems]
                for result in llm.generate(batch, greedy(rng.randint(1, 30))):
                    assert_greedy(tiny, result)
            hits.append(llm.stats().cached_tokens)
    assert hits[0] > 1.3 * hits[1]


def test_a_bare_number_is_gibibytes_and_too_little_is_refused(wide):
    sizes = [EngineConfig("m", kv_offloading_size=size).kv_offloading_size for size in (4, "0.5", "3MiB", 1 << 20)]
    assert sizes == [4 << 30, 1 << 29, 3 << 20, 1 << 20]
    with pytest.raises(ConfigError, match="at least 1 MiB"):
        engine(wide, kv_offloading_size="100KiB")
