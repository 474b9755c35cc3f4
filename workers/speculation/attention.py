"""Attention for requests whose true lengths only the device knows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vattn.workers.attention.backend import Scores, Spans
from vattn.workers.attention.decode_plan import DecodeGrid, plan_decode
from vattn.workers.attention.group import AttentionGroup, Decode
from vattn.workers.attention.inputs import AttentionInputs, DecodeInputs
from vattn.workers.attention.sdpa import attend_one
from vattn.workers.attention.step import Attention, AttentionLayer
from vattn.workers.batch import SharedPrefix
from vattn.workers.speculation.kernels.dispatch import speculation_kernels_for
from vattn.workers.transfer import Ints


def for_speculation(attention: Attention, heads: int, dtype: torch.dtype, max_drafts: int) -> Attention:
    """The same attention, for decodes that have drafts. `heads` and `dtype` are this rank's queries'."""
    layers = {layer.group: layer for layer in attention.layers if isinstance(layer, AttentionLayer)}
    groups = [
        replace(_Group(**vars(group)), decode=_decode(heads, dtype, group, layers[index], max_drafts))
        for index, group in enumerate(attention.groups)
    ]
    return replace(attention, groups=groups)


def _decode(heads: int, dtype: torch.dtype, group: AttentionGroup, layer: AttentionLayer, max_drafts: int) -> Decode:
    keys, rope_dim = layer.keys, layer.keys.shape[3] - layer.values.shape[3]
    if not keys.is_cuda:
        return TorchDecode()
    from vattn.workers.speculation.attention_gpu import DraftsDecode  # late, since it loads Triton

    num_sms = torch.cuda.get_device_properties(keys.device).multi_processor_count
    return DraftsDecode(heads, dtype, keys, num_sms, max_drafts, group.adjusts_scores, rope_dim)


def at_positions(attention: Attention, inputs: AttentionInputs[Tensor], positions: Tensor) -> AttentionInputs[Tensor]:
    """The inputs for the tokens' true positions. A decode's may lie after the planned one, but never before it."""
    groups, kernels = [], speculation_kernels_for(positions.device)
    for group, planned in zip(attention.groups, inputs.groups, strict=True):
        if decode := planned.decode:
            segments = kernels.lengthened(decode.segments, inputs.positions, positions, group.window)
            decode = decode._replace(segments=segments)
        groups.append(planned._replace(decode=decode))
    if inputs.rope_positions is not None:
        inputs = inputs._replace(rope_positions=inputs.rope_positions + (positions - inputs.positions))
    return inputs._replace(positions=positions, groups=tuple(groups))


class _Group(AttentionGroup):
    def attend(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        spans: Spans | None,
        decode: DecodeInputs[Tensor] | None,
        mixed: bool,
        scores: Scores | None = None,
    ) -> Tensor:
        """Under a window, each draft is a decode of its own, which reads K and V that other rows have written."""
        return super().attend(q, keys, values, spans, decode, mixed or bool(self.window), scores)


class TorchDecode:
    """The CPU's decode attention. Like the GPU's kernels, it reads the lengths from the segments and not from lists."""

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
        return plan_decode(DecodeGrid(partitions=4, tile=8), req_ids, lengths, (), padded_requests, window, first_row)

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
        bounds = defaultdict[tuple[int, int], list[int]](list)
        for row, req_id, start, end, _ in inputs.segments[: int(inputs.partition_starts[-1])].tolist():
            bounds[row, req_id] += start, end
        for (row, req_id), (start, *between, end) in bounds.items():
            assert between[::2] == between[1::2], "a query's segments must adjoin"
            k, v = keys[req_id, start:end].to(q.dtype), values[req_id, start:end].to(q.dtype)
            attend_one(q[row : row + 1], k, v, out[row : row + 1], scores=scores)
