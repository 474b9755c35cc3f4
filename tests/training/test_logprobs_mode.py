"""--logprobs-mode against transformers' logits processors."""

import pytest
import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests.support import reference
from tests.training.support import ENGINE
from vattn import LLM, SamplingParams

PROMPT = [5, 9, 77, 5, 9, 77, 5, 9]
CASES = [
    ({"temperature": 0, "repetition_penalty": 1.5, "top_p": 0.1}, [RepetitionPenaltyLogitsProcessor(1.5)]),
    ({"temperature": 0.7}, [TemperatureLogitsWarper(0.7)]),
    (
        {"temperature": 2, "top_k": 9, "top_p": 0.6},
        [TemperatureLogitsWarper(2.0), TopKLogitsWarper(9), TopPLogitsWarper(0.6)],
    ),
    ({"top_k": 1}, [TopKLogitsWarper(1)]),
    ({"min_p": 0.2}, [MinPLogitsWarper(0.2)]),
]


@pytest.mark.parametrize(
    ("mode", "speculation"),
    [
        ("raw_logits", None),
        ("processed_logits", None),
        ("processed_logprobs", None),
        ("processed_logprobs", {"method": "ngram", "num_speculative_tokens": 2, "adaptive": False}),
    ],
)
@torch.inference_mode()
def test_each_mode_gives_the_values_that_it_names(tiny, device, mode, speculation):
    params = [
        SamplingParams(**case, seed=1, max_tokens=6, ignore_eos=True, logprobs=12, prompt_logprobs=1)
        for case, _ in CASES
    ]
    settings = {"device": device, "dtype": "float32", "logprobs_mode": mode, "speculative_config": speculation}
    with LLM(tiny, **ENGINE | settings, max_num_seqs=4) as llm:
        results = llm.generate([PROMPT] * len(CASES), params)
    for (_, processors), result in zip(CASES, results, strict=True):
        token_ids = torch.tensor([PROMPT + result.outputs[0].token_ids])
        logits = reference(tiny)(token_ids).logits
        for at, row in enumerate(result.prompt_logprobs[1:] + result.outputs[0].logprobs):
            expected = logits[:, at]
            if mode.startswith("processed") and at >= len(PROMPT) - 1:
                expected = LogitsProcessorList(processors)(token_ids[:, : at + 1], expected.clone())
            expected = expected[0] if mode.endswith("logits") else expected[0].log_softmax(-1)
            assert [each.logprob for each in row.values()] == pytest.approx(expected[list(row)].tolist(), abs=1e-3)
