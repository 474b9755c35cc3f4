"""The target's forward pass for a model that takes images. A drafter sees only the placeholder tokens of an image."""

import functools

from torch import Tensor

from vattn.protos.worker_pb2 import Step
from vattn.workers.attention.step import StepAttention
from vattn.workers.batch import Batch, BatchShape
from vattn.workers.execution.vision_runner import VisionRunner
from vattn.workers.speculation.batch import DraftedBatch
from vattn.workers.speculation.target import TargetRunner
from vattn.workers.vision.model import VisionLanguageModel


class VisionTargetRunner(TargetRunner):
    plain: VisionRunner

    def update(self, step: Step) -> None:
        self.plain.update(step)

    def forward(self, batch: DraftedBatch, graph: BatchShape | None = None) -> None:
        rows = self.plain.with_rope_offsets(batch.rows)
        if len(self.plain.rows_with_images(rows)):
            self._launch(batch, rows, None, functools.partial(self._call_with_images, rows))
        else:
            self._launch(batch, rows, graph or self.graph_for(rows), self._call_model)

    def _call_with_images(self, rows: Batch, token_ids: Tensor, attention: StepAttention) -> Tensor:
        assert isinstance(self.plain.model, VisionLanguageModel)
        return self.plain.model.forward(token_ids, *self.plain.take_images(rows, attention))
