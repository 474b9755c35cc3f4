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
from vattn.workers.attention.step import Attention, AttentionLayer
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
        if self._rope_axes is not None:
            batch = replace(batch, rope_offsets=self._rope_offsets[batch.req_ids])
        if not self._prompts or not len(rows := np.flatnonzero(np.isin(batch.req_ids, list(self._prompts)))):
            return super().run(batch, every_token, graph)
        attention, planned = self.attention, self.attention.plan(batch, None, every_token)
        if planned.rope_positions is not None:
            attention = self._with_rope_of_step(batch, rows, planned.rope_positions)
            planned = planned._replace(rope_positions=np.arange(len(batch.token_ids)))
        parts = self._take_parts(batch, rows)
        if self._vision.is_bidirectional:
            spans = [
                ImageSpan(each.req_id, slice(each.rows[0], each.rows[-1] + 1), each.image.positions[-1] + 1)
                for each in parts
            ]
            both_ways = self._vision.is_bidirectional_with
            groups = [GroupWithImages(**vars(g), images=spans) if both_ways(g.window) else g for g in attention.groups]
            attention = replace(attention, groups=groups)
        images = self._features(parts) if parts else None
        inputs: StepInputs[Tensor] = upload_nested(self._device, StepInputs(batch.token_ids, planned))
        assert isinstance(self.model, VisionLanguageModel)
        forward = functools.partial(self.model.forward, self._token_ids(inputs), images=images)
        return self._call_model(forward, attention.for_step(batch, None, inputs.attention))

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

    def _with_rope_of_step(self, batch: Batch, rows: Ints, text_positions: Ints) -> Attention:
        """The same attention, with a RoPE table that has a row for each of the step's tokens."""
        assert self._rope_axes is not None
        positions, first_tokens = text_positions.repeat(3).reshape(-1, 3), batch.first_tokens
        for row in rows:
            own = self._prompts[int(batch.req_ids[row])].rope_positions
            assert own is not None
            own = own[batch.starts[row] :][: batch.counts[row]]
            positions[first_tokens[row] :][: len(own)] = own
        on_device, axes = upload(self._device, positions, self._rope_axes)
        layers = self.attention.layers
        table = next(each.rope for each in layers if isinstance(each, AttentionLayer))  # All layers share it.
        table = table.gather(0, on_device[:, axes].long())
        layers = [each._replace(rope=table) if isinstance(each, AttentionLayer) else each for each in layers]
        return replace(self.attention, layers=layers)
