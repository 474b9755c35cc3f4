"""Equal tokens cannot show a miswired drafter. These tests look at the drafts themselves."""

import copy
import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from benchmarks.four_bit import save_four_bit
from tests.families import FULL, LINEAR
from tests.support import greedy, random_prompts, reference, reference_logprobs
from tests.workers.speculation.heads import Eagle3, Mtp, draft_logits
from tests.workers.speculation.support import VOCAB, disturbed, small_model, speculating, with_drafter
from vattn import SamplingParams
from vattn.workers.speculation import worker
from vattn.workers.speculation.drafters import ngram


def record_drafting(monkeypatch, method):
    """A list that gets the last token's position, the drafts and their logits, for a single request."""
    seen, drafter = [], worker.DRAFTERS[method]

    class Recording(drafter):
        def propose(self, step):
            logits = []

            def choose(x, nth, token_ids):
                whole = torch.full((VOCAB,), -torch.inf)
                whole[slice(None) if token_ids is None else token_ids] = x[0]
                logits.append(whole)
                return step.choose(x, nth, token_ids)

            drafts = super().propose(step._replace(choose=choose))
            seen.append((int(step.positions), drafts[0].tolist(), logits))
            return drafts

    monkeypatch.setitem(worker.DRAFTERS, method, Recording)
    return seen


@pytest.mark.parametrize(
    "case", ["mtp", "mtp-qwen3_next", "mtp-glm4_moe", "mtp-deepseek_v3", "eagle3", "eagle3-speculators"]
)
def test_a_heads_logits_are_those_of_its_definition_also_after_a_cache_hit(case, tmp_path, monkeypatch, caplog):
    model, method, head = with_drafter(tmp_path, case)
    seen, (stem, *ends) = (
        record_drafting(monkeypatch, method["method"]),
        random_prompts([40, 9, 9, 9], vocab_size=VOCAB),
    )
    with speculating(model, method) as llm:
        for nth, end in enumerate(ends):  # the prompts part after the stem, where a hybrid's second takes a snapshot
            seen.clear()
            (result,) = llm.generate([[*stem, nth, *end]], greedy(5))
            tokens = result.prompt_token_ids + result.outputs[0].token_ids
            assert len(seen[0][1]) == 3
            for position, drafts, logits in seen:
                expected = draft_logits(head, tokens[: position + 1], len(drafts))
                torch.testing.assert_close(torch.stack(logits), expected, atol=2e-3, rtol=1e-3)
                assert drafts == expected.argmax(1).tolist()
        assert result.num_cached_tokens == len(stem) - 1
    assert "does not use" not in caplog.text


def test_an_mtp_head_in_4_bits_drafts_as_its_widened_twin(tmp_path, monkeypatch):
    model, method, _ = with_drafter(tmp_path, "mtp")
    save_four_bit(Path(model), "nvfp4", tmp_path / "packed", tmp_path / "twin")
    seen, logits = record_drafting(monkeypatch, "mtp"), []
    for folder in "packed", "twin":
        with speculating(str(tmp_path / folder), method) as llm:
            llm.generate([[1, 2, 3]], greedy(5))
        logits.append(torch.stack(seen[0][2]))
        seen.clear()
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)


def test_a_draft_models_logits_are_its_own_and_it_samples_with_the_targets_noise(tmp_path, monkeypatch):
    model, (prompt,) = small_model(tmp_path, "llama"), random_prompts([40], vocab_size=VOCAB)
    draft, seen = disturbed(model, tmp_path / "draft"), record_drafting(monkeypatch, "draft_model")
    with speculating(model, {"model": draft}) as llm:
        (result,) = llm.generate([prompt], SamplingParams(temperature=5, seed=1, max_tokens=40))
        stats = llm.stats()
    tokens = prompt + result.outputs[0].token_ids
    for position, drafts, logits in seen:
        expected = reference_logprobs(draft, tokens[: position + 1] + drafts[:-1])[position:]
        torch.testing.assert_close(torch.stack(logits).log_softmax(-1), expected, atol=2e-3, rtol=1e-3)
    assert stats.accepted_tokens > 0.7 * stats.draft_tokens  # with other noise, about one first draft in 20 is right


