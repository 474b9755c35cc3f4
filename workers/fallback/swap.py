"""Replaces a model's linear layers, RMS norms, experts, embedding and head by ours, wherever ours compute the same."""

import re
from collections import defaultdict
from dataclasses import replace

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from vattn.workers.checkpoint.parameter import Parameter, Source, Stacked
from vattn.workers.fallback.building import compute_buffers
from vattn.workers.fallback.errors import CannotSwapError
from vattn.workers.fallback.layers import ColumnLinear, Embedding, Experts, Head, Norm, OurLayer, RowLinear
from vattn.workers.fallback.matching import as_expert_mlp, as_rms_norm, is_experts
from vattn.workers.fallback.names import StoredNames
from vattn.workers.fallback.tensors import declare_remaining
from vattn.workers.layers.context import LayerContext
from vattn.workers.layers.linear import Split
from vattn.workers.layers.vocabulary import Vocabulary
from vattn.workers.spec.weights.names import standard_name

ROUTER = re.compile(r"\.(router|gate|shared_expert_gate)(\.|$)")  # as in the families, these are never quantised
# The styles in a `base_model_tp_plan`. After one of the first kind, the model's code can work on a rank's part alone.
LOCAL_COLUMNS = ("colwise", "unit_colwise")
COLUMNS = (*LOCAL_COLUMNS, "colwise_gather_output", "colwise_rep", "packed_colwise")
ROWS = ("rowwise", "rowwise_split_input", "rowwise_rep")


