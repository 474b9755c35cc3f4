"""`operands.add_lora` on a GPU, in two kernels. A tile's tokens share an adapter, so each is a small matmul."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.triton_ops.cache_pointer import cache_pointer
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_and_wait, pdl_options
from vattn.workers.lora.operands import TILE_TOKENS, LoraOperands, max_tiles

BLOCK_RANK, BLOCK_INPUTS, BLOCK_OUTPUTS = 16, 128, 128
# A step of few tokens has few tiles. To keep the GPU busy, several programs then share a tile's inputs.
MAX_SPLIT_TOKENS, SPLITS = 256, 8


@triton.jit
def lora_tile(tiles: tl.tensor, places: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's tokens, and its adapter's slot, start and rank. The rank is 0 if it has nothing to do."""
    row = tiles + (1 + tl.program_id(0)) * (1 + TILE)
    in_step = tl.program_id(0) < tl.load(tiles)
    slot = tl.load(row, in_step, 0)
    tokens = tl.load(row + 1 + tl.arange(0, TILE), in_step, -1).to(tl.int64)
    return tokens, slot.to(tl.int64), tl.load(places + 2 * slot), tl.load(places + 2 * slot + 1, in_step, 0)


@triton.jit(do_not_specialize=["split_stride"])
def lora_shrink_kernel(
    x: tl.tensor,
    shrunk: tl.tensor,
    memory_address: tl.int64,
    places: tl.tensor,
    tiles: tl.tensor,
    x_stride: int,
    split_stride: int,
    slot_stride: int,
    inputs: int,
    modules: int,
    max_rank: int,
    TILE: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    tokens, slot, start, rank = lora_tile(tiles, places, TILE)
    module, split, is_token = tl.program_id(1), tl.program_id(2), tokens[:, None] >= 0
    memory = cache_pointer(memory_address, x, 8, False)
    a = memory + slot * slot_stride + tl.multiple_of(start, 16) + module * rank * inputs
    out = shrunk + split * split_stride + (tokens[:, None] * modules + module) * max_rank
    for first_rank in range(0, rank, BLOCK_RANK):
        ranks = first_rank + tl.arange(0, BLOCK_RANK)[None, :]
        total = tl.zeros((TILE, BLOCK_RANK), tl.float32)
        for first in range(split * BLOCK_INPUTS, inputs, SPLITS * BLOCK_INPUTS):
            columns = first + tl.arange(0, BLOCK_INPUTS)
            values = tl.load(
                x + tokens[:, None] * x_stride + columns[None, :], is_token & (columns[None, :] < inputs), 0
            )
            weights = tl.load(a + ranks * inputs + columns[:, None], (ranks < rank) & (columns[:, None] < inputs), 0)
            total = tl.dot(values, weights, total, input_precision="ieee")
        tl.store(out + ranks, total, is_token & (ranks < rank))


@triton.jit(do_not_specialize=["split_stride"])
def lora_expand_kernel(
    out: tl.tensor,
    shrunk: tl.tensor,
    memory_address: tl.int64,
    places: tl.tensor,
    tiles: tl.tensor,
    module_of_column: tl.tensor,
    out_stride: int,
    split_stride: int,
    slot_stride: int,
    inputs: int,
    outputs: int,
    modules: int,
    max_rank: int,
    TILE: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_and_wait(USE_PDL)
    tokens, slot, start, rank = lora_tile(tiles, places, TILE)
    if rank > 0:
        columns = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
        is_token, is_column = tokens[:, None] >= 0, columns < outputs
        owners = tl.load(module_of_column + tl.minimum(columns, outputs - 1))
        memory = cache_pointer(memory_address, out, 8, False)
        b = memory + slot * slot_stride + tl.multiple_of(start, 16) + modules * rank * inputs + columns[None, :]
        total = tl.zeros((TILE, BLOCK_OUTPUTS), tl.float32)
        for module in range(tl.min(owners), tl.max(owners) + 1):  # nearly always one
            for first_rank in range(0, rank, BLOCK_RANK):
                ranks = first_rank + tl.arange(0, BLOCK_RANK)
                partial = shrunk + (tokens[:, None] * modules + module) * max_rank + ranks[None, :]
                values = tl.zeros((TILE, BLOCK_RANK), tl.float32)
                for split in tl.static_range(SPLITS):
                    values += tl.load(partial + split * split_stride, is_token & (ranks[None, :] < rank), 0)
                weights = tl.load(b + ranks[:, None] * outputs, (ranks[:, None] < rank) & is_column[None, :], 0)
                weights = tl.where(owners[None, :] == module, weights, tl.zeros_like(weights))
                total = tl.dot(values.to(weights.dtype), weights, total, input_precision="ieee")
        target, mask = out + tokens[:, None] * out_stride + columns[None, :], is_token & is_column[None, :]
        tl.store(target, tl.load(target, mask) + total, mask)


def add_lora(out: Tensor, x: Tensor, lora: LoraOperands) -> None:
    (tokens, inputs), outputs = x.shape, out.shape[1]
    tiles, splits = max_tiles(tokens, len(lora.memory)), SPLITS if tokens <= MAX_SPLIT_TOKENS else 1
    shrunk = x.new_empty(splits, tokens, lora.modules, lora.max_rank, dtype=torch.float32)
    adapters, strides = (lora.memory.data_ptr(), lora.places, lora.tiles), (shrunk.stride(0), lora.memory.stride(0))
    sizes, options = (lora.modules, lora.max_rank, TILE_TOKENS, splits, BLOCK_RANK), pdl_options(x.device)
    lora_shrink_kernel[tiles, lora.modules, splits](
        x, shrunk, *adapters, x.stride(0), *strides, inputs, *sizes, BLOCK_INPUTS, **options
    )
    lora_expand_kernel[tiles, triton.cdiv(outputs, BLOCK_OUTPUTS)](
        out,
        shrunk,
        *adapters,
        lora.module_of_column,
        out.stride(0),
        *strides,
        inputs,
        outputs,
        *sizes,
        BLOCK_OUTPUTS,
        **options,
    )
