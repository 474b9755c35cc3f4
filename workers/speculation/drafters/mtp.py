"""Heads for multi-token prediction, after DeepSeek V3's. They share the target's embedding and output head."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from vattn.kvmem.arena import Arena
from vattn.workers.attention.latent import Qkv
from vattn.workers.attention.step import StepAttention
from vattn.workers.checkpoint.parameter import Parameter, whole
from vattn.workers.execution.loader import Model, load_weights
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.deferred import Activations, Deferred, Residual
from vattn.workers.layers.experts import MixtureOfExperts
from vattn.workers.layers.mlp import GatedMlp
from vattn.workers.layers.norm import RmsNorm
from vattn.workers.layers.sigmoid_experts import SigmoidMixtureOfExperts
from vattn.workers.models.glm4_moe import Glm4Moe
from vattn.workers.models.qwen3_5 import FullAttention
from vattn.workers.spec.errors import ConfigError
from vattn.workers.speculation.drafters.base import Verified
from vattn.workers.speculation.drafters.head import Embed, HeadDrafter
from vattn.workers.speculation.kernels.dispatch import speculation_kernels_for


class Mtp(ABC):
    """A projection of the two normed inputs, one layer like the target's, and a norm. A family declares them."""

    embedding_norm: RmsNorm
    hidden_norm: RmsNorm
    attention_norm: RmsNorm
    mlp_norm: RmsNorm
    mlp: GatedMlp | MixtureOfExperts
    norm: RmsNorm
    token_ids = None

    def __init__(self, target: Model, embed: Embed, context: LayerContext, projection: str) -> None:
        checkpoint, width = context.weights.checkpoint, context.config.hidden_size
        module = projection.removesuffix("weight")  # in 4 bits, its tensors have other names
        if checkpoint and not any(name.startswith(module) for name in checkpoint):
            raise ConfigError(
                f"The checkpoint of {context.config.name} has no MTP head ({projection}); fine-tuning and quantising "
                "often drop it. Use another method in --speculative-config."
            )
        self.vocabulary, self.embed = target.vocabulary, embed
        self.fc = context.quant.declare_unquantized_matmul(Parameter([whole(projection, width, 2 * width)]))

    @abstractmethod
    def _qkv(self, x: Activations) -> Qkv: ...

    @abstractmethod
    def _attend(self, x: Activations, attention: StepAttention) -> Deferred: ...

    def _input(self, next_token_ids: Tensor, hidden: Tensor) -> Residual:
        norms = self.embedding_norm(self.embed(next_token_ids)), self.hidden_norm(hidden)
        return Residual(self.fc(speculation_kernels_for(hidden.device).join_norms(*norms)))

    def target_states(self, step: Verified) -> Tensor:
        return step.hidden

    def keys_and_values(self, next_token_ids: Tensor, hidden: Tensor) -> Qkv:
        return self._qkv(self.attention_norm(self._input(next_token_ids, hidden)))

    def forward(self, next_token_ids: Tensor, hidden: Tensor, attention: StepAttention) -> tuple[Tensor, Tensor]:
        x = self._input(next_token_ids, hidden)
        x += self._attend(self.attention_norm(x), attention)
        x += self.mlp(self.mlp_norm(x))
        hidden = self.norm(x).compute()
        return hidden, self.vocabulary.logits(hidden)


class QwenMtp(Mtp):
    def __init__(self, target: Model, embed: Embed, context: LayerContext) -> None:
        super().__init__(target, embed, context, "mtp.fc.weight")
        layer = "mtp.layers.0"
        self.embedding_norm = RmsNorm(context, "mtp.pre_fc_norm_embedding", offset=1)
        self.hidden_norm = RmsNorm(context, "mtp.pre_fc_norm_hidden", offset=1)
        self.attention_norm = RmsNorm(context, f"{layer}.input_layernorm", offset=1, may_round=True)
        self.attention = FullAttention(context, f"{layer}.self_attn")
        self.mlp_norm = RmsNorm(context, f"{layer}.post_attention_layernorm", offset=1, may_round=True)
        self.mlp = (
            MixtureOfExperts(context, f"{layer}.mlp") if context.config.moe else GatedMlp(context, f"{layer}.mlp")
        )
        self.norm = RmsNorm(context, "mtp.norm", offset=1)

    def _qkv(self, x: Activations) -> Qkv:
        return self.attention.qkv_proj.qkv_and_gate(x)[0]

    def _attend(self, x: Activations, attention: StepAttention) -> Deferred:
        return self.attention(x, attention, 0)


class GlmMtp(Mtp):
    """GLM's and DeepSeek V3's, which is stored as one more layer of the model."""

    def __init__(self, target: Glm4Moe, embed: Embed, context: LayerContext) -> None:
        layer = f"model.layers.{target.first_layer + len(target.blocks)}"
        super().__init__(target, embed, context, f"{layer}.eh_proj.weight")
        self.embedding_norm, self.hidden_norm = RmsNorm(context, f"{layer}.enorm"), RmsNorm(context, f"{layer}.hnorm")
        self.attention_norm = RmsNorm(context, f"{layer}.input_layernorm")
        self.qkv_proj, self.o_proj = target.build_projections(context, f"{layer}.self_attn")
        self.mlp_norm = RmsNorm(context, f"{layer}.post_attention_layernorm")
        self.mlp = SigmoidMixtureOfExperts(context, f"{layer}.mlp")
        self.norm = RmsNorm(context, f"{layer}.shared_head.norm")

    def _qkv(self, x: Activations) -> Qkv:
        return self.qkv_proj(x)

    def _attend(self, x: Activations, attention: StepAttention) -> Deferred:
        return self.o_proj(attention(0, self.qkv_proj(x)))


class MtpDrafter(HeadDrafter):
    def load(self, target: Model, arena: Arena | None) -> None:
        embed = self._target_embedding(target, arena)
        head: Callable[[LayerContext], Mtp] = functools.partial(QwenMtp, target, embed)
        if isinstance(target, Glm4Moe):
            head = functools.partial(GlmMtp, target, embed)
        self._head = load_weights(head, self.config, self.shard, arena, reads_all=False)
