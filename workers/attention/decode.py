"""Split-KV attention on a GPU, for requests with one query each. `TorchSdpa` defines what it computes.

No load reaches past a request's last token, so no page has to be mapped for its sake.
"""

import contextlib
from collections.abc import Sequence

import numpy as np
import torch
import triton
from torch import Tensor

from vattn.workers.attention.backend import Scores
from vattn.workers.attention.decode_plan import DecodeGrid, DecodePlans, outlasts_prefill, plan_decode, plan_unsplit
from vattn.workers.attention.inputs import DecodeInputs
from vattn.workers.batch import SharedPrefix
from vattn.workers.kernels.capabilities import has_hopper_kernels
from vattn.workers.kernels.hopper import decode as hopper_decode
from vattn.workers.kernels.hopper import wide_attention
from vattn.workers.kernels.triton_ops.decode_attention import (
    LOG2_E,
    merge_kernel,
    shared_prefix_kernel,
    split_kv_kernel,
)
from vattn.workers.kernels.triton_ops.pdl import pdl_options
from vattn.workers.transfer import Ints

MAX_LATENT_HEADS = 32  # for one program, whose registers must hold their outputs
# Under a window of up to this many tokens, splitting a request costs more than it saves once there are this many.
MAX_UNSPLIT_WINDOW, MIN_UNSPLIT_REQUESTS = 128, 32


