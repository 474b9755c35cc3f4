"""Runs the phases of a step that involve the drafter: catching up, drafting and accepting. `target` has their form."""

import functools
from typing import Generic, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vattn.workers.attention.inputs import AttentionInputs
from vattn.workers.attention.latent import LatentQkv, Qkv, rotate_and_cache
from vattn.workers.attention.step import Attention, AttentionLayer, StepAttention
from vattn.workers.batch import LAST_SAMPLED, Batch, BatchShape
from vattn.workers.execution.graphs import StepInputs
from vattn.workers.spec.worker_config import WorkerConfig
from vattn.workers.speculation.attention import at_positions, for_speculation
from vattn.workers.speculation.batch import DraftedBatch
from vattn.workers.speculation.buffers import Outcomes
from vattn.workers.speculation.drafters.base import Drafter, Drafting, Verified
from vattn.workers.speculation.kernels.dispatch import speculation_kernels_for
from vattn.workers.speculation.kernels.operands import AcceptInputs
from vattn.workers.speculation.target import TargetRunner
from vattn.workers.speculation.verifier import Noise, Verifier
from vattn.workers.transfer import Array, Ints, padded


class DraftInputs(NamedTuple, Generic[Array]):
    """For the requests that get drafts."""

    req_ids: Array
    drafts: Array
    least_starts: Array
    min_logits: Array  # all minus infinity, since a drafter applies no top_k and no min_p
    noise: Noise[Array] | None
    attention: AttentionInputs[Array] | None  # the drafter's


