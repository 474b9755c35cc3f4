"""The multi-token prediction head of Qwen3.5 and Qwen3-Next. It shares the target's embedding and output head."""

import functools

import torch
from torch import Tensor

from vattn.kvmem.arena import Arena
from vattn.workers.attention.step import StepAttention
from vattn.workers.checkpoint.parameter import Parameter, whole
from vattn.workers.execution.loader import Model, load_weights
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.deferred import Residual
from vattn.workers.layers.experts import MixtureOfExperts
from vattn.workers.layers.mlp import GatedMlp
from vattn.workers.layers.norm import RmsNorm
from vattn.workers.layers.vocabulary import Vocabulary
from vattn.workers.models.qwen3_5 import FullAttention
from vattn.workers.spec.errors import ConfigError
from vattn.workers.speculation.drafters.base import Verified
from vattn.workers.speculation.drafters.head import HeadDrafter


class QwenMtp:
    def __init__(self, vocabulary: Vocabulary, context: LayerContext) -> None:
        checkpoint, width, layer = context.weights.checkpoint, context.config.hidden_size, "mtp.layers.0"
        if checkpoint and "mtp.fc.weight" not in checkpoint:
            raise ConfigError(
                f"The checkpoint of {context.config.name} has no MTP head (mtp.fc.weight); fine-tuning and quantising "
                "often drop it. Use another method in --speculative-config."
            )
        self.vocabulary = vocabulary
        self.embedding_norm = RmsNorm(context, "mtp.pre_fc_norm_embedding", offset=1)
        self.hidden_norm = RmsNorm(context, "mtp.pre_fc_norm_hidden", offset=1)
        self.fc = context.quant.declare_unquantized_matmul(Parameter([whole("mtp.fc.weight", width, 2 * width)]))
        self.attention_norm = RmsNorm(context, f"{layer}.input_layernorm", offset=1, may_round=True)
        self.attention = FullAttention(context, f"{layer}.self_attn")
        self.mlp_norm = RmsNorm(context, f"{layer}.post_attention_layernorm", offset=1, may_round=True)
        self.mlp = (
            MixtureOfExperts(context, f"{layer}.mlp", "gate_proj", "up_proj", "down_proj")
            if context.config.moe
            else GatedMlp(context, f"{layer}.mlp")
        )
        self.norm = RmsNorm(context, "mtp.norm", offset=1)

    def target_states(self, step: Verified) -> Tensor:
        return step.hidden

    def _input(self, next_token_ids: Tensor, hidden: Tensor) -> Residual:
        embedded = self.embedding_norm(self.vocabulary.embed(next_token_ids)).compute()
        return Residual(self.fc(torch.cat([embedded, self.hidden_norm(hidden).compute()], 1)))

    def qkv(self, next_token_ids: Tensor, hidden: Tensor) -> Tensor:
        return self.attention.qkv_proj.qkv_and_gate(self.attention_norm(self._input(next_token_ids, hidden)))[0]

    def forward(self, next_token_ids: Tensor, hidden: Tensor, attention: StepAttention) -> Tensor:
        x = self._input(next_token_ids, hidden)
        x += self.attention(self.attention_norm(x), attention, 0)
        x += self.mlp(self.mlp_norm(x))
        return self.norm(x).compute()

    def logits(self, hidden: Tensor) -> Tensor:
        return self.vocabulary.logits(hidden)


class MtpDrafter(HeadDrafter):
    def load(self, target: Model, arena: Arena | None) -> None:
        assert isinstance(target.vocabulary, Vocabulary)
        head = functools.partial(QwenMtp, target.vocabulary)
        self._head = load_weights(head, self.config, self.shard, arena, reads_all=False)
