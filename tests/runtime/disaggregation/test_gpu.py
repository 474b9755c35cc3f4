"""Both roles on one card, with CUDA graphs. This shows nothing of speed, or of transfers between GPUs."""

import pytest

from tests.families import REAL_HEADS, save_family
from tests.lora.support import assert_are_from
from tests.pipeline.test_gpu import ENGINE, STEPS, TOLERANCE
from tests.runtime.disaggregation.pair import Pair
from tests.support import greedy, random_prompts, reference

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("family", "shape"), [("llama", {}), ("qwen3_5_text", REAL_HEADS)])
def test_one_process_decodes_from_the_cache_that_another_has_computed(tmp_path, family, shape):
    model, (long, short, other) = save_family(tmp_path, family, **shape), random_prompts([150, 18, 70])
    with Pair(model, **ENGINE | STEPS, distributed_executor_backend="mp") as pair:
        results = pair.decode.generate([long, short, other], greedy(12, logprobs=0))
        results += pair.decode.generate([long + other], greedy(12, logprobs=0))
        assert pair.outcome == (3, 149 + 69 + 219 - results[-1].num_cached_tokens, 0)
        assert results[-1].num_cached_tokens >= 149
    assert_are_from([reference(model)] * 4, results, TOLERANCE)
