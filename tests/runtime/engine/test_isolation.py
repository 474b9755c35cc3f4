"""No request reads what another left behind: with all such memory overwritten before each step, nothing changes."""

import dataclasses

import numpy as np
import pytest

from tests.families import save_family
from tests.support import greedy, random_prompts
from vattn import LLM
from vattn.kvmem.plan import Map, Unmap
from vattn.runtime.scheduling.request import Request

NAN, MARKER = 0xFF, 0x47  # as every byte of a float32 or a bfloat16: NaN, and about 51,000
# A GPU's pages are large, so its heads are many and its requests four times as long.
SHAPES = {
    "cpu": {"scale": 1, "heads": 2, "head_dim": 32, "page_size": 8 << 10, "tolerance": 1e-3},
    "cuda": {"scale": 4, "heads": 32, "head_dim": 128, "page_size": 2 << 20, "tolerance": 0.25},
}


class Spoiler:
    """Fills each page that comes from the pool, and each scheduled slot from its first new token on."""

    def __init__(self, worker, patch):
        self.byte, self.seen = None, set()
        self._mapper, self._prepare, advance = worker._mapper, worker._mapper.prepare, worker._requests.advance

        def note_batch(step):
            self._batch, order = advance(step)
            self._admitted = [each.req_id for each in step.admitted if not each.num_computed_tokens]
            return self._batch, order

        patch.setattr(worker._requests, "advance", note_batch)
        patch.setattr(worker._mapper, "prepare", self.prepare)

    def prepare(self, plan):
        if self.byte is None:
            return self._prepare(plan)
        mapper, calls = self._mapper, plan.now + plan.ahead
        plan_result = self._prepare(dataclasses.replace(plan, copies=[]))
        plan_result.held()
        fresh = {call[:3] for call in calls if isinstance(call, Map) and call.source is None}
        starts = dict(zip(self._batch.req_ids.tolist(), self._batch.starts.tolist(), strict=True))
        for (group, req_id, start), page in mapper._mapped.items():
            end, first = start + page.size, start
            if (group, req_id, start) not in fresh or page.holders > 1:
                if req_id not in starts:
                    continue
                first = max(start, starts[req_id] * mapper.geometry.groups[group].token_bytes)
                self.seen |= {"reused"} if req_id in self._admitted else set()
            if first < end:
                mapper._buffers[group][:, req_id, first:end] = self.byte
        for group, req_id, start, end, source in plan.copies:
            mapper._buffers[group][:, req_id, start:end] = mapper._buffers[group][:, source, start:end]
            self.seen.add("copied")
        for call in calls:
            if isinstance(call, Map) and call.source is not None:
                self.seen.add("shared")
            if isinstance(call, Unmap) and call.req_id in starts and call.start == 0 < starts[call.req_id]:
                self.seen.add("slid")
        mapper.backend.mark().synchronize()  # the plans' fences know nothing of these writes
        return plan_result


def scores(llm, scale):
    """The log-probabilities of forced outputs, so that a near tie cannot send two runs apart."""
    llm.reset_prefix_cache()
    found = []

    def answer(prompts, tokens):
        results = llm.generate(prompts, greedy(tokens, logit_bias={7: 100}, logprobs=0))
        found.extend(row[7].logprob for result in results for row in result.outputs[0].logprobs)

    (prompt,) = random_prompts([75 * scale])
    answer([[*prompt, token] for token in range(3)], 4)  # branches from a running request
    answer([[*prompt, 0, 7, 7, 9, 9]], 4)  # the next turn, in place
    answer([[*prompt, 1, 5]], 2)  # which parts from it near the end
    answer(random_prompts([5 * scale] * 8, seed=1), 60 * scale)  # more than the pool holds
    answer(random_prompts([2, 9, 40 * scale, 1, 130 * scale], seed=2), 3)  # in slots that others have used
    return np.array(found)


def test_outputs_do_not_depend_on_what_freed_memory_holds(tmp_path, device, monkeypatch):
    scale, heads, head_dim, page_size, tolerance = SHAPES[device].values()
    sizes = {"num_attention_heads": heads, "num_key_value_heads": heads, "head_dim": head_dim}
    model = save_family(  # it has sliding layers and a global one
        tmp_path, "gemma3_text", **sizes, max_position_embeddings=1024, initializer_range=0.05
    )
    context = 192 * scale
    settings = {"max_model_len": context, "max_num_seqs": 8, "max_num_batched_tokens": 48 * scale}
    pool = context * 3 * 2 * heads * head_dim * (4 if device == "cpu" else 2)
    monkeypatch.delattr(Request, "stop_sharing_cache")  # a second try could hide a NaN
    with LLM(model, device=device, page_size=page_size, kv_cache_memory=pool, **settings) as llm:
        spoiler = Spoiler(llm._frontend.engine._executor._worker, monkeypatch)
        expected = scores(llm, scale)
        for byte in (NAN, MARKER):
            spoiler.byte, spoiler.seen, preemptions = byte, set(), llm.stats().preemptions
            assert scores(llm, scale) == pytest.approx(expected, abs=tolerance)
            assert spoiler.seen == {"reused", "copied", "shared", "slid"}
            assert llm.stats().preemptions > preemptions
