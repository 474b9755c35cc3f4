"""The model runner for a model that takes images.

An image is encoded in the first step that computes one of its tokens, and its features are kept until the last. So a
chunk may end inside an image, and a cached image is never encoded. A step with image tokens runs without a CUDA graph.
"""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vattn.protos.worker_pb2 import Image, Step
from vattn.workers.attention.step import Attention, AttentionLayer, StepAttention
from vattn.workers.batch import Batch, BatchShape
from vattn.workers.execution.graphs import StepInputs
from vattn.workers.execution.loader import Model
from vattn.workers.execution.runner import Runner
from vattn.workers.layers.image_features import ImageFeatures
from vattn.workers.spec.worker_config import WorkerConfig
from vattn.workers.transfer import Ints, upload, upload_nested
from vattn.workers.vision.bidirectional import GroupWithImages, ImageSpan
from vattn.workers.vision.model import VisionLanguageModel
from vattn.workers.vision.positions import axis_of_each_column, positions_through_images
from vattn.workers.vision.tower import MIN_BATCH_TOKENS, Tower


@dataclass(eq=False)
class _PendingImage:
    message: Image
    positions: Ints
    features: Tensor | None = None


@dataclass
class _PendingPrompt:
    """A request whose images are not all computed."""

    images: list[_PendingImage]
    rope_positions: Ints | None  # with multi-axis RoPE; see `positions_through_images`


class _Part(NamedTuple):
    """The tokens of one image that a step computes."""

    req_id: int
    image: _PendingImage
    tokens: slice  # among the image's
    rows: Ints  # the same among the step's


