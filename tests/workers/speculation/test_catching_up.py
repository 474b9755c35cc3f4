"""A draft model runs only while drafts are wanted. Whatever it has missed, its logits are those of the context."""

import numpy as np
import pytest
import torch

from tests.families import FULL, LINEAR
from tests.support import greedy, random_prompts, reference_logprobs
from tests.workers.speculation.support import VOCAB, small_model, speculating, with_drafter
from vattn.runtime.scheduling.draft_policy import DraftPolicy
from vattn.workers.speculation import worker
from vattn.workers.speculation.drafters.draft_model import DraftModelDrafter


class Watched:
    """An engine whose policy follows a script, and whose draft model's logits are all checked."""

    def __init__(self, monkeypatch, model, draft_model, start=speculating):
        self.caught_up, self._draft_model, self._prompts, self._seen = 0, draft_model, {}, []
        watched = self

        class Recording(DraftModelDrafter):
            def admit(self, req_id, token_ids):
                watched._prompts[req_id] = token_ids.tolist()

            def catch_up(self, token_ids, attention):
                watched.caught_up += len(token_ids)
                super().catch_up(token_ids, attention)

            def propose(self, step):
                logits = []
                drafts = super().propose(step._replace(choose=lambda x, *at: logits.append(x) or step.choose(x, *at)))
                for row, req_id in enumerate(step.req_ids.tolist()):
                    watched._seen.append((watched._prompts[req_id], int(step.positions[row]), logits[0][row]))
                return drafts

        monkeypatch.setitem(worker.DRAFTERS, "draft_model", Recording)
        monkeypatch.setattr(DraftPolicy, "best", lambda policy, _: self._number(policy._stats.steps))
        self._number = lambda step: 0
        self.llm = start(model, {"model": draft_model}, page_size=4096)

    def run(self, prompts, numbers, max_tokens=8):
        """Returns the results, and how often each request had drafts. `numbers` has the drafts of each step."""
        first, self.caught_up, self._seen = self.llm.stats().steps, 0, []
        self._number = lambda step: numbers[(step - first) % len(numbers)]
        results = self.llm.generate(prompts, [greedy(int(n)) for n in np.broadcast_to(max_tokens, len(prompts))])
        for prompt, position, logits in self._seen:
            tokens = prompt + results[prompts.index(prompt)].outputs[0].token_ids
            expected = reference_logprobs(self._draft_model, tokens[: position + 1])[-1]
            torch.testing.assert_close(logits.log_softmax(-1), expected, atol=2e-3, rtol=1e-3)
        return results, [sum(each[0] == prompt for each in self._seen) for prompt in prompts]


@pytest.mark.parametrize("target", ["llama", "hybrid"])
def test_a_prefix_that_was_cached_without_the_draft_model_is_caught_up_once(target, tmp_path, monkeypatch):
    model, method, _ = with_drafter(tmp_path, "draft_model")
    if target == "hybrid":  # Its hits are snapshots.
        model = small_model(tmp_path / "hybrid", "qwen3_5_text", layer_types=[LINEAR, FULL, LINEAR])
    watched = Watched(monkeypatch, model, method["model"])
    (first, other) = random_prompts([70, 40], vocab_size=VOCAB)
    with watched.llm:
        (result,), drafted = watched.run([first], [0])
        assert (watched.caught_up, drafted) == (0, [0])

        # That is more than two steps' budget of 32 tokens, so the request first decodes without drafts.
        turn = [*first, *result.outputs[0].token_ids, 1]
        (result,), drafted = watched.run([turn], [3])
        assert result.num_cached_tokens >= 76
        assert watched.caught_up >= len(turn)
        assert 0 < drafted[0] < 7

        watched.run([other], [3])
        for cached in [*turn, *result.outputs[0].token_ids[:-1], 2], other:
            (result,), drafted = watched.run([cached], [3])
            assert result.num_cached_tokens >= len(cached) - 2
            assert watched.caught_up <= 3
            assert drafted[0]


def test_requests_that_share_pages_catch_up_as_the_number_of_drafts_changes(tmp_path, monkeypatch):
    model, method, _ = with_drafter(tmp_path, "draft_model")
    watched, (stem,) = Watched(monkeypatch, model, method["model"]), random_prompts([43], vocab_size=VOCAB)
    with watched.llm:
        prompts = [[*stem, nth, *stem[:nth]] for nth in range(5)]
        results, drafted = watched.run(prompts, [0, 0, 0, 3, 3, 3, 3, 0, 1, 2, 3], max_tokens=[24, 29, 26, 35, 31])
        assert sum(each.num_cached_tokens >= 32 for each in results) == 4
        assert all(drafted)
        # Near its end a request has fewer drafts than others. What its draft model has left must serve the next turn.
        turns = [prompt + each.outputs[0].token_ids + [1] for prompt, each in zip(prompts, results, strict=True)]
        assert all(watched.run(turns, [3], max_tokens=9)[1])


def test_a_request_gets_no_drafts_once_a_window_has_left_what_the_draft_model_missed(tmp_path, monkeypatch):
    model, method, _ = with_drafter(tmp_path, "draft_model-gemma3_text")
    watched, (one, other) = Watched(monkeypatch, model, method["model"]), random_prompts([70, 70], vocab_size=VOCAB)
    with watched.llm:
        watched.run([one], [3], max_tokens=1)  # It needs no drafts, but the next request could not catch up on it.
        (result,), (drafted,) = watched.run([[*one, 1, 2]], [3] + [0, 0, 3] * 9, max_tokens=20)
        assert result.num_cached_tokens == len(one)
        assert drafted > 1
        assert watched.run([other], [0] * 8 + [3] * 30, max_tokens=20)[1] == [0]
