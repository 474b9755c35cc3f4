"""DeepSeek V3 and GLM-4.7-Flash: multi-head latent attention, and after the first layers a mixture of experts."""

from vattn.workers.attention.latent import LatentQkv, LatentWeights
from vattn.workers.checkpoint.parameter import Parameter, Source
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.deferred import Activations, computed
from vattn.workers.layers.linear import ColumnParallelLinear, RowParallelLinear, replicated_linear
from vattn.workers.layers.norm import RmsNorm
from vattn.workers.layers.projections import split_by_head
from vattn.workers.models.glm4_moe import Glm4Moe
from vattn.workers.models.llama import Projections

LATENT_NORM_EPS = 1e-6  # as in transformers, whatever the config's rms_norm_eps


class LatentProjection:
    def __init__(self, context: LayerContext, name: str) -> None:
        config, latent, hidden = context.config, context.config.latent, context.config.hidden_size
        assert latent
        self._kv_size, rank = latent.kv_rank + config.head_dim, latent.kv_rank
        q = split_by_head(context, config.heads, latent.plain_dim + config.head_dim)
        compressed = {f"{name}.kv_a_proj_with_mqa": self._kv_size}
        self._q_norm = None
        if latent.q_rank:
            compressed[f"{name}.q_a_proj"] = latent.q_rank
            self._q_norm = RmsNorm(context, f"{name}.q_a_layernorm", width=latent.q_rank, eps=LATENT_NORM_EPS)
        self._compress = replicated_linear(context, hidden, compressed, config.attention_bias)
        norm = Source(f"{name}.kv_a_layernorm.weight", (rank,), range(rank), dummy_value=1)
        kv_norm = context.quant.declare_tensor(Parameter([norm]))
        q_name = f"{name}.q_b_proj" if latent.q_rank else f"{name}.q_proj"
        self._q_proj = ColumnParallelLinear(context, latent.q_rank or hidden, [(q_name, q)], bias=False)
        kv = split_by_head(context, config.heads, latent.plain_dim + latent.value_dim)
        expand = Source(f"{name}.kv_b_proj.weight", (kv.total, rank), kv.part)
        by_head = context.quant.declare_tensor(Parameter([expand])).unflatten(0, (-1, kv.total // config.heads))
        to_keys, to_values = by_head.split([latent.plain_dim, latent.value_dim], 1)
        interleaved, q_scale = config.settings["rope_interleave"], (self._kv_size / config.attention_scalar) ** 0.5
        self._weights = LatentWeights(to_keys, to_values, kv_norm, LATENT_NORM_EPS, interleaved, q_scale)

    def __call__(self, x: Activations) -> LatentQkv:
        x = x if self._q_norm else computed(x)  # it is then read twice
        kv, q_latent = self._compress(x).tensor_split([self._kv_size], 1)
        q = self._q_proj(self._q_norm(q_latent) if self._q_norm else x)
        return LatentQkv(q.unflatten(1, (len(self._weights.to_keys), -1)), kv, self._weights)


class DeepseekV3(Glm4Moe):
    def build_projections(self, context: LayerContext, name: str) -> Projections:
        config = context.config
        assert config.latent
        qkv_proj, values = (
            LatentProjection(context, name),
            split_by_head(context, config.heads, config.latent.value_dim),
        )
        return qkv_proj, RowParallelLinear(context, f"{name}.o_proj", values, config.hidden_size, config.attention_bias)