class VisionRunner(Runner):
    def __init__(self, config: WorkerConfig, model: Model, attention: Attention, graph_requests: int) -> None:
        super().__init__(model, attention, graph_requests, config.max_num_batched_tokens)
        self._batch_tokens = max(min(self._tower.max_image_tokens, config.max_model_len), MIN_BATCH_TOKENS)
        self._prompts: dict[int, _PendingPrompt] = {}  # by reqId
        self._rope_offsets = np.zeros(len(self.last_tokens), np.int64)  # by reqId, for the tokens after all images
        assert config.model.vision
        self._vision = config.model.vision
        self._rope_axes = None
        if self._tower.mrope_section:
            self._rope_axes = axis_of_each_column(
                self._tower.mrope_section, config.model.ropes[0], config.model.head_dim
            )

    @property
    def _tower(self) -> Tower:
        assert isinstance(self.model, VisionLanguageModel)
        return self.model.tower

    def update(self, step: Step) -> None:
        for req_id in step.released:
            self._prompts.pop(req_id, None)
            self._rope_offsets[req_id] = 0
        for admission in step.admitted:
            if not admission.images:
                continue
            images = [_PendingImage(each, np.frombuffer(each.positions, "<i4")) for each in admission.images]
            rope_positions = None
            if self._rope_axes is not None:
                grids = [(int(each.positions[0]), self._tower.token_grid(each.message)) for each in images]
                rope_positions, self._rope_offsets[admission.req_id] = positions_through_images(grids)
            if images := [each for each in images if each.positions[-1] >= admission.num_computed_tokens]:
                self._prompts[admission.req_id] = _PendingPrompt(images, rope_positions)

    def run(self, batch: Batch, every_token: bool = False, graph: BatchShape | None = None) -> Tensor:
        batch = self.with_rope_offsets(batch)
        if not len(self.rows_with_images(batch)):
            return super().run(batch, every_token, graph)
        planned = StepInputs(batch.token_ids, self.attention.plan(batch, None, every_token))
        inputs: StepInputs[Tensor] = upload_nested(self._device, planned)
        attention, images = self.take_images(batch, self.attention.for_step(batch, None, inputs.attention))
        assert isinstance(self.model, VisionLanguageModel)
        forward = functools.partial(self.model.forward, self._token_ids(inputs), images=images)
        return self._call_model(forward, attention)

    def with_rope_offsets(self, batch: Batch) -> Batch:
        return batch if self._rope_axes is None else replace(batch, rope_offsets=self._rope_offsets[batch.req_ids])

    def rows_with_images(self, batch: Batch) -> Ints:
        """The rows that compute prompt tokens of a request whose images are not all computed."""
        if not self._prompts:
            return np.zeros(0, int)
        is_draft = np.diff(batch.req_ids, prepend=-1) == 0  # Each is a row of its own, after its request's.
        return np.flatnonzero(np.isin(batch.req_ids, list(self._prompts)) & ~is_draft)

    def take_images(self, batch: Batch, step: StepAttention) -> tuple[StepAttention, ImageFeatures | None]:
        """The attention and the features for a step that has `rows_with_images`. Call it once, outside any graph."""
        rows = self.rows_with_images(batch)
        if step.inputs.rope_positions is not None:
            step = self._with_rope_of_step(batch, rows, step)
        parts = self._take_parts(batch, rows)
        # Without prefills, each query is the last token of its chunk, and sees all of its image anyway.
        if self._vision.is_bidirectional and any(step.spans):
            spans = [
                ImageSpan(each.req_id, slice(each.rows[0], each.rows[-1] + 1), each.image.positions[-1] + 1)
                for each in parts
            ]
            both_ways, groups = self._vision.is_bidirectional_with, step.attention.groups
            groups = [GroupWithImages(**vars(g), images=spans) if both_ways(g.window) else g for g in groups]
            step = replace(step, attention=replace(step.attention, groups=groups))
        return step, self._features(parts) if parts else None

    def warm_up_tower(self) -> list[Tensor]:
        """Encode the largest batch. Hold the result through the rest of the warm-up, as a step holds its features."""
        image = self._tower.blank_image(self._batch_tokens)
        return [features := self._tower.encode([image]), features.clone(), features.clone()]

    def _take_parts(self, batch: Batch, rows: Ints) -> list[_Part]:
        """An image that the step completes is forgotten."""
        first_tokens = batch.first_tokens
        parts: list[_Part] = []
        for row in rows:
            req_id, start, end = int(batch.req_ids[row]), batch.starts[row], batch.starts[row] + batch.counts[row]
            prompt = self._prompts[req_id]
            for image in prompt.images:
                tokens = slice(*np.searchsorted(image.positions, (start, end)))
                if tokens.start < tokens.stop:
                    parts.append(_Part(req_id, image, tokens, image.positions[tokens] - start + first_tokens[row]))
            prompt.images = [image for image in prompt.images if image.positions[-1] >= end]
            if not prompt.images:
                del self._prompts[req_id]
        return parts

    def _features(self, parts: list[_Part]) -> ImageFeatures:
        self._encode([part.image for part in parts if part.image.features is None])
        values = [part.image.features[:, part.tokens] for part in parts if part.image.features is not None]
        (token_rows,) = upload(self._device, np.concatenate([part.rows for part in parts]))
        return ImageFeatures(token_rows, torch.cat(values, 1))

    def _encode(self, images: list[_PendingImage]) -> None:
        while images:
            sizes = [len(image.positions) for image in images]
            count = max(int(np.searchsorted(np.cumsum(sizes), self._batch_tokens, "right")), 1)
            together, images = images[:count], images[count:]
            features = self._tower.encode([image.message for image in together])
            for image, own in zip(together, features.split(sizes[:count], 1), strict=True):
                image.features = own

    def _with_rope_of_step(self, batch: Batch, rows: Ints, step: StepAttention) -> StepAttention:
        """The same attention, with a RoPE table that has a row for each of the step's tokens."""
        assert self._rope_axes is not None
        assert step.inputs.rope_positions is not None
        own, first_tokens = np.full((len(batch.token_ids), 3), -1), batch.first_tokens  # -1 after a prompt's images
        for row in rows:
            positions = self._prompts[int(batch.req_ids[row])].rope_positions
            assert positions is not None
            positions = positions[batch.starts[row] :][: batch.counts[row]]
            own[first_tokens[row] :][: len(positions)] = positions
        in_prompts, axes, each_token = upload(self._device, own, self._rope_axes, np.arange(len(own)))
        on_device = torch.where(in_prompts < 0, step.inputs.rope_positions[:, None], in_prompts)
        layers = step.attention.layers
        table = next(each.rope for each in layers if isinstance(each, AttentionLayer))  # All layers share it.
        table = table.gather(0, on_device[:, axes].long())
        layers = [each._replace(rope=table) if isinstance(each, AttentionLayer) else each for each in layers]
        inputs = step.inputs._replace(rope_positions=each_token)
        return replace(step, attention=replace(step.attention, layers=layers), inputs=inputs)
