"""One of transformers' decoders, as the model that a runner calls."""

import logging
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from vattn.workers.attention.step import StepAttention
from vattn.workers.fallback.attention import IMPLEMENTATION, Forward, skip_attention
from vattn.workers.fallback.building import build_on_meta
from vattn.workers.fallback.capture import capture_problem
from vattn.workers.fallback.errors import CannotSwapError, as_config_error, only_unquantized
from vattn.workers.fallback.layers import ColumnLinear
from vattn.workers.fallback.probe import Probe
from vattn.workers.fallback.swap import Swap
from vattn.workers.fallback.trial import replaceable_modules
from vattn.workers.fallback.whole import load_whole
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.quant.unquantized import QuantMethod
from vattn.workers.spec.errors import ConfigError, one_line
from vattn.workers.spec.families import unsupported_model
from vattn.workers.spec.files import in_plain_utf8
from vattn.workers.spec.remote_code import locate_code

log = logging.getLogger(__name__)


class GeneralVocabulary:
    def __init__(self, model: PreTrainedModel) -> None:
        self.embedding: Tensor = model.get_input_embeddings().weight
        self._head, config = model.get_output_embeddings(), model.config
        self._scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._head(hidden)
        return logits if self._scale == 1 else logits * self._scale


class TransformersModel:
    """Build it, load the context's weights, and then call `finish_loading`."""

    def __init__(self, context: LayerContext) -> None:
        config = self._config = context.config
        self._shard = context.shard
        self._local_columns: list[list[ColumnLinear]] = []
        # Why transformers has loaded the model, and none of its weights is declared.
        self.swap_problem: str | None = None
        with (
            as_config_error(lambda cause: ConfigError(f"transformers could not load {config.name}: {cause}")),
            in_plain_utf8(locate_code(config.name, config.revision, config.remote_code), config.config_json) as folder,
        ):
            self.module = self._build(folder, context)
        with as_config_error(self._fails):
            self.vocabulary = GeneralVocabulary(self.module)
        self._forward = Forward(self.module.base_model, config, context.shard)

    def finish_loading(self, gathers: list[bool] | None = None) -> list[bool]:
        """Refuse the model if its logits are not transformers', and drop the gathers that its code does not need.

        It returns whether each column layer gathers. Given that from an earlier load, it checks nothing.
        """
        layers = [layer for group in self._local_columns for layer in group]
        if gathers is not None:
            self.module.set_attn_implementation(IMPLEMENTATION)
            for layer, does_gather in zip(layers, gathers, strict=True):
                layer.gathers = does_gather
            return gathers
        probe = Probe(self._forward, self._config, self._shard, self.vocabulary.embedding.device)
        with as_config_error(self._fails):
            probe.check_logits(self.module, self.vocabulary.logits)
            probe.keep_outputs_local(self._local_columns)
        return [layer.gathers for layer in layers]

    def forward(self, token_ids: Tensor, attention: StepAttention) -> Tensor:
        every_token = attention.for_every_token()

        def attend(layer: int, *qkv: Tensor) -> Tensor:
            return every_token(layer, torch.cat(qkv, dim=1).flatten(1).contiguous())

        hidden = self._forward(token_ids, attention.inputs.positions, self._forward.on_own_heads(attend))
        return attention.output_rows(self._config.layers - 1, hidden)

    def capture_problem(self) -> str | None:
        """Why `forward` cannot run in a CUDA graph. Every rank must ask, since it runs the model."""
        embedding, results = self.vocabulary.embedding, list[Tensor]()

        def run(token_ids: Tensor, positions: Tensor) -> None:
            results.append(self._forward(token_ids, positions, skip_attention))

        try:
            problem = capture_problem(self.module, run, embedding.device)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # It has run without the check, so it can still run without graphs.
            problem = f"fails under the check for them ({one_line(error)})"
        if problem:
            return f"its code {problem}"
        # The runner makes the buffer for a graph's result like the embedding.
        fits = (results[0].shape[1], results[0].dtype) == (embedding.shape[1], embedding.dtype)
        return None if fits else "its hidden states differ from its embedding in width or dtype"

    def _build(self, folder: Path, context: LayerContext) -> PreTrainedModel:
        config, dtype, is_quantized = self._config, context.weights.dtype, type(context.quant) is not QuantMethod
        try:
            replaceable = replaceable_modules(folder, config, dtype)
            swap = Swap(model := build_on_meta(folder, config, dtype, "eager"), context, replaceable)
        except CannotSwapError as cause:
            if is_quantized:
                raise only_unquantized(config.architecture, str(cause)) from cause
            if self._shard.size > 1 and self._shard.rank == 0:
                log.warning("Every rank holds all the weights of %s, since %s.", config.name, cause)
            self.swap_problem = str(cause)
            return load_whole(folder, context)
        if is_quantized and (problem := swap.unquantizable()):
            raise only_unquantized(config.architecture, problem)
        swap.apply()
        self._local_columns = list(swap.local_columns.values())
        return model

    def _fails(self, cause: str) -> ConfigError:
        return unsupported_model(self._config.name, f"code that fails with vattn's attention and layers ({cause})")
