"""Two models on a GPU, with CUDA graphs and a budget that has room for one."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.runtime.multimodel.support import SHARED, answers_alone, entries, serving
from tests.support import save_random_llama

pytestmark = pytest.mark.gpu
ON_GPU = SHARED | {"device": "cuda", "dtype": "bfloat16", "kv_cache_memory": "256MiB", "skip_tokenizer_init": True}
ON_GPU |= {"max_num_batched_tokens": 64, "enable_prefix_caching": False}  # A hit would change the rounding.


@pytest.mark.parametrize("backend", ["uni", "auto"])  # By default, each model's worker is a subprocess.
def test_each_reply_is_its_models_after_a_wake_with_or_without_a_host_copy(tmp_path, backend):
    model = save_random_llama(tmp_path, head_dim=64)
    tokens, size = answers_alone(model, "ab", ON_GPU)
    shared = ON_GPU | {"distributed_executor_backend": backend}
    budgets = {"max_awake_weights": size, "max_host_weights": size, "model_turn_seconds": 0.05}
    with serving(entries(model, "ab"), shared=shared, **budgets) as server, ThreadPoolExecutor(2) as pool:
        assert server.of_each("host_bytes") == {"a": size, "b": 0}
        for name in "abab":
            assert server.tokens(name) == tokens[name]
            assert server.awake() == [name]
        assert {name: each["wakes"] for name, each in server.of_each("switches").items()} == {"a": 1, "b": 2}
        assert list(pool.map(server.tokens, "ab")) == [tokens["a"], tokens["b"]]
