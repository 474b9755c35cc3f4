"""Each sampling setting through a whole engine, against a calculation on transformers' logits."""

from collections import Counter

import pytest
import torch

from tests.support import greedy, random_prompts, reference, reference_logprobs, token_ids
from vattn import LLM, SamplingParams

PROMPTS = random_prompts([40, 9, 23, 31])
PROMPT = PROMPTS[1]
DRAWS = 1500
PENALTIES = {"presence_penalty": 0.7, "frequency_penalty": 0.4, "repetition_penalty": 1.3}
FEW_TOKENS = dict.fromkeys(range(20, 26), 9.0)  # so that tokens repeat, and penalties matter


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, device="cpu") as llm:
        yield llm


@pytest.fixture(scope="module")
def cramped(tiny):
    """Prompts are chunked, and requests that run together for long are preempted."""
    memory = {"kv_cache_memory": 208 * 512, "page_size": 16 * 512}
    with LLM(tiny, device="cpu", max_num_batched_tokens=7, max_model_len=160, **memory) as llm:
        yield llm


def preempted(llm, prompts, params):
    before = llm.stats().preemptions
    results = llm.generate(prompts, params)
    assert llm.stats().preemptions > before
    return results


@torch.inference_mode()
def logits_of(model, tokens):
    return reference(model)(torch.tensor([tokens])).logits[0].double()


def probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, logit_bias=None):
    logits = logits + torch.tensor([(logit_bias or {}).get(token, 0) for token in range(len(logits))])
    ranked = sorted(enumerate((logits / temperature).softmax(0).tolist()), key=lambda pair: -pair[1])
    ranked = [(token, p) for token, p in ranked if p >= min_p * ranked[0][1]][: top_k or None]
    total, kept = sum(p for _, p in ranked), {}
    for token, p in ranked:
        if sum(kept.values()) < top_p * total:
            kept[token] = p
    return {token: p / sum(kept.values()) for token, p in kept.items()}


def assert_drawn_from(tokens, expected):
    """Pearson's test, with the rare tokens pooled."""
    counts = Counter(tokens)
    assert counts.keys() <= expected.keys()
    cells = [(counts[token], p * len(tokens)) for token, p in expected.items() if p * len(tokens) >= 5]
    if len(cells) < len(expected):
        cells.append((len(tokens) - sum(seen for seen, _ in cells), len(tokens) - sum(due for _, due in cells)))
    assert len(cells) > 2
    assert sum((seen - due) ** 2 / due for seen, due in cells) < len(cells) + 4 * (2 * len(cells)) ** 0.5


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6},
        {"temperature": 2.0, "top_k": 5},
        {"top_p": 0.7},
        {"temperature": 1.5, "min_p": 0.2},
        {"temperature": 1.3, "top_k": 12, "top_p": 0.8, "min_p": 0.05},
        {"top_k": 6, "logit_bias": {3: 9.0, 200: 8.0}},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_that_the_settings_define(llm, tiny, settings):
    (result,) = llm.generate([PROMPT[:2]], SamplingParams(n=DRAWS, max_tokens=1, seed=1, **settings))
    assert [output.index for output in result.outputs] == list(range(DRAWS))
    expected = probabilities(logits_of(tiny, PROMPT[:2])[-1], **settings)
    assert_drawn_from([output.token_ids[0] for output in result.outputs], expected)


def test_each_position_draws_afresh(llm):
    params = greedy(400, temperature=1e4, seed=0)
    assert_drawn_from(
        [token % 8 for token in token_ids(llm.generate([PROMPT], params))[0][0]], dict.fromkeys(range(8), 1 / 8)
    )


@pytest.mark.parametrize("settings", [{"temperature": 1e-30}, {"top_k": 1}, {"top_p": 1e-300}, {"min_p": 1.0}], ids=str)
def test_settings_at_their_limits_are_greedy(llm, settings):
    limit, plain = token_ids(llm.generate([PROMPT] * 2, [greedy(**{"temperature": 1} | settings), greedy()]))
    assert limit == plain


