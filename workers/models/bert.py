"""BERT, RoBERTa and XLM-RoBERTa. They differ in how positions are counted, and in the names of the scoring head."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from vattn.workers.attention.bidirectional import BidirectionalAttention
from vattn.workers.checkpoint.parameter import Parameter, Source, whole
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.linear import ColumnParallelLinear, RowParallelLinear, Split
from vattn.workers.layers.projections import split_by_head
from vattn.workers.layers.quant.matmul import Matmul


class LayerNorm:
    def __init__(self, context: LayerContext, name: str) -> None:
        checkpoint, width = context.weights.checkpoint, context.config.hidden_size
        # The original BERT checkpoints keep TensorFlow's names.
        weight, bias = ("gamma", "beta") if checkpoint and f"{name}.gamma" in checkpoint else ("weight", "bias")
        scale = Source(f"{name}.{weight}", (width,), range(width), dummy_value=1)
        self._weight = context.quant.declare_tensor(Parameter([scale]))
        self._bias = context.quant.declare_tensor(Parameter([whole(f"{name}.{bias}", width)]))
        self._eps = context.config.norm_eps

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self._weight.shape, self._weight, self._bias, self._eps)


@dataclass
class Block:
    qkv_proj: ColumnParallelLinear
    o_proj: RowParallelLinear
    attention_norm: LayerNorm
    up_proj: ColumnParallelLinear
    down_proj: RowParallelLinear
    mlp_norm: LayerNorm


class Bert:
    def __init__(self, context: LayerContext) -> None:
        config, checkpoint = context.config, context.weights.checkpoint
        assert config.encoder
        self.padding_id, self.head_dim = config.encoder.padding_id, config.head_dim
        is_bert = self.padding_id is None
        body = "bert." if is_bert else "roberta."  # A checkpoint of the encoder alone has no such prefix.
        if checkpoint and f"{body}embeddings.word_embeddings.weight" not in checkpoint:
            body = ""

        def table(name: str, rows: int) -> Tensor:
            source = whole(f"{body}embeddings.{name}_embeddings.weight", rows, config.hidden_size)
            return context.quant.declare_tensor(Parameter([source]))

        first_position = 0 if self.padding_id is None else self.padding_id + 1
        self.words = table("word", config.vocab_size)
        self.positions = table("position", first_position + config.max_positions)
        self.token_types = table("token_type", config.encoder.token_types)
        self.norm = LayerNorm(context, f"{body}embeddings.LayerNorm")
        self.blocks = [_block(context, f"{body}encoder.layer.{layer}") for layer in range(config.layers)]
        if config.pooling and config.pooling.is_cross_encoder:
            names = (f"{body}pooler.dense", "classifier") if is_bert else ("classifier.dense", "classifier.out_proj")
            self.dense, self.classifier = _linear(context, names[0], config.hidden_size), _linear(context, names[1], 1)

    def forward(
        self, token_ids: Tensor, token_types: Tensor, positions: Tensor, attention: BidirectionalAttention
    ) -> Tensor:
        """[tokens] to [tokens, hidden_size]. `positions` count from 0 in each request."""
        if self.padding_id is not None:
            positions = _roberta_positions(token_ids != self.padding_id, positions) + self.padding_id
        x = F.embedding(token_ids, self.words) + F.embedding(token_types, self.token_types)
        x = self.norm(x + F.embedding(positions, self.positions))
        for block in self.blocks:
            q, k, v = block.qkv_proj(x).view(len(x), 3, -1, self.head_dim).unbind(1)
            x = block.attention_norm(x + block.o_proj(attention(q, k, v)).compute())
            x = block.mlp_norm(x + block.down_proj(F.gelu(block.up_proj(x))).compute())
        return x

    def score(self, first_tokens: Tensor) -> Tensor:
        """A cross-encoder's logits: [requests, hidden_size] to [requests, 1]."""
        return self.classifier(torch.tanh(self.dense(first_tokens)))


def _block(context: LayerContext, name: str) -> Block:
    config, width = context.config, context.config.hidden_size
    heads = split_by_head(context, config.heads)
    intermediate = Split(config.intermediate_size, context.shard.part(config.intermediate_size))
    qkv = [(f"{name}.attention.self.{each}", heads) for each in ("query", "key", "value")]
    return Block(
        ColumnParallelLinear(context, width, qkv, bias=True),
        RowParallelLinear(context, f"{name}.attention.output.dense", heads, width, bias=True),
        LayerNorm(context, f"{name}.attention.output.LayerNorm"),
        ColumnParallelLinear(context, width, [(f"{name}.intermediate.dense", intermediate)], bias=True),
        RowParallelLinear(context, f"{name}.output.dense", intermediate, width, bias=True),
        LayerNorm(context, f"{name}.output.LayerNorm"),
    )


def _linear(context: LayerContext, name: str, outputs: int) -> Matmul:
    """A linear layer that every rank holds whole."""
    weight, bias = whole(f"{name}.weight", outputs, context.config.hidden_size), whole(f"{name}.bias", outputs)
    return context.quant.declare_unquantized_matmul(Parameter([weight]), Parameter([bias]))


def _roberta_positions(is_text: Tensor, positions: Tensor) -> Tensor:
    """RoBERTa numbers a request's tokens from 1, and gives 0 to a padding token that the text itself spells."""
    counted = is_text.cumsum(0)
    first_of_request = torch.arange(len(positions), device=positions.device) - positions
    return (counted - (counted - is_text.long())[first_of_request]) * is_text
