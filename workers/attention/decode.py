"""Split-KV attention for requests with one query each, in Triton. `TorchSdpa` defines what it computes.

No load reaches past a request's last token, so nothing has to be mapped for its sake.
"""

import contextlib
from collections.abc import Sequence

import numpy as np
import torch
import triton
from torch import Tensor

from vattn.workers.attention.decode_plan import DecodeShape, outlasts_prefill, plan_decode
from vattn.workers.kernels.capabilities import is_hopper
from vattn.workers.kernels.triton_ops.decode_attention import merge_kernel, shared_prefix_kernel, split_kv_kernel
from vattn.workers.kernels.triton_ops.pdl import pdl_options
from vattn.workers.transfer import Ints

LOG2_E = 1.4426950408889634


class SplitKvDecode:
    def __init__(self, heads: int, dtype: torch.dtype, keys: Tensor, processors: int) -> None:
        """`dtype` is the queries', `keys` any layer's K, and `processors` the number of the GPU's multiprocessors."""
        _, slot_tokens, self._kv_heads, dim = keys.shape
        group, dim_block = heads // self._kv_heads, max(triton.next_power_of_2(dim), 16)
        # K and V tiles of 16 KB each keep a program under 100 KB, which every supported GPU can give it.
        tile = min(max(16384 // (dim_block * max(keys.element_size(), 2)), 16), 64)
        fp8 = keys.element_size() == 1
        roomy = keys.is_cuda and torch.cuda.get_device_capability(keys.device) in ((8, 0), (9, 0), (10, 0))
        own_queries = max(triton.next_power_of_2(group), 16)
        shared_queries = max(2 * tile if roomy else tile, own_queries)
        self._constants = (dim**-0.5 * LOG2_E, slot_tokens, keys.stride(1), heads, group, dim, dim_block, fp8)
        self._own = {"BLOCK_N": tile, "BLOCK_M": own_queries, "num_warps": 4, "num_stages": 3}
        self._shared = {"BLOCK_N": tile, "BLOCK_M": shared_queries, "num_warps": 8, "num_stages": 3 if roomy else 2}
        self._merge_constants = (heads, dim, dim_block)
        self._group, self._fp8 = group, fp8
        lanes, prefix_lanes = (max(each * processors // self._kv_heads, 1) for each in (4 if fp8 else 2, 1))
        self.shape = self._shared_shape = DecodeShape(lanes, tile, prefix_lanes, shared_queries // group)
        self._native = None  # it is quicker, but leaves no room for the shared prefixes' kernel beside it
        if is_hopper(keys.device):
            from vattn.workers.kernels.hopper import decode

            if decode.supports(heads, dtype, keys):
                self._native = decode.DecodeAttention(heads, dtype, keys, self._constants[0])
                self.shape = DecodeShape(processors, decode.TILE)
        self._beside = torch.cuda.Stream(keys.device) if keys.is_cuda else None

    def plan(
        self,
        req_ids: Ints,
        lengths: Ints,
        prefixes: Sequence[tuple[int, Ints]],
        rows: int,
        window: int | None = None,
        first_row: int = 0,
        prefill: tuple[Ints, Ints] | None = None,
    ) -> dict[str, Ints]:
        """`plan_decode`, for the kernels that will run.

        `prefill` has the queries and the lengths of `HopperPrefill`'s spans. If the two can run at once, the tables
        have "spare": that back end must then be given it, and be launched just before.
        """
        shared = not window and any(length >= self._shared_shape.tile for length, _ in prefixes)
        shape = self._shared_shape if shared else self.shape
        tables = plan_decode(shape, req_ids, lengths, prefixes if shared else (), rows, window, first_row)
        if prefill and self._native and not shared:
            # Spared multiprocessors pay by reading more than their share, and in FP8 they have no time to.
            tables["spare"] = np.array(
                [not self._fp8 and outlasts_prefill(lengths, *prefill, window, self._group)], int
            )
        return tables

    def __call__(
        self, q: Tensor, keys: Tensor, values: Tensor, out: Tensor, tables: dict[str, Tensor], fresh: bool = False
    ) -> None:
        """q and out are [rows, heads, head_dim], and `tables` is what `plan` made.

        `fresh` says that this step has written more of a request's cache than its last token.
        """
        shared, merges = "pieces" in tables, tables["merges"]
        shape, pdl = self._shared_shape if shared else self.shape, pdl_options(q.device)
        parts = q.new_empty(shape.max_parts(len(merges), shared), *q.shape[1:], dtype=torch.float32)
        sums = parts.new_empty(parts.shape[:2])
        if self._native and not shared:
            self._native(q, keys, values, (parts, sums, out), tables, fresh)
        else:
            pdl = self._in_triton((q, keys.data_ptr(), values.data_ptr(), parts, sums), out, tables)
        block = 64 if shape.lanes > 16 * len(merges) and not shared else 8  # parts at once; few rows have many each
        if len(merges) == shape.lanes and not (shared or fresh):  # there are more rows than lanes
            block = 2
        constants = (*self._merge_constants, block)
        merge_kernel[(q.shape[1], len(merges))](
            parts, sums, out, merges, *constants, num_warps=max(block // 16, 1), **pdl
        )

    def _in_triton(self, common: tuple[object, ...], out: Tensor, tables: dict[str, Tensor]) -> dict[str, bool]:
        """Returns the next kernel's PDL options."""
        shared, pdl = "pieces" in tables, pdl_options(out.device)
        beside = self._beside if shared else None  # one kernel is bound by arithmetic and the other by memory
        own = self._own
        if beside:
            own = own | {"maxnreg": 128}  # or the two would not fit a multiprocessor together
            beside.wait_stream(torch.cuda.current_stream())
            pdl = {"USE_PDL": False}
        if shared:
            work = (tables["pieces"], tables["members"])
            shared_prefix_kernel[(self._kv_heads, len(tables["pieces"]))](
                *common, *work, *self._constants, **self._shared
            )
        with torch.cuda.stream(beside) if beside else contextlib.nullcontext():
            lists = (tables["lanes"], tables["segments"])
            split_kv_kernel[(self._kv_heads, len(lists[0]) - 1)](*common, out, *lists, *self._constants, **own, **pdl)
        if beside:
            torch.cuda.current_stream().wait_stream(beside)
        return pdl