def test_a_seed_draws_the_same_whatever_the_batch_chunks_or_preemptions(llm, cramped):
    kinds = [{}, {"top_p": 0.9}, {"top_k": 20, **PENALTIES}, {"min_p": 0.02, "n": 2}]
    params = [greedy(100, temperature=1, seed=seed, **kind) for seed, kind in enumerate(kinds)]
    alone = [token_ids(llm.generate([prompt], each))[0] for prompt, each in zip(PROMPTS, params, strict=True)]
    assert token_ids(llm.generate([PROMPT, *PROMPTS], [greedy(30), *params]))[1:] == alone
    assert token_ids(preempted(cramped, PROMPTS, params)) == alone


def test_choices_seeds_and_unseeded_requests_all_differ(llm):
    params = [greedy(temperature=1, n=2, seed=seed) for seed in (0, 1, -1, None, None)]
    outputs = [tuple(output) for result in token_ids(llm.generate([PROMPT] * 5, params)) for output in result]
    assert len(set(outputs)) == 10


def test_the_engines_seed_repeats_a_run(tiny):
    def run(seed):
        with LLM(tiny, device="cpu", seed=seed) as llm:
            return token_ids(llm.generate(PROMPTS, greedy(temperature=1)))

    assert run(0) == run(0) != run(1)


def penalised_choices(model, prompt, output, presence_penalty=0, frequency_penalty=0, repetition_penalty=1):
    for position, row in enumerate(logits_of(model, prompt + output)[len(prompt) - 1 : -1].tolist()):
        for token, bias in FEW_TOKENS.items():
            row[token] += bias
        for token in set(prompt + output[:position]):
            row[token] = row[token] / repetition_penalty if row[token] > 0 else row[token] * repetition_penalty
        for token, count in Counter(output[:position]).items():
            row[token] -= presence_penalty + frequency_penalty * count
        yield row.index(max(row))


def test_penalties_count_the_right_tokens_across_preemption(cramped, tiny):
    kinds = [{"presence_penalty": 2}, {"frequency_penalty": 0.5}, {"repetition_penalty": 1.6}, PENALTIES]
    results = preempted(cramped, PROMPTS, [greedy(100, logit_bias=FEW_TOKENS, **kind) for kind in kinds])
    for prompt, (output,), kind in zip(PROMPTS, token_ids(results), kinds, strict=True):
        assert output == list(penalised_choices(tiny, prompt, output, **kind))
        assert output != list(penalised_choices(tiny, prompt, output))


def assert_scored(entries, tokens, rows, likeliest):
    for entry, token, row in zip(entries, tokens, rows, strict=True):
        assert list(entry) == list(dict.fromkeys([token, *row.topk(likeliest).indices.tolist()]))
        for each, logprob in entry.items():
            assert logprob.logprob == pytest.approx(row[each].item(), abs=1e-3)
            assert (row > row[each] + 1e-3).sum() < logprob.rank <= (row > row[each] - 1e-3).sum()


def test_logprobs_are_the_models_own_across_chunks_preemption_and_cached_prompts(cramped, tiny):
    cramped.generate(PROMPTS, greedy(1))
    counts = [0, 3, 1, 5]
    params = [greedy(100, temperature=0.7, seed=0, logprobs=n, prompt_logprobs=5 - n, **PENALTIES) for n in counts]
    for result, count in zip(preempted(cramped, PROMPTS, params), counts, strict=True):
        prompt, (output,) = result.prompt_token_ids, result.outputs
        rows = reference_logprobs(tiny, prompt + output.token_ids)[:-1]
        assert result.prompt_logprobs[0] is None
        assert_scored(result.prompt_logprobs[1:], prompt[1:], rows[: len(prompt) - 1], 5 - count)
        assert_scored(output.logprobs, output.token_ids, rows[len(prompt) - 1 :], count)
        total = rows[len(prompt) - 1 :][range(100), output.token_ids].sum().item()
        assert output.cumulative_logprob == pytest.approx(total, abs=0.01)


def test_a_prompt_is_scored_once_for_all_its_choices_even_if_it_has_one_token(llm):
    one, nine = llm.generate([[5], PROMPT], greedy(2, n=3, prompt_logprobs=1))
    assert (one.prompt_logprobs, len(nine.prompt_logprobs), nine.outputs[2].logprobs) == ([None], 9, None)
