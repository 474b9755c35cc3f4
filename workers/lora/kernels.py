"""`operands.add_lora` and `operands.gated_with_lora` on a GPU. A tile's tokens share an adapter, so it is a matmul.

After the base matmul, one kernel *shrinks* x to the adapter's rank with A, and one *expands* that with B. In a decode
step their time goes to waiting for loads, so each program makes all of its loads at once, and as early as it may.

The adapters and the tables of `LoraOperands` are written before the forward pass, and never by a kernel that lets the
next one start early. So they are read before `pdl_wait`, and everything else is read and written after it. A program
without work waits too, because the next kernel takes the end of this one for the end of all before it.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from vattn.workers.kernels.triton_ops.activation import activated
from vattn.workers.kernels.triton_ops.cache_pointer import cache_pointer
from vattn.workers.kernels.triton_ops.pdl import pdl_launch_dependents, pdl_options, pdl_wait
from vattn.workers.lora.operands import TILE_TOKENS, Activation, LoraOperands, max_tiles

TILE, BLOCK_RANK = tl.constexpr(TILE_TOKENS), tl.constexpr(16)
BLOCK_INPUTS = {2: 512, 4: 64}  # by the bytes of an element
# A step of up to this many tokens has few tiles. To keep the GPU busy, several programs then share a tile's inputs.
MAX_FEW_TOKENS, MAX_SPLITS = 512, 32
# Most of the tiles that such a step could have do not exist. So its grids have only about as many programs as a GPU
# runs at once, and a program loops if there are more tiles.
MAX_SHRINK_PROGRAMS = 512
MAX_GRID_ROWS = 65535  # CUDA's limit
SECTOR_BYTES, PREFETCHED_SECTORS = tl.constexpr(32), tl.constexpr(512)  # of the L2 cache, and for each program


class ExpandConfig(NamedTuple):
    block_outputs: int
    max_programs: int
    max_registers: int | None  # for a thread


PLAIN, GATED = ExpandConfig(128, 1024, None), ExpandConfig(256, 512, 128)  # An SM holds eight programs, or four.


@triton.jit
def _read_tokens(tile: tl.tensor, exists: tl.tensor, tiles: tl.tensor, indices: tl.tensor) -> tl.tensor:
    return tl.load(tiles + (1 + tile) * (1 + TILE) + 1 + indices, exists, -1)


@triton.jit
def _read_tile(
    tile: tl.tensor, exists: tl.tensor, tiles: tl.tensor, places: tl.tensor, memory: tl.tensor, slot_stride: int
) -> tuple[tl.tensor, ...]:
    """The tile's tokens as [TILE, 1], and its adapter's weights, rank and `next_a_elements` in this layer."""
    slot = tl.load(tiles + (1 + tile) * (1 + TILE), exists, -1)
    tokens = _read_tokens(tile, exists, tiles, tl.arange(0, TILE)[:, None])
    place, has_adapter = places + 3 * slot, slot >= 0
    start = tl.multiple_of(tl.load(place, has_adapter, 0), 16)
    weights = memory + slot.to(tl.int64) * slot_stride + start
    return tokens, weights, tl.load(place + 1, has_adapter, 0), tl.load(place + 2, has_adapter, 0)


@triton.jit(do_not_specialize=["modules"], do_not_specialize_on_alignment=["places"])
def lora_shrink_kernel(
    x: tl.tensor,
    shrunk: tl.tensor,  # [tokens, modules, rank_blocks, splits, BLOCK_RANK]
    memory_address: tl.int64,
    places: tl.tensor,
    tiles: tl.tensor,
    slot_stride: int,
    x_stride: int,
    inputs: int,
    modules: int,
    RANK_BLOCKS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(USE_PDL)
    module, split, splits = tl.program_id(0) % modules, tl.program_id(0) // modules, tl.num_programs(0) // modules
    memory, count = cache_pointer(memory_address, x, 8, False), tl.load(tiles)
    for tile in range(tl.program_id(1), count, tl.num_programs(1)):
        tokens, weights, rank, _ = _read_tile(tile, tile < count, tiles, places, memory, slot_stride)
        is_token, rows = tokens >= 0, x + tokens.to(tl.int64) * x_stride
        for block in range(tl.cdiv(rank, BLOCK_RANK)):
            ranks = block * BLOCK_RANK + tl.arange(0, BLOCK_RANK)[None, :]
            total = tl.zeros((TILE, BLOCK_RANK), tl.float32)
            for step in range(split, tl.cdiv(inputs, BLOCK_INPUTS), splits):
                columns = step * BLOCK_INPUTS + tl.arange(0, BLOCK_INPUTS)
                offsets = (module * rank + ranks) * inputs + columns[:, None]
                a = tl.load(weights + offsets, (ranks < rank) & (columns[:, None] < inputs), 0)
                pdl_wait(USE_PDL)
                values = tl.load(rows + columns[None, :], is_token & (columns[None, :] < inputs), 0)
                total = tl.dot(values, a, total, input_precision="ieee")
            pdl_wait(USE_PDL)  # in case this layer has no inputs on this GPU
            sums = ((tokens * modules + module) * RANK_BLOCKS + block) * splits + split
            tl.store(shrunk + sums * BLOCK_RANK + tl.arange(0, BLOCK_RANK)[None, :], total, is_token)
    pdl_wait(USE_PDL)


@triton.jit
def _load_b(b: tl.tensor, is_column: tl.tensor, block: tl.tensor, rank: tl.tensor, outputs: int) -> tl.tensor:
    """[BLOCK_RANK, columns], where `b` points at those columns of the first rank."""
    ranks = block * BLOCK_RANK + tl.arange(0, BLOCK_RANK)[:, None]
    return tl.load(b + ranks * outputs, (ranks < rank) & is_column, 0)


@triton.jit
def _load_shrunk(rows: tl.tensor, mask: tl.tensor, block: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    """[TILE, BLOCK_RANK]: the sum over the splits. `block` counts through all of a token's modules.

    `rows` and `mask` have an element for each of the result's. It is one load, because Triton would pass each of
    several through shared memory before it starts the next. With two adjacent elements a thread, no sum spans threads.
    """
    splits = tl.arange(0, triton.next_power_of_2(SPLITS))[:, None]
    ranks = tl.max_contiguous(tl.multiple_of(tl.arange(0, TILE * BLOCK_RANK) % BLOCK_RANK, 2), 2)
    first = rows + block * SPLITS * BLOCK_RANK + ranks[None, :]
    parts = tl.load(first + splits * BLOCK_RANK, mask & (splits < SPLITS), 0)
    return tl.reshape(tl.sum(parts, 0), (TILE, BLOCK_RANK))


@triton.jit
def _add_blocks(
    total: tl.tensor,
    first: tl.constexpr,
    rows: tl.tensor,
    mask: tl.tensor,
    module_block: tl.tensor,
    b: tl.tensor,
    is_column: tl.tensor,
    rank: tl.tensor,
    outputs: int,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """Adds one module's shrunk values times B, for the blocks of ranks from `first` on."""
    for block in range(first, tl.cdiv(rank, BLOCK_RANK)):
        weights = _load_b(b, is_column, block, rank, outputs)
        values = _load_shrunk(rows, mask, module_block + block, SPLITS)
        total = tl.dot(values.to(weights.dtype), weights, total, input_precision="ieee")
    return total


