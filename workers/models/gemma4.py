"""Gemma 4's text model. Its layers without a window have fewer and larger KV heads, and V has a norm too.

The large models use one projection for K and V in those layers, and one of them has experts beside each MLP. The small
ones give each layer an embedding of its own, and their last layers read the cache of earlier ones.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from vattn.workers.attention.step import StepAttention
from vattn.workers.checkpoint.parameter import Parameter, Source, whole
from vattn.workers.kernels.expert_mlp import ExpertMlp
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.deferred import Residual
from vattn.workers.layers.experts import MixtureOfExperts
from vattn.workers.layers.image_features import ImageFeatures
from vattn.workers.layers.linear import Split, replicated_linear
from vattn.workers.layers.mlp import GatedMlp
from vattn.workers.layers.model_output import final_norm
from vattn.workers.layers.norm import NormedOutput, OutputNorm, RmsNorm
from vattn.workers.layers.projections import NormedQkvProjection, OutputProjection, split_by_head
from vattn.workers.layers.vocabulary import Vocabulary
from vattn.workers.models.gemma3 import embedding_scale, rounded_sqrt


def _scale(name: str, size: int, factor: float = 1) -> Source:
    return Source(name, (size,), range(size), factor=factor, dummy_value=1)


def _in_float32(context: LayerContext, *sources: Source) -> Tensor:
    return context.quant.declare_tensor(Parameter(sources, torch.float32))


class QkvProjection(NormedQkvProjection):
    def __init__(self, context: LayerContext, name: str, layer: int) -> None:
        config = context.config
        self._has_cache = layer < config.cached_layers
        self._v_is_k = config.settings["attention_k_eq_v"] and config.windows[layer] is None
        super().__init__(context, name, config.attention_bias)
        if not self._has_cache and (checkpoint := context.weights.checkpoint):
            checkpoint.excuse(f"{name}.k_", f"{name}.v_")  # some checkpoints store them all the same

    def _outputs(self, context: LayerContext, name: str) -> list[tuple[str, Split]]:
        q, k, v = super()._outputs(context, name)
        return [q, k, k if self._v_is_k else v] if self._has_cache else [q]

    def _norms(self, context: LayerContext, name: str, offset: float) -> Parameter:
        norms = super()._norms(context, name, offset)
        if not self._has_cache:
            return replace(norms, sources=norms.sources[:1])
        v_width = len(split_by_head(context, context.config.kv_heads).part)
        return replace(norms, padding=v_width, padding_value=1)  # V's norm has no weight


class Experts(MixtureOfExperts):
    def __init__(self, context: LayerContext, name: str) -> None:
        super().__init__(context, name)
        self._expert_scales = _in_float32(context, _scale(f"{name}.router.per_expert_scale", self._moe.experts))

    def _declare_mlp(self, context: LayerContext, name: str) -> ExpertMlp:
        return ExpertMlp("gelu")

    def _router_parameters(self, context: LayerContext, name: str) -> list[Parameter]:
        return [Parameter([whole(f"{name}.router.proj.weight", self._moe.experts, context.config.hidden_size)])]

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The router and the experts each have a norm of their own, so their inputs differ."""
        return self._routes(self._logits(x))

    def mix(self, x: Tensor, routes: tuple[Tensor, Tensor]) -> Tensor:
        return self._shard.all_reduce(self._experts(x, *routes))

    def _routes(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return self._kernels.select_experts(logits, self._moe.top_k, self._moe.renormalize, scales=self._expert_scales)


class LayerEmbeddings:
    """A small vector for each token and layer, from a table and from the token's usual embedding."""

    def __init__(self, context: LayerContext, size: int) -> None:
        config, self._size = context.config, size
        table = whole("model.embed_tokens_per_layer.weight", config.vocab_size, config.layers * size)
        self._table = context.quant.declare_tensor(Parameter([table]))
        self._table_scale, self._projection_scale = rounded_sqrt(size, context.weights.dtype), config.hidden_size**-0.5
        self._projection = replicated_linear(
            context, config.hidden_size, {"model.per_layer_model_projection": config.layers * size}
        )
        self._norm = RmsNorm(context, "model.per_layer_projection_norm", width=size)

    def __call__(self, token_ids: Tensor, embeddings: Tensor) -> Tensor:
        """[tokens, layers, size]"""
        projected = self._norm((self._projection(embeddings) * self._projection_scale).view(-1, self._size)).compute()
        looked_up = F.embedding(token_ids, self._table).view(-1, self._size) * self._table_scale
        return torch.mul(projected + looked_up, 0.5**0.5).view(len(token_ids), -1, self._size)


class LayerInput:
    """What a layer adds to the residual of its own embedding."""

    def __init__(self, context: LayerContext, name: str, size: int) -> None:
        hidden = context.config.hidden_size
        self._gate = replicated_linear(context, hidden, {f"{name}.per_layer_input_gate": size})
        self._projection = replicated_linear(context, size, {f"{name}.per_layer_projection": hidden})
        self._norm = OutputNorm(context, f"{name}.post_per_layer_input_norm")

    def __call__(self, x: Tensor, embedding: Tensor) -> NormedOutput:
        return self._norm(self._projection(F.gelu(self._gate(x), approximate="tanh") * embedding))


class Block:
    def __init__(self, context: LayerContext, layer: int) -> None:
        config, name = context.config.at_layer(layer), f"model.layers.{layer}"
        context, input_size = replace(context, config=config), config.settings["hidden_size_per_layer_input"]
        is_wide = config.settings["use_double_wide_mlp"] and layer >= config.cached_layers
        self.pre_attention_norm = RmsNorm(context, f"{name}.input_layernorm")
        self.qkv_proj = QkvProjection(context, f"{name}.self_attn", layer)
        self.o_proj = OutputProjection(context, f"{name}.self_attn", config.attention_bias)
        self.post_attention_norm = OutputNorm(context, f"{name}.post_attention_layernorm")
        hidden = config.hidden_size
        norms = [_scale(f"{name}.pre_feedforward_layernorm.weight", hidden)]
        if config.moe:
            norms.append(_scale(f"{name}.router.scale", hidden, factor=hidden**-0.5))
            norms.append(_scale(f"{name}.pre_feedforward_layernorm_2.weight", hidden))
        self.pre_mlp_norms = _in_float32(context, *norms).view(-1, hidden)  # the MLP's, the router's and the experts'
        self.mlp = GatedMlp(context, f"{name}.mlp", "gelu", config.intermediate_size * (2 if is_wide else 1))
        self.experts = Experts(context, name) if config.moe else None
        if self.experts:
            self.dense_norm = OutputNorm(context, f"{name}.post_feedforward_layernorm_1")
            self.experts_norm = OutputNorm(context, f"{name}.post_feedforward_layernorm_2")
        self.post_mlp_norm = OutputNorm(context, f"{name}.post_feedforward_layernorm")
        self.layer_input = LayerInput(context, name, input_size) if input_size else None
        self.scale = _in_float32(context, _scale(f"{name}.layer_scalar", 1))

    def after_attention(self, x: Residual, attended: Tensor, embedding: Tensor | None) -> None:
        """The rest of the block, in place on the residual x."""
        normed = self.post_attention_norm(self.o_proj(attended)).add_to(x.tensor, self.pre_mlp_norms)
        assert normed is not None
        if self.experts:
            routes = self.experts.route(normed[1])  # first, so that the MLP's weights can be loading meanwhile
            dense = self.dense_norm(self.mlp(normed[0]))
            last = self.post_mlp_norm(dense + self.experts_norm(self.experts.mix(normed[2], routes)))
        else:
            last = self.post_mlp_norm(self.mlp(normed[0]))
        if self.layer_input and embedding is not None:
            x += last
            last = self.layer_input(x.whole(), embedding)
        x += last.then_scale_residual(self.scale)


class Gemma4:
    def __init__(self, context: LayerContext) -> None:
        input_size = context.config.settings["hidden_size_per_layer_input"]
        self.vocabulary = Vocabulary(context, "model.embed_tokens.weight", "lm_head.weight")
        self.layer_embeddings = LayerEmbeddings(context, input_size) if input_size else None
        self.blocks = [Block(context, layer) for layer in context.layers]
        self.first_layer = context.layers.start
        self.norm = final_norm(context, "model.norm")
        self.padding_id = context.config.settings["pad_token_id"] or 0
        self.embedding_scale = embedding_scale(context)

    def forward(self, token_ids: Tensor, attention: StepAttention, images: ImageFeatures | None = None) -> Tensor:
        x = Residual(self.vocabulary.embed(token_ids) * self.embedding_scale)
        if images:
            images.replace_embeddings(x.tensor)
            token_ids = token_ids.index_fill(0, images.rows.long(), self.padding_id)  # for the layers' own embeddings
        embeddings = self.layer_embeddings(token_ids, x.tensor) if self.layer_embeddings else None
        for layer, block in enumerate(self.blocks, self.first_layer):
            qkv = block.qkv_proj(block.pre_attention_norm(x))
            attended = attention(layer, qkv)
            embedding = None if embeddings is None else attention.output_rows(layer, embeddings[:, layer])
            x.tensor = attention.output_rows(layer, x.tensor)
            block.after_attention(x, attended, embedding)
        return self.norm(x).compute()
