"""EAGLE-3 (Li et al., 2025): one Llama layer that reads three of the target's layers, with a vocabulary of its own."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from vattn.kvmem.arena import Arena
from vattn.workers.attention.step import StepAttention
from vattn.workers.checkpoint.parameter import Parameter, Source, whole
from vattn.workers.execution.loader import Model, load_weights
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.deferred import Activations, Residual
from vattn.workers.layers.linear import ColumnParallelLinear
from vattn.workers.layers.mlp import GatedMlp
from vattn.workers.layers.norm import RmsNorm
from vattn.workers.layers.projections import OutputProjection, QkvProjection, split_by_head
from vattn.workers.spec.errors import ConfigError
from vattn.workers.spec.speculation.config import Speculation
from vattn.workers.speculation.drafters.base import Verified
from vattn.workers.speculation.drafters.head import EMBEDDING, Embed, HeadDrafter
from vattn.workers.speculation.kernels.dispatch import speculation_kernels_for


class Eagle3:
    def __init__(self, target_embedding: Callable[[], Embed], speculation: Speculation, context: LayerContext) -> None:
        config, quant, checkpoint = context.config, context.quant, context.weights.checkpoint
        width, bias = config.hidden_size, config.attention_bias
        layer = "midlayer" if checkpoint and "midlayer.hidden_norm.weight" in checkpoint else "model.layers.0"
        if checkpoint and EMBEDDING in checkpoint:
            embedding = quant.declare_tensor(Parameter([whole(EMBEDDING, config.vocab_size, width)]))
            self.embed: Embed = functools.partial(F.embedding, weight=embedding)
        else:
            self.embed = target_embedding()
        fc = whole("fc.weight", width, len(speculation.tapped_layers) * width)
        self.fc = quant.declare_unquantized_matmul(Parameter([fc]))
        self.embedding_norm = RmsNorm(context, f"{layer}.input_layernorm")
        self.hidden_norm = RmsNorm(context, f"{layer}.hidden_norm")
        twice_as_wide = replace(context, config=replace(config, hidden_size=2 * width))
        self.qkv_proj = QkvProjection(twice_as_wide, f"{layer}.self_attn", bias)
        # A second copy of K's and V's weights. Every step needs those, and Q's are usually twice as large.
        kv = [(f"{layer}.self_attn.{name}_proj", split_by_head(context, config.kv_heads)) for name in "kv"]
        self.kv_proj = ColumnParallelLinear(context, 2 * width, kv, bias)
        self.o_proj = OutputProjection(context, f"{layer}.self_attn", bias)
        self.mlp_norm = RmsNorm(context, f"{layer}.post_attention_layernorm")
        self.mlp = GatedMlp(context, f"{layer}.mlp")
        self.norm = RmsNorm(context, "model.norm")
        self.head = _DraftHead(context, speculation.draft_vocab_size)
        self.token_ids = self.head.token_ids
        self._norm_before_residual = speculation.norm_before_residual

    def target_states(self, step: Verified) -> Tensor:
        return self.fc(step.residuals.flatten(1))

    def keys_and_values(self, next_token_ids: Tensor, hidden: Tensor) -> Tensor:
        return self.kv_proj(self._input(next_token_ids, hidden))

    def forward(self, next_token_ids: Tensor, hidden: Tensor, attention: StepAttention) -> tuple[Tensor, Tensor]:
        """The hidden states that it returns have not been through the last norm."""
        attended = attention(0, self.qkv_proj(self._input(next_token_ids, hidden)))
        x = Residual(self.hidden_norm(hidden).compute() if self._norm_before_residual else hidden)
        x += self.o_proj(attended)
        x += self.mlp(self.mlp_norm(x))
        logits = self.head(self.norm(x))  # The norm's kernel also adds any partial sums to x.
        return x.tensor, logits

    def _input(self, next_token_ids: Tensor, hidden: Tensor) -> Tensor:
        norms = self.embedding_norm(self.embed(next_token_ids)), self.hidden_norm(hidden)
        return speculation_kernels_for(hidden.device).join_norms(*norms)


class _DraftHead:
    """Logits for the likeliest tokens of the target's vocabulary, which are `token_ids`."""

    def __init__(self, context: LayerContext, size: int) -> None:
        config, weights = context.config, context.weights
        self._shard = context.shard
        rows = -(-size // self._shard.size)
        part = range(size)[self._shard.rank * rows :][:rows]
        source = Source("lm_head.weight", (size, config.hidden_size), part)
        self._matmul = context.quant.declare_unquantized_matmul(Parameter([source], padding=rows - len(part)))
        self.token_ids = weights.empty((size,), torch.int64)

        def load(sources: Sequence[Source]) -> None:
            token_ids, checkpoint = torch.arange(size), weights.checkpoint
            if checkpoint and ("d2t" in checkpoint or size != config.vocab_size):
                checkpoint.check_shape(sources[0])
                token_ids += checkpoint.read_part(sources[0]).long()  # d2t holds differences
            if token_ids.min() < 0 or token_ids.max() >= config.vocab_size or len(token_ids.unique()) < size:
                raise ConfigError(f"d2t in {config.name} does not map to distinct tokens of the model's vocabulary.")
            self.token_ids.copy_(token_ids)

        weights.declare(Parameter([whole("d2t", size)]), load)

    def __call__(self, hidden: Activations) -> Tensor:
        return self._shard.join_columns(self._matmul(hidden))[:, : len(self.token_ids)]


class Eagle3Drafter(HeadDrafter):
    def load(self, target: Model, arena: Arena | None) -> None:
        head = functools.partial(Eagle3, lambda: self._target_embedding(target, arena), self.speculation)
        self._head = load_weights(head, replace(self.config, quantization=None), self.shard, arena)