@triton.jit
def _prefetch(first: tl.tensor, elements: tl.tensor) -> None:
    """The programs of a tile together bring these elements into L2. The compiler keeps a volatile load."""
    sectors = tl.program_id(0) * PREFETCHED_SECTORS + tl.arange(0, PREFETCHED_SECTORS)
    offsets = sectors * (8 * SECTOR_BYTES // first.dtype.element_ty.primitive_bitwidth)
    tl.load(first + offsets, offsets < elements, volatile=True)


@triton.jit(do_not_specialize=["modules", "total_rows"], do_not_specialize_on_alignment=["places"])
def lora_expand_kernel(
    base: tl.tensor,  # [total_rows, outputs]
    out: tl.tensor,  # `base` itself, or with an activation [total_rows, outputs / 2]
    x: tl.tensor,  # only for its dtype, which is the adapters'
    shrunk: tl.tensor,
    memory_address: tl.int64,
    places: tl.tensor,
    tiles: tl.tensor,
    module_of_column: tl.tensor,
    slot_stride: int,
    base_stride: int,
    total_rows: int,
    inputs: int,
    width: int,  # of `out`
    modules: int,
    RANK_BLOCKS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    ONE_MODULE: tl.constexpr,  # whether a block's columns all belong to one module, as they do in most models
    ACTIVATION: tl.constexpr,  # If it is set, a program has a block of the gate and the same block of up.
    PREFETCH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(USE_PDL)
    HALVES: tl.constexpr = 1 if ACTIVATION is None else 2
    first_column, outputs = tl.program_id(0) * BLOCK_OUTPUTS, HALVES * width
    columns = first_column + tl.arange(0, BLOCK_OUTPUTS)[None, :]
    memory, count, is_column = cache_pointer(memory_address, x, 8, False), tl.load(tiles), columns < width
    owners = ()  # type: tuple[tl.tensor, ...]
    for half in tl.static_range(HALVES):
        owned = first_column if ONE_MODULE else tl.minimum(columns, width - 1)
        owners += (tl.load(module_of_column + half * width + owned),)
    end = count
    if HALVES == 2:  # The rows that pad a graph's batch are in no tile, and they need the activation too.
        step_tokens = tl.load(tiles + 1)
        end += tl.cdiv(total_rows - step_tokens, TILE)
    for tile in range(tl.program_id(1), end, tl.num_programs(1)):
        tokens, weights, rank, next_a_elements = _read_tile(tile, tile < count, tiles, places, memory, slot_stride)
        # Each element of the shrunk values, [TILE, BLOCK_RANK] in one row, has its token here.
        cells = _read_tokens(tile, tile < count, tiles, tl.arange(0, TILE * BLOCK_RANK)[None, :] // BLOCK_RANK)
        if HALVES == 2:
            padding = step_tokens + (tile - count) * TILE + tl.arange(0, TILE)[:, None]
            tokens = tl.where((tile >= count) & (padding < total_rows), padding, tokens)
        if (rank > 0) | (HALVES == 2):
            b, first_bs = weights + modules * rank * inputs, ()  # type: tl.tensor, tuple[tl.tensor, ...]
            if ONE_MODULE:
                for half in tl.static_range(HALVES):
                    first_bs += (_load_b(b + half * width + columns, is_column, 0, rank, outputs),)
            if PREFETCH:
                _prefetch(b + rank * outputs, next_a_elements)
            pdl_wait(USE_PDL)

            mask, is_adapted = (tokens >= 0) & is_column, (cells >= 0) & (rank > 0)
            rows = shrunk + cells * modules * (RANK_BLOCKS * SPLITS * BLOCK_RANK)
            offsets = tokens.to(tl.int64) * base_stride + columns
            # Both halves are loaded before either is used, so that the loads overlap.
            products, first_values = (), ()  # type: tuple[tl.tensor, ...], tuple[tl.tensor, ...]
            for half in tl.static_range(HALVES):
                products += (tl.load(base + offsets + half * width, mask, 0),)
                if ONE_MODULE:
                    first_values += (_load_shrunk(rows, is_adapted, owners[half] * RANK_BLOCKS, SPLITS),)

            sums = ()  # type: tuple[tl.tensor, ...]
            for half in tl.static_range(HALVES):
                own_b, owner, total = b + half * width + columns, owners[half], products[half].to(tl.float32)
                if ONE_MODULE:
                    values, block = first_values[half].to(x.dtype.element_ty), owner * RANK_BLOCKS
                    total = tl.dot(values, first_bs[half], total, input_precision="ieee")
                    total = _add_blocks(total, 1, rows, is_adapted, block, own_b, is_column, rank, outputs, SPLITS)
                else:
                    for module in range(tl.min(owner), tl.max(owner) + 1):
                        block = module * RANK_BLOCKS
                        own = _add_blocks(total, 0, rows, is_adapted, block, own_b, is_column, rank, outputs, SPLITS)
                        total = tl.where(owner == module, own, total)
                sums += (total,)
            if HALVES == 2:
                tl.store(out + tokens.to(tl.int64) * width + columns, activated(sums[0], sums[1], ACTIVATION, 0), mask)
            else:
                tl.store(out + offsets, sums[0], mask)
    pdl_wait(USE_PDL)


def add_lora(out: Tensor, x: Tensor, lora: LoraOperands) -> None:
    _launch(out, out, x, lora, None)


def gated_with_lora(gate_up: Tensor, x: Tensor, lora: LoraOperands, activation: Activation) -> Tensor:
    out = gate_up.new_empty(len(x), gate_up.shape[1] // 2)
    _launch(gate_up, out, x, lora, activation)
    return out


def _launch(base: Tensor, out: Tensor, x: Tensor, lora: LoraOperands, activation: Activation | None) -> None:
    (tokens, inputs), width, modules = x.shape, out.shape[1], lora.modules
    is_few, block_inputs = tokens <= MAX_FEW_TOKENS, BLOCK_INPUTS[x.element_size()]
    splits = max(min(-(-inputs // block_inputs), MAX_SPLITS if is_few else 1), 1)
    fits_gated = x.element_size() == 2 and width % 16 == 0  # or its blocks would spill registers
    block_outputs, max_expand_programs, max_registers = GATED if activation and fits_gated else PLAIN
    alignment = math.gcd(lora.module_alignment, width)
    rank_blocks, tiles = -(-lora.max_rank // BLOCK_RANK.value), max_tiles(tokens, len(lora.memory))

    def grid(programs_of_tile: int, max_programs: int) -> tuple[int, int]:
        max_rows = max(max_programs // max(programs_of_tile, 1), 1) if is_few else MAX_GRID_ROWS
        return programs_of_tile, min(tiles, max_rows)

    shrunk = x.new_empty(tokens, modules, rank_blocks, splits, BLOCK_RANK.value, dtype=torch.float32)
    adapters, slot_stride = (lora.memory.data_ptr(), lora.places, lora.tiles), lora.memory.stride(0)
    options = {"RANK_BLOCKS": rank_blocks, "num_stages": 1, **pdl_options(x.device)}  # a pipeline would move loads
    lora_shrink_kernel[grid(modules * splits, MAX_SHRINK_PROGRAMS)](
        x, shrunk, *adapters, slot_stride, x.stride(0), inputs, modules, BLOCK_INPUTS=block_inputs, **options
    )
    lora_expand_kernel[grid(-(-width // block_outputs), max_expand_programs)](
        base,
        out,
        x,
        shrunk,
        *adapters,
        lora.module_of_column,
        slot_stride,
        base.stride(0),
        tokens,
        inputs,
        width,
        modules,
        SPLITS=splits,
        BLOCK_OUTPUTS=block_outputs,
        ONE_MODULE=modules == 1 or alignment == width or alignment % block_outputs == 0,
        ACTIVATION=activation,
        PREFETCH=is_few,
        maxnreg=max_registers,
        **options,
    )
