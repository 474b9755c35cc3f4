"""A stage's part of the target's forward pass, in an engine that speculates."""

from collections import deque
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from vattn.protos.worker_pb2 import Step
from vattn.workers.attention.step import StepAttention
from vattn.workers.batch import BatchShape
from vattn.workers.pipeline.runner import StageRunner
from vattn.workers.shard import Shard
from vattn.workers.spec.worker_config import WorkerConfig
from vattn.workers.speculation.batch import DraftedBatch
from vattn.workers.speculation.target import TargetRunner
from vattn.workers.transfer import Ints, upload


class StageTargetRunner(TargetRunner):
    """The residual stream arrives in `Buffers.hidden`, and leaves from there. Any tapped layers' inputs go with it."""

    plain: StageRunner

    def __init__(
        self, config: WorkerConfig, shard: Shard, plain: StageRunner, graphs: bool, saved_steps: int = 1
    ) -> None:
        super().__init__(config, shard, plain, graphs, saved_steps)
        self._is_first = shard.stage == 0

    def update(self, step: Step) -> None:
        """Put the step's last tokens, drafts and lengths where a single stage's previous step leaves them."""
        if not step.req_ids:
            return
        buffers, drafts = self.buffers, np.array(step.drafts[:])
        table = np.zeros((len(drafts), 1 + buffers.max_drafts), int)
        table[:, 0] = step.last_token_ids[:]
        table[:, 1:][np.arange(buffers.max_drafts) < drafts[:, None]] = step.draft_token_ids[:]
        req_ids, starts, proposals = upload(self.device, np.array(step.req_ids[:]), np.array(step.min_starts[:]), table)
        buffers.num_computed_tokens[req_ids], buffers.proposals[req_ids] = starts, proposals.long()

    def forward(self, batch: DraftedBatch, graph: BatchShape | None = None) -> None:
        graph, tokens, buffers = graph or self.graph_for(batch.rows), len(batch.token_ids), self.buffers
        streams = [each[:tokens] for each in (buffers.hidden, buffers.residuals) if each.numel()]
        if not self._is_first:
            buffers.hidden[: graph.tokens if graph else tokens].zero_()  # Padding rows would overflow over many steps.
            for each in streams:
                self.plain.links.receive(each)
        super().forward(batch, graph)
        for each in streams:
            self.plain.links.send(each)

    def _call_model(self, token_ids: Tensor, attention: StepAttention) -> Tensor:
        return super()._call_model(token_ids if self._is_first else self.buffers.hidden[: len(token_ids)], attention)


class EarlierStageRunner(StageTargetRunner):
    """A stage before the last learns what was accepted only after it has run other steps.

    At most one step with drafts is in flight for each stage. Each has its own rows of the recurrent layers' saved
    projections, and they take turns.
    """

    def __init__(self, config: WorkerConfig, shard: Shard, plain: StageRunner, graphs: bool) -> None:
        self._stages, self._turn = config.pipeline_parallel_size, 0
        super().__init__(config, shard, plain, graphs, self._stages)
        self._uncommitted = deque[tuple[Ints, BatchShape | None]]()  # each step's runs and graph, oldest first

    def forward(self, batch: DraftedBatch, graph: BatchShape | None = None) -> None:
        graph = graph or self.graph_for(batch.rows)
        super().forward(batch, graph)
        if (runs := self.plan_runs(batch, graph)) is not None:
            assert len(self._uncommitted) < self._stages, "a step has overwritten the saved rows of one in flight"
            self._uncommitted.append((runs, graph))
            self._turn = (self._turn + 1) % self._stages

    def plan_runs(self, batch: DraftedBatch, graph: BatchShape | None) -> Ints | None:
        if (runs := super().plan_runs(batch, graph)) is not None:
            runs[:, 3] += self._turn * self._max_drafted_rows
        return runs

    def commit(self, req_ids: Sequence[int], counts: Sequence[int]) -> None:
        """Advance the states of the oldest step with drafts, each over so many tokens."""
        if not self._states:
            return
        runs, graph = self._uncommitted.popleft()
        accepted = dict(zip(req_ids, counts, strict=True))
        runs[:, 1] = np.minimum(runs[:, 1], [accepted.get(req_id, 0) for req_id in runs[:, 2].tolist()])
        if runs[:, 1].any():  # If its requests are all gone, the weights may be too.
            self.run("commit", graph, (runs,), lambda inputs: self.commit_states(*inputs))