def test_a_head_with_a_vocabulary_of_its_own_samples_with_the_targets_noise_for_each_token(tmp_path):
    """At this temperature the noise alone decides, so a draft is right if the head has the token, as for 19 of 24."""
    model, method, _ = with_drafter(tmp_path, "eagle3-speculators")
    with speculating(model, method) as llm:
        llm.generate([[1, 2, 3]], SamplingParams(temperature=1000, seed=1, max_tokens=60))
        stats = llm.stats()
    assert stats.accepted_tokens > 0.4 * stats.draft_tokens


@pytest.mark.parametrize("searched", [16384, 16])
def test_ngram_continues_the_longest_and_latest_match(searched, tmp_path, monkeypatch):
    def lookup(tokens, count):
        def match(distance):
            pairs = list(zip(tokens[::-1], tokens[-1 - distance :: -1], strict=False))[:3]
            return next((n for n, (x, y) in enumerate(pairs) if x != y), len(pairs))

        distance = max(range(1, len(tokens)), key=match)
        return (tokens[-distance:] * count)[:count]

    monkeypatch.setattr(ngram, "MAX_SEARCHED_TOKENS", searched)
    seen, (prompt,) = record_drafting(monkeypatch, "ngram"), random_prompts([45], vocab_size=4)
    params = SamplingParams(seed=0, temperature=4, logit_bias=dict.fromkeys(range(3), 60.0), max_tokens=45)
    with speculating(small_model(tmp_path, "llama"), {"method": "ngram", "prompt_lookup_max": 3}) as llm:
        tokens = prompt + llm.generate([prompt], params)[0].outputs[0].token_ids
    assert len(seen) > 10
    for position, drafts, _ in seen:
        assert drafts == lookup(tokens[: position + 1][-searched:], len(drafts))


def pattern(rng, length):
    """Each token follows from the one two before it. So a head cannot draft from its embedded token alone."""
    tokens = [rng.randrange(VOCAB), rng.randrange(VOCAB)]
    while len(tokens) < length:
        tokens.append((5 * tokens[-2] + 7) % VOCAB)
    return tokens


def train(parameters, loss_of, steps):
    rng, optimizer = random.Random(0), torch.optim.Adam(parameters)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 6e-3 * min(1, 2 - 2 * step / steps)
        optimizer.zero_grad()
        loss_of(torch.tensor([pattern(rng, 26) for _ in range(8)])).backward()
        optimizer.step()


@pytest.mark.parametrize("method", ["mtp", "eagle3"])
def test_a_trained_heads_drafts_are_accepted_alike_with_and_without_a_cache_hit(method, tmp_path):
    layers = (
        {"layer_types": [LINEAR, FULL], "num_hidden_layers": 2}
        if method == "mtp"
        else {"num_hidden_layers": 3, "rope_theta": 10.0}
    )
    model = small_model(tmp_path, "qwen3_5_text" if method == "mtp" else "llama", initializer_range=0.05, **layers)
    target = copy.deepcopy(reference(model))

    def loss(logits, tokens):
        return F.cross_entropy(logits.flatten(0, 1), tokens.flatten())

    train(target.parameters(), lambda x: loss(target(x).logits[:, 1:-1], x[:, 2:]), 45 if method == "mtp" else 80)
    target.requires_grad_(False).save_pretrained(model)
    head = Mtp(target, model) if method == "mtp" else Eagle3(target, tmp_path / "head", True, list(range(VOCAB)))

    def two_drafts(x):
        first = head.forward(x[:, 1:], head.target_states(x[:, :-1]))
        second = head.forward(x[:, 2:], first[:, :-1])
        return loss(head.logits(first[:, :-1]), x[:, 2:]) + loss(head.logits(second[:, :-1]), x[:, 3:])

    train([each.requires_grad_() for each in head.weights.values()], two_drafts, 100)
    prompts, accepted = [pattern(random.Random(seed), 17) for seed in range(4)], []
    with speculating(model, head.save(), drafts=2) as llm:
        for _ in range(2):
            before = llm.stats()
            results = [llm.generate([prompt], greedy(9))[0] for prompt in prompts]
            after = llm.stats()
            accepted.append((after.accepted_tokens - before.accepted_tokens, after.draft_tokens - before.draft_tokens))
    assert all(each.num_cached_tokens >= 15 for each in results)
    missed, hit = (right / drafted for right, drafted in accepted)
    assert min(missed, hit) > 0.85, accepted  # an untrained head gets about one draft in 24 right
    assert hit == pytest.approx(missed, abs=0.1)  # a hit starts drafting a token later, so the drafts are other ones