class SpeculativeRunner:
    def __init__(
        self, config: WorkerConfig, target: TargetRunner, drafter: Drafter, draft_attention: Attention | None
    ) -> None:
        assert config.speculative_config
        self._speculation, self.target, self._drafter = config.speculative_config, target, drafter
        self.buffers, self._kernels = target.buffers, target.attention.kernels
        self._bookkeeping, self._vocab_size = speculation_kernels_for(target.device), config.model.vocab_size
        dtype, drafts = getattr(torch, config.dtype), self._speculation.max_drafts
        heads = drafter.config.model.heads // drafter.shard.size
        self._draft_attention = draft_attention and for_speculation(draft_attention, heads, dtype, drafts)
        self._lag = int(self._speculation.reads_next_token)  # a head's input for a token is at the position before it
        self.verifier = Verifier(
            target.plain.logits, config.model.vocab_size, self._kernels, self.buffers, config.logprobs_mode
        )
        if not config.model.runs_on_transformers:  # there the head may be code that no graph can capture
            self.verifier.graphs = target.graphs
        self._random = np.random.default_rng(0)  # for synthetic acceptance; the same on every rank

    def catch_up(self, batch: Batch, graph: BatchShape | None = None) -> None:
        """Have a draft model compute tokens that the host has."""
        attention, graph = self._draft_attention, graph or self.target.graph_for(batch)
        assert attention
        if graph and graph.prefills and not attention.prefills_in_graphs:
            graph = None
        planned = attention.plan(batch, graph, every_token=True)
        inputs = StepInputs(padded(batch.token_ids, len(planned.positions)), planned)

        def work(inputs: StepInputs[Tensor]) -> None:
            self._drafter.catch_up(inputs.token_ids.long(), attention.for_step(batch, graph, inputs.attention))

        self.target.run("catch up", graph, inputs, work)

    def draft(self, req_ids: Ints, least_starts: Ints, drafts: Ints, graph: BatchShape | None = None) -> None:
        """Fill in `Buffers.proposals` for the requests that want drafts. A start is the position of the last token."""
        if not (count := len(rows := np.flatnonzero(drafts))):
            return
        req_ids, starts, drafts = req_ids[rows], least_starts[rows], drafts[rows]
        decodes = Batch(req_ids, starts - self._lag, np.ones_like(starts), np.full(count, LAST_SAMPLED), count)
        graph, most = graph or self.target.graph_for(decodes), int(drafts.max())
        size = graph.requests if graph else count
        req_ids, starts = padded(req_ids, size, -1), padded(starts, size)
        inputs = DraftInputs(
            req_ids,
            padded(drafts, size),
            starts,
            np.full(size, -np.inf),
            self.verifier.noise(req_ids, starts + 1, self.buffers.max_drafts + most),
            self._draft_attention.plan(decodes, graph, every_token=True) if self._draft_attention else None,
        )
        self.target.run(f"draft {most}", graph, inputs, functools.partial(self._draft, decodes, graph, most))

    def accept(self, batch: DraftedBatch, graph: BatchShape | None = None) -> None:
        """Compare the drafts with the sampled tokens, and advance each request by those that are right."""
        graph, synthetic = graph or self.target.graph_for(batch.rows), None
        tokens, size = (graph.tokens, graph.requests) if graph else (len(batch.token_ids), len(batch.drafts))
        if length := self._speculation.synthetic_length:
            synthetic = (length - 1 + self._random.random(size)).astype(int)  # one of the two nearest whole numbers
        inputs = AcceptInputs(
            padded(batch.next_token_ids, tokens),
            padded(np.repeat(batch.rows.req_ids, batch.rows.counts), tokens, -1),
            padded(batch.requests.req_ids, size, -1),
            padded(batch.first_rows, size),
            padded(batch.drafts, size),
            synthetic,
            self.target.plan_runs(batch, graph),
        )
        self.target.run("accept", graph, inputs, self._accept)

    # The rest runs on the device, and must never wait for it.

    def _draft(self, batch: Batch, graph: BatchShape | None, count: int, inputs: DraftInputs[Tensor]) -> None:
        buffers, bookkeeping, req_ids, noise = self.buffers, self._bookkeeping, inputs.req_ids, inputs.noise
        last_tokens, starts, positions = bookkeeping.start_drafts(buffers, req_ids, inputs.drafts, self._lag, 1 + count)

        def attention(nth: int) -> StepAttention:
            assert self._draft_attention
            assert inputs.attention
            return self._draft_attention.for_step(
                batch, graph, at_positions(self._draft_attention, inputs.attention, positions[nth])
            )

        def choose(logits: Tensor, nth: int, token_ids: Tensor | None) -> Tensor:
            if not noise:
                columns = self._kernels.max_logit(logits)[1]
                return columns if token_ids is None else token_ids[columns]
            if token_ids is not None:  # A token's noise goes by its column, which must be the same as in the target.
                logits = logits.new_full((len(logits), self._vocab_size), -torch.inf).index_copy_(1, token_ids, logits)
            keys = bookkeeping.keys_at(noise.keys, inputs.least_starts, starts, None, nth)
            return self._kernels.sample(logits, inputs.min_logits, noise.temperature, noise.top_p, keys)

        drafts = self._drafter.propose(Drafting(req_ids, last_tokens, starts, count, inputs.drafts, attention, choose))
        bookkeeping.copy_rows(drafts, buffers.proposals[:, 1 : 1 + count], target_rows=req_ids)

    def _accept(self, inputs: AcceptInputs[Tensor]) -> None:
        buffers, tokens = self.buffers, len(inputs.next_token_ids)
        accepted = self._bookkeeping.accept(buffers, inputs)
        outcomes = Outcomes.of(buffers.outcomes[: len(inputs.req_ids)])
        if inputs.runs is not None:
            self.target.commit_states(inputs.runs)
        self._drafter.observe(
            Verified(
                buffers.token_ids[:tokens],
                accepted.next_token_ids,
                buffers.hidden[:tokens],
                buffers.residuals[:tokens],
                functools.partial(self._write_drafters_cache, inputs.token_req_ids, buffers.positions[:tokens]),
                inputs.req_ids,
                accepted.last_rows,
                outcomes.new_tokens,
                outcomes.num_new_tokens,
                accepted.new_positions,
            )
        )

    def _write_drafters_cache(self, req_ids: Tensor, positions: Tensor, qkv: Qkv) -> None:
        layer = self._draft_attention and self._draft_attention.layers[0]
        assert isinstance(layer, AttentionLayer)
        if isinstance(qkv, LatentQkv):
            rotate_and_cache(self._kernels, qkv, layer.rope, req_ids, positions, layer.keys, absorbs=False)
        else:
            self._kernels.rope_and_cache(qkv, layer.rope, req_ids, positions, layer.keys, layer.values)