class SplitKvDecode:
    """It runs csrc/wide_decode.cu or csrc/decode.cu where one fits, and Triton kernels elsewhere.

    csrc/decode.cu leaves no room for the shared prefixes' kernel beside it, so Triton takes the steps that have those.
    """

    def __init__(
        self,
        heads: int,
        dtype: torch.dtype,
        keys: Tensor,
        num_sms: int,
        adjusts_scores: bool = False,
        rope_dim: int = 0,
    ) -> None:
        """`dtype` is the queries', and `keys` is the K of any layer that it will run for.

        Its calls may have `scores` only if it `adjusts_scores`. With latent attention, `rope_dim` is how many of a
        key's dimensions come before the value.
        """
        _, slot_tokens, self._kv_heads, self._key_dim = keys.shape
        dim, scale = self._key_dim - rope_dim, self._key_dim**-0.5 * LOG2_E.value
        if rope_dim:
            self._kv_heads = wide_attention.latent_parts(heads, MAX_LATENT_HEADS)
        gqa_ratio, dim_block = heads // self._kv_heads, max(triton.next_power_of_2(dim), 16)
        # K and V tiles of 16 KB each keep a program under 100 KB, which every supported GPU can give it.
        tile = min(max(16384 // (dim_block * max(keys.element_size(), 2)), 16), 64)
        fp8 = keys.element_size() == 1
        large_smem = keys.is_cuda and torch.cuda.get_device_capability(keys.device) in ((8, 0), (9, 0), (10, 0))
        queries = max(triton.next_power_of_2(gqa_ratio), 16)
        prefix_queries, prefix_stages = max(2 * tile if large_smem else tile, queries), 3 if large_smem else 2
        self._constants = (scale, slot_tokens, keys.stride(1), heads, gqa_ratio, dim, dim_block, fp8, rope_dim)
        self._options = {"BLOCK_N": tile, "BLOCK_M": queries, "num_warps": 4, "num_stages": 3}
        self._prefix_options = {"BLOCK_N": tile, "BLOCK_M": prefix_queries, "num_stages": prefix_stages}
        # With heads of 256, a program has only 64 queries. One warpgroup (4 warps) multiplies that many at once, so a
        # second would only repeat its work. With an FP8 cache, converting K and V needs the registers of both.
        self._prefix_options["num_warps"] = 4 if (dim_block, prefix_queries) == (256, 64) and not fp8 else 8
        if dim_block > 256:  # the outputs need the registers of more warps, and the stages must fit
            for options in self._options, self._prefix_options:
                options |= {"num_warps": 8, "num_stages": 3 if large_smem and dtype.itemsize == 2 else 1}
        self._dim_block, self._scale = dim_block, scale
        self._gqa_ratio, self._fp8 = gqa_ratio, fp8
        partitions, prefix_programs = (max(each * num_sms // self._kv_heads, 1) for each in (4 if fp8 else 2, 1))
        self._grid = self._triton_grid = DecodeGrid(partitions, tile, prefix_programs, prefix_queries // gqa_ratio)
        self._prefix_grid = self._triton_grid  # for the steps that have shared prefixes
        self._hopper: hopper_decode.DecodeAttention | None = None
        self._wide: wide_attention.WideDecode | None = None
        if has_hopper_kernels(keys.device) and not rope_dim and hopper_decode.supports(heads, dtype, keys):
            self._hopper = hopper_decode.DecodeAttention(heads, dtype, keys, scale, adjusts_scores)
            self._grid = DecodeGrid(max(num_sms // self._hopper.parts, 1), hopper_decode.TILE)
        elif (
            has_hopper_kernels(keys.device)
            and keys.element_size() == 2
            and gqa_ratio <= wide_attention.ROWS
            and wide_attention.supports(dim, rope_dim, adjusts_scores)
        ):
            self._wide = wide_attention.WideDecode(heads, keys)
            partitions = max(num_sms // self._wide.parts, 1)
            self._grid = self._prefix_grid = DecodeGrid(
                partitions, wide_attention.TILE, partitions, self._wide.prefix_requests
            )
        self._plans = DecodePlans()
        self._side_stream = torch.cuda.Stream(keys.device) if keys.is_cuda else None

    def plan(
        self,
        req_ids: Ints,
        lengths: Ints,
        prefixes: Sequence[SharedPrefix],
        padded_requests: int,
        window: int | None = None,
        first_row: int = 0,
        prefills: tuple[Ints, Ints] | None = None,
    ) -> DecodeInputs[Ints]:
        """`plan_decode`, for the kernels that will run.

        `prefills` has the query counts and the lengths of the step's prefills, if `HopperPrefill` runs them. If the two
        kernels can then overlap, the result has `reserve_sms`. Prefill must be given that, and be launched just before.
        """
        shared = not window and any(length >= self._prefix_grid.tile for length, _ in prefixes)
        grid, prefixes = (self._prefix_grid, prefixes) if shared else (self._grid, ())
        if self._hopper and window and window <= MAX_UNSPLIT_WINDOW and padded_requests >= MIN_UNSPLIT_REQUESTS:
            inputs = plan_unsplit(grid, req_ids, lengths, padded_requests, window, first_row)
        elif first_row or prefills:
            inputs = plan_decode(grid, req_ids, lengths, prefixes, padded_requests, window, first_row)
        else:
            inputs = self._plans(grid, req_ids, lengths, prefixes, padded_requests, window)
        if not prefills or not (self._wide or (self._hopper and not shared)):
            return inputs
        # Reserving SMs helps only while decode is bound by memory. With an FP8 cache, each SM is busy converting it.
        reserve = not self._fp8 and outlasts_prefill(lengths, *prefills, window, self._gqa_ratio)
        return inputs._replace(reserve_sms=np.array([reserve], int))

    def __call__(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        out: Tensor,
        inputs: DecodeInputs[Tensor],
        mixed: bool = False,
        scores: Scores | None = None,
    ) -> None:
        """q and out are [rows, heads, head_dim]. A `mixed` step has prefills, so it wrote more than the last tokens."""
        shared, merges = inputs.shared_prefixes is not None, inputs.merges
        grid, pdl = self._prefix_grid if shared else self._grid, pdl_options(q.device)
        partials = grid.max_partial_results(len(merges), shared)
        partial_out = q.new_empty(partials, *out.shape[1:], dtype=q.dtype if self._wide else torch.float32)
        partial_lse = q.new_empty(partial_out.shape[:2], dtype=torch.float32)
        waits = hopper_decode.Waits.ALL if mixed else hopper_decode.Waits.LAST_TOKENS
        waits = waits if inputs.reserve_sms is None else hopper_decode.Waits.NOTHING
        results, tables = (partial_out, partial_lse, out), (inputs.partition_starts, inputs.segments)
        if self._wide:
            self._wide(q, keys, values, results, *tables, waits, inputs.shared_prefixes)
        elif self._hopper and not shared:
            self._hopper(q, keys, values, results, *tables, waits, *(scores or Scores()))
        else:
            common = q, keys.data_ptr(), values.data_ptr(), partial_out, partial_lse
            pdl = self._run_triton(split_kv_kernel, self._options, common, out, inputs, scores)
        # How many partial results the merge reads at a time. The fewer the requests, the more each of them has.
        block = 64 if grid.partitions > 16 * len(merges) and not shared else 8
        if len(merges) == grid.partitions and not (shared or mixed):  # there are more requests than partitions
            block = 2
        if len(merges):
            self._merge(partial_out, partial_lse, out, merges, block, pdl, scores)

    def _merge(
        self,
        partial_out: Tensor,
        partial_lse: Tensor,
        out: Tensor,
        merges: Tensor,
        block: int,
        pdl: dict[str, bool],
        scores: Scores | None,
    ) -> None:
        sinks = scores.sinks if scores else None
        # A program's partial results must fit its registers.
        block_dim = min(self._dim_block, 128 if block > 8 else 256)
        merge_kernel[(out.shape[1], len(merges), self._dim_block // block_dim)](
            partial_out,
            partial_lse,
            out,
            sinks,
            merges,
            *out.shape[1:],
            block_dim,
            block,
            num_warps=max(block // 16, 1),
            **pdl,
        )

    def _run_triton(
        self,
        kernel: triton.JITFunction,
        options: dict[str, int],
        common: tuple[object, ...],
        out: Tensor,
        inputs: DecodeInputs[Tensor],
        scores: Scores | None,
    ) -> dict[str, bool]:
        """`kernel` takes the tokens that are not shared. Returns the next kernel's PDL options."""
        shared, pdl = inputs.shared_prefixes, pdl_options(out.device)
        softcap, sinks = scores or Scores()
        constants = *self._constants, (softcap or 0) * self._key_dim**0.5
        # The two kernels overlap, since one is bound by arithmetic and the other by memory.
        side_stream = self._side_stream if shared else None
        if side_stream:
            options = {"maxnreg": 128} | options  # with more registers, the two would not fit an SM together
            side_stream.wait_stream(torch.cuda.current_stream())
            pdl = {"USE_PDL": False}
        if shared:
            shared_prefix_kernel[(self._kv_heads, len(shared.segments))](
                *common, shared.segments, shared.members, *constants, **self._prefix_options
            )
        with torch.cuda.stream(side_stream) if side_stream else contextlib.nullcontext():
            kernel[(self._kv_heads, len(inputs.partition_starts) - 1)](
                *common, out, sinks, inputs.partition_starts, inputs.segments, *constants, **options, **pdl
            )
        if side_stream:
            torch.cuda.current_stream().wait_stream(side_stream)
        return pdl
