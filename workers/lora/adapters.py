"""The adapters that a worker holds, and which of them each token of a step uses. The driver says where each goes."""

import functools

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from vattn.protos.worker_pb2 import AdapterLoad, Step
from vattn.workers.batch import Batch
from vattn.workers.checkpoint.parameter import Parameter
from vattn.workers.checkpoint.weights import Weights
from vattn.workers.layers.quant.matmul import Matmul
from vattn.workers.lora.linear import LoraMatmul
from vattn.workers.lora.operands import TILE_TOKENS, LoraOperands, max_tiles, tiles_of
from vattn.workers.spec.weights.lora import LinearShape
from vattn.workers.spec.worker_config import WorkerConfig
from vattn.workers.transfer import pack, upload


class Adapters:
    """It outlives the model, so that its tables keep their addresses for the CUDA graphs across a sleep."""

    def __init__(self, config: WorkerConfig, side_memory: Tensor, req_ids: int) -> None:
        self._memory, self._max_rank = side_memory.view(getattr(torch, config.dtype)), config.max_lora_rank
        self._slots = np.full(req_ids, -1)  # by reqId
        self._tiled_slots = b""  # each token's slot, as `_tiles` has them; decode steps seldom change it
        self._max_tokens = config.max_num_batched_tokens
        self.linears: list[LoraMatmul] = []  # empty them when the model is dropped
        self.in_step = False  # whether any token of the step that is being launched has an adapter

    @property
    def shapes(self) -> tuple[LinearShape, ...]:
        return tuple(linear.shape for linear in self.linears)

    def adapt(self, base: Matmul, weight: Parameter, weights: Weights) -> Matmul:
        """Each linear layer is passed to this while the model is built."""
        linear = LoraMatmul(base, weight, weights)
        linear.step_operands = functools.partial(self._operands, len(self.linears))
        self.linears.append(linear)
        return linear

    def start_warm_up(self) -> None:
        """The steps that follow launch the LoRA kernels, with no token for them to work on."""
        self._tiles.zero_()
        self._tiled_slots, self.in_step = b"", True

    def start_step(self, step: Step, batch: Batch) -> None:
        """Call it once the step's pages are mapped."""
        if step.HasField("adapter_load"):
            self._load(step.adapter_load)
        for admission in step.admitted:
            self._slots[admission.req_id] = admission.adapter_slot if admission.HasField("adapter_slot") else -1
        slots = self._slots[batch.req_ids]
        self.in_step = bool((slots >= 0).any())
        if self.in_step and (slots := slots.repeat(batch.counts)).tobytes() != self._tiled_slots:
            tiles, self._tiled_slots = tiles_of(slots), slots.tobytes()
            packed = pack([tiles], self._memory.device)[: tiles.size].view(tiles.shape)
            self._tiles[: len(tiles)].copy_(packed, non_blocking=True)

    @functools.cached_property
    def _tiles(self) -> Tensor:
        rows = 1 + max_tiles(self._max_tokens, len(self._memory))
        return torch.zeros(rows, 1 + TILE_TOKENS, dtype=torch.int32, device=self._memory.device)

    @functools.cached_property
    def _places(self) -> Tensor:
        return torch.zeros(len(self.linears), len(self._memory), 3, dtype=torch.int32, device=self._memory.device)

    def _operands(self, index: int) -> LoraOperands | None:
        if not self.in_step:
            return None
        linear = self.linears[index]
        tables = self._places[index], linear.module_of_column, self._tiles
        return LoraOperands(self._memory, *tables, len(linear.shape.modules), self._max_rank, linear.module_alignment)

    def _load(self, message: AdapterLoad) -> None:
        tensors, device = safetensors.torch.load(message.tensors), self._memory.device
        by_module = {name.removesuffix(".A"): len(tensor) for name, tensor in tensors.items() if name.endswith(".A")}
        ranks = [shape.rank_in(by_module) for shape in self.shapes]
        starts = np.cumsum([0, *map(LinearShape.elements, self.shapes, ranks)])
        packed = torch.zeros(starts[-1], dtype=self._memory.dtype)
        for linear, rank, start in zip(self.linears, ranks, starts, strict=False):
            if rank:
                linear.pack(tensors, rank, packed[start:])
        self._memory[message.slot, : len(packed)].copy_(packed)
        a_elements = [len(shape.modules) * rank * shape.inputs for shape, rank in zip(self.shapes, ranks, strict=True)]
        places = np.stack([starts[:-1], ranks, [*a_elements, 0][1:]], 1)
        self._places[:, message.slot] = upload(device, places)[0]
        self._tiled_slots = b""  # The tiles are copied again, and no kernel starts early across a copy.