class Swap:
    """Every weight of the model is declared in the context's `Weights`, whether its module is replaced or not."""

    def __init__(self, model: PreTrainedModel, context: LayerContext, replaceable: set[str]) -> None:
        """`model` is on the meta device. `replaceable` is what its trial found."""
        self._model, self._context = model, context
        self._names = StoredNames(model, context.weights.checkpoint)
        for name, tensor in model.state_dict().items():
            if not tensor.is_floating_point():
                raise CannotSwapError(f"its tensor {name} holds no floating-point numbers")
        self._replaceable = {
            name: module
            for name, module in model.named_modules()
            if name in replaceable and all(each.dtype == context.weights.dtype for each in module.parameters())
        }
        # The layers that the plan lets keep their outputs on their rank, by the class of the module that has them.
        self.local_columns = defaultdict[type, list[ColumnLinear]](list)

    def unquantizable(self) -> str | None:
        """Why a large part of the weights would stay unquantised, if it would."""
        for name, module in self._model.named_modules():
            if isinstance(module, Conv1D):
                return f"its linear layers, such as {name}, are Conv1D modules"
            has_experts = "expert" in name and any(each.dim() > 1 for each in module.parameters(recurse=False))
            if (is_experts(module) or (has_experts and type(module) is not nn.Linear)) and not self._fuses(name):
                return f"vattn has no kernel for its experts, {type(module).__name__}"
        return None

    def apply(self) -> None:
        model = self._model
        compute_buffers(model)
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        ours = {
            module: layer
            for name, module in self._replaceable.items()
            if module not in ends and (layer := self._our_layer(name, module))
        }
        has_vocabulary = self._is_vocabulary(*ends)
        places = list(model.named_modules(remove_duplicate=False))
        for name, module in places:
            if module in ours or (has_vocabulary and module in ends):
                model.set_submodule(name, ours.get(module, nn.Identity()))
        declare_remaining(model, self._context, self._names)
        # It comes last, since the ranks' parts of it differ in size, and with them the random numbers that they draw.
        if has_vocabulary:
            vocabulary = self._vocabulary(*ends)
            for name, module in places:
                if module in ends:
                    model.set_submodule(name, (Embedding if module is ends[0] else Head)(vocabulary))
        aliases = self._context.weights.aliases  # A trainer has the names of the model's own modules.
        for name, stored in self._names.single.items():
            aliases.setdefault(standard_name(name), aliases.get(stored, stored))

    def _our_layer(self, name: str, module: nn.Module) -> OurLayer | None:
        if self._fuses(name):
            return self._experts(name, module)
        if not (stored := self._names.layer_of(name, dict(module.named_parameters(recurse=False)))):
            return None
        if type(module) is nn.Linear:
            return None if ROUTER.search(name) else self._linear(name, stored, module)
        settings = as_rms_norm(module)
        return Norm(self._context, stored, len(module.get_parameter("weight")), settings) if settings else None

    def _linear(self, name: str, stored: str, linear: nn.Linear) -> OurLayer:
        context, config, shard = self._context, self._context.config, self._context.shard
        inputs, outputs, bias = linear.in_features, linear.out_features, linear.bias is not None
        style = self._model.tp_plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name)) if shard.size > 1 else None
        if style in ROWS and inputs % shard.size == 0:
            return RowLinear(context, stored, Split(inputs, shard.part(inputs)), outputs, bias)
        cuts_a_head = outputs == config.kv_heads * config.head_dim and config.kv_heads % shard.size
        if style not in COLUMNS or outputs % shard.size or cuts_a_head:
            return ColumnLinear(context, stored, inputs, Split(outputs, range(outputs)), bias)
        layer = ColumnLinear(context, stored, inputs, Split(outputs, shard.part(outputs)), bias)
        if style in LOCAL_COLUMNS:
            self.local_columns[type(self._model.get_submodule(name.rpartition(".")[0]))].append(layer)
        return layer

    def _fuses(self, name: str) -> bool:
        """Whether this module is experts that our kernels can run."""
        module, by_expert = self._replaceable.get(name), self._names.by_expert
        if module is None or not as_expert_mlp(module):
            return False
        gate_up, down = (len(by_expert.get(f"{name}.{each}", ())) for each in ("gate_up_proj", "down_proj"))
        return gate_up == down == 0 or (not module.is_transposed and gate_up <= 2 and down <= 1)

    def _experts(self, name: str, module: nn.Module) -> Experts:
        mlp, transposed = as_expert_mlp(module), bool(module.is_transposed)
        assert mlp
        down = module.get_parameter("down_proj")
        count, hidden, size = (down.mT if transposed else down).shape
        part = self._context.shard.part(size)
        halves = part, range(size + part.start, size + part.stop)
        places = [Stacked(expert, count, transposed) for expert in range(count)]
        gate_up = [Source(f"{name}.gate_up_proj", (2 * size, hidden), r, stacked=at) for at in places for r in halves]
        downs = [Source(f"{name}.down_proj", (hidden, size), part, dim=1, stacked=at) for at in places]
        first, second = (Parameter([*map(self._as_stored, each)], experts=count) for each in (gate_up, downs))
        return Experts(self._context, first, second, mlp)

    def _as_stored(self, source: Source) -> Source:
        """`source` is a part of one expert's matrix in the model's own stack of them."""
        assert source.stacked
        if not (matrices := self._names.by_expert.get(source.name)):
            return replace(source, name=self._names.tensor_of(source.name))
        rows = source.shape[0] // len(matrices)
        matrix, start = (0, source.part.start) if source.dim else divmod(source.part.start, rows)
        part = range(start, start + len(source.part))
        return Source(matrices[matrix][source.stacked.expert], (rows, source.shape[1]), part, source.dim)

    def _is_vocabulary(self, embedding: nn.Module, head: nn.Module) -> bool:
        """Whether these are a plain table and a plain matrix. A subclass may scale its result."""
        shape = self._context.config.vocab_size, self._context.config.hidden_size
        return (
            type(embedding) is nn.Embedding
            and type(head) is nn.Linear
            and {embedding, head} <= set(self._replaceable.values())
            and embedding.weight.shape == head.weight.shape == shape
            and embedding.max_norm is None
            and head.bias is None
        )

    def _vocabulary(self, embedding: nn.Module, head: nn.Module) -> Vocabulary:
        context, names = self._context, {module: f"{name}.weight" for name, module in self._replaceable.items()}
        stored = [self._names.single.get(names[each], names[each]) for each in (embedding, head)]
        if context.config.pooling and context.weights.checkpoint:  # Such a model never uses its head.
            context.weights.checkpoint.excuse(stored[1])
        config = replace(context.config, tied_embeddings=embedding.weight is head.weight)
        return Vocabulary(replace(context, config=config), *stored)
