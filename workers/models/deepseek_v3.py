"""DeepSeek V3 and GLM-4.7-Flash: multi-head latent attention, and after the first layers a mixture of experts.

The cache holds one vector for a token: a small key with RoPE, and the latent vector from which a matrix would make each
head's remaining key and its value. Attention runs in the absorbed form, where that matrix is applied to the queries and
to the outputs instead. It is then attention with one KV head, whose value is the latent vector.
"""

import torch
from torch import Tensor

from vattn.workers.checkpoint.parameter import Parameter, Source
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.deferred import Activations, Deferred, computed
from vattn.workers.layers.linear import ColumnParallelLinear, RowParallelLinear, replicated_linear
from vattn.workers.layers.norm import RmsNorm
from vattn.workers.layers.projections import split_by_head
from vattn.workers.models.glm4_moe import Glm4Moe
from vattn.workers.models.llama import Projections

LATENT_NORM_EPS = 1e-6  # as in transformers, whatever the config's rms_norm_eps


class LatentAttention:
    def __init__(self, context: LayerContext, name: str) -> None:
        config, latent, hidden = context.config, context.config.latent, context.config.hidden_size
        assert latent
        self._latent, self._rope_dim, self._interleaved = latent, config.head_dim, config.settings["rope_interleave"]
        q, kv, values = (
            split_by_head(context, config.heads, size)
            for size in (latent.plain_dim + config.head_dim, latent.plain_dim + latent.value_dim, latent.value_dim)
        )
        compressed = {f"{name}.kv_a_proj_with_mqa": latent.kv_rank + config.head_dim}
        self._q_norm = None
        if latent.q_rank:
            compressed[f"{name}.q_a_proj"] = latent.q_rank
            self._q_norm = RmsNorm(context, f"{name}.q_a_layernorm", width=latent.q_rank, eps=LATENT_NORM_EPS)
        self._compress = replicated_linear(context, hidden, compressed, config.attention_bias)
        self._kv_norm = RmsNorm(context, f"{name}.kv_a_layernorm", width=latent.kv_rank, eps=LATENT_NORM_EPS)
        q_name = f"{name}.q_b_proj" if latent.q_rank else f"{name}.q_proj"
        self._q_proj = ColumnParallelLinear(context, latent.q_rank or hidden, [(q_name, q)], bias=False)
        expand = Source(f"{name}.kv_b_proj.weight", (kv.total, latent.kv_rank), kv.part)
        by_head = context.quant.declare_tensor(Parameter([expand])).unflatten(0, (-1, kv.total // config.heads))
        self._to_keys, self._to_values = by_head.split([latent.plain_dim, latent.value_dim], 1)
        self._o_proj = RowParallelLinear(context, f"{name}.o_proj", values, hidden, config.attention_bias)
        # Attention divides its scores by the square root of the cached vector's size.
        self._q_scale = ((config.head_dim + latent.kv_rank) / config.attention_scalar) ** 0.5

    def queries_and_key(self, x: Activations) -> Tensor:
        """[tokens, (heads + 1) * (rope_dim + kv_rank)]"""
        rank, rope_dim, heads = self._latent.kv_rank, self._rope_dim, len(self._to_keys)
        x = x if self._q_norm else computed(x)  # it is then read twice
        latent, k_rope, q_latent = self._compress(x).tensor_split([rank, rank + rope_dim], 1)
        q = self._q_proj(self._q_norm(q_latent.contiguous()) if self._q_norm else x).unflatten(1, (heads, -1))
        out: Tensor = q.new_empty(len(q), heads + 1, rope_dim + rank)
        absorbed = torch.bmm(q[:, :, :-rope_dim].transpose(0, 1), self._to_keys).transpose(0, 1)
        torch.mul(absorbed, self._q_scale, out=out[:, :heads, rope_dim:])
        out[:, heads, rope_dim:] = self._kv_norm(latent.contiguous()).compute()
        halves = out[:, :, :rope_dim].unflatten(
            2, (2, -1)
        )  # RoPE rotates each of the first half with one of the second
        torch.mul(self._in_halves(q[:, :, -rope_dim:]), self._q_scale, out=halves[:, :heads])
        halves[:, heads] = self._in_halves(k_rope)
        return out.flatten(1)

    def output(self, attended: Tensor) -> Deferred:
        """From [tokens, heads * kv_rank]."""
        by_head = attended.unflatten(1, (len(self._to_values), -1)).transpose(0, 1)
        return self._o_proj(torch.bmm(by_head, self._to_values.mT).transpose(0, 1).flatten(1))

    def _in_halves(self, x: Tensor) -> Tensor:
        """[..., rope_dim] to [..., 2, rope_dim / 2]. Most of these models store each pair side by side."""
        return torch.unflatten(x, -1, (-1, 2)).mT if self._interleaved else torch.unflatten(x, -1, (2, -1))


class DeepseekV3(Glm4Moe):
    def build_projections(self, context: LayerContext, name: str) -> Projections:
        attention = LatentAttention(context, name)
        return attention.queries_and_key, attention.output
