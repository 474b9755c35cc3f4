"""4-bit models on a GPU, with CUDA graphs."""

from pathlib import Path

import pytest
import torch

from benchmarks.four_bit import save_four_bit
from tests.families import save_family
from tests.support import random_prompts
from tests.workers.layers.test_fp8_gpu import ON_GPU, SHAPE, SMALL, answers, errors
from vattn import LLM
from vattn.workers.execution.graphs import Graphs
from vattn.workers.kernels.packed import gpu

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("family", "form", "dtype"), [("qwen3_moe", "gptq", "float16"), ("llama", "modelopt", "bfloat16")]
)
def test_packed_weights_are_as_close_to_float32_as_widened_ones_also_after_sleep(
    tmp_path, family, form, dtype, monkeypatch
):
    shape = SHAPE | {"num_attention_heads": 4, "intermediate_size": 256, "moe_intermediate_size": 128}
    source, folder, twin = Path(save_family(tmp_path / "model", family, **shape)), tmp_path / form, tmp_path / "twin"
    save_four_bit(source, form, folder, twin)
    prompts, launches, launch = random_prompts([100, 5, 20]), [], gpu.in_order
    with LLM(folder, device="cpu", dtype="bfloat16", **SMALL) as llm:
        allowed = errors(str(twin), answers(llm, prompts))
    monkeypatch.setattr(gpu, "in_order", lambda x, *more: launches.append(len(x)) or launch(x, *more))
    with LLM(folder, **ON_GPU | {"dtype": dtype, "max_num_batched_tokens": 16}) as llm:  # so one tile is compiled
        before = errors(str(twin), answers(llm, prompts))
        monkeypatch.delattr(Graphs, "_capture")
        llm.sleep()
        llm.wake_up()
        after = errors(str(twin), answers(llm, prompts))
    print(f"errors {before.tolist()}, after sleep {after.tolist()}, widened on a CPU {allowed.tolist()}")
    assert launches, "the weights were widened"
    assert (torch.maximum(before, after) <= 1.5 * allowed).all()
