from pathlib import Path

import pytest
import torch

from tests.support import assert_greedy, greedy, random_prompts
from vattn import LLM, ConfigError
from vattn.workers.attention import sdpa

EXAMPLES = Path(__file__).parents[3] / "examples"


class WholeTiles(sdpa.TorchSdpa):
    """Reads as far as it says that it may, which faults unless that much is mapped."""

    tile = 48
    calls = 0

    def attend(self, q, keys, values, spans):
        WholeTiles.calls += 1
        for req_id, length in zip(spans.req_ids, spans.lengths, strict=True):
            values[req_id, : -(-length // self.tile) * self.tile].sum()
        return super().attend(q, keys, values, spans)


def check(tiny, backend):
    with LLM(tiny, device="cpu", attention_backend=backend, page_size=4096, max_num_batched_tokens=50) as llm:
        for result in llm.generate(random_prompts([1, 47, 130]), greedy(12)):
            assert_greedy(tiny, result)


def test_the_example_kernel_plugs_in(tiny, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    check(tiny, "own_attention:Contiguous")


def test_pages_are_mapped_as_far_as_a_back_end_reads(tiny):
    check(tiny, f"{__name__}:WholeTiles")
    assert WholeTiles.calls


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("flash-attn", "cannot run .* on cpu; use torch-sdpa"),
        ("torch-cudnn", "cannot run"),
        ("flash", "did not load: No module named 'flash'.*torch-flash"),
        ("json:JSONDecoder", "not a subclass"),
    ],
)
def test_a_back_end_that_cannot_run_is_refused(tiny, name, cause):
    with pytest.raises(ConfigError, match=cause):
        LLM(tiny, device="cpu", attention_backend=name)


def test_blocks_of_queries_equal_the_textbook_formula(monkeypatch):
    monkeypatch.setattr(sdpa, "MASK_ELEMENTS", 1)
    torch.manual_seed(0)
    q, k, v, out = torch.randn(40, 6, 8), torch.randn(70, 2, 8), torch.randn(70, 2, 8), torch.empty(40, 6, 8)
    sdpa.attend_one(q, k, v, out)
    scores = torch.einsum("qhd,thd->hqt", q, k.repeat_interleave(3, 1)) / 8**0.5
    scores.masked_fill_(torch.arange(70) > torch.arange(30, 70)[:, None], -torch.inf)
    torch.testing.assert_close(out, torch.einsum("hqt,thd->qhd", scores.softmax(-1), v.repeat_interleave(3, 1)))
