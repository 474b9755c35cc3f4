"""What attention reads of a step, which other engines call attention metadata.

Each class holds numpy arrays on the host, and after the upload the same as int32 tensors. An array's size depends only
on the batch's shape, so that a CUDA graph can replay it. Entries past the real ones are padding, and do no work.
"""

from typing import Generic, NamedTuple

from vattn.workers.recurrent.inputs import RecurrentInputs
from vattn.workers.transfer import Array


class PrefillInputs(NamedTuple, Generic[Array]):
    """The device's part of `Spans`."""

    cu_seqlens_q: Array
    cu_seqlens_k: Array
    seqused_k: Array


class SharedPrefixInputs(NamedTuple, Generic[Array]):
    # [programs, 6]: a reqId that has the prefix; the first token and the end to read; where the program's requests
    # begin in `members`; how many they are; and which of each one's partial results it writes.
    segments: Array
    members: Array  # [requests, 2]: the query's row, and the request's first partial result


class DecodeInputs(NamedTuple, Generic[Array]):
    """Split-KV attention. A segment is a run of one request's tokens, and a partition is one program's segments."""

    partition_starts: Array  # [partitions + 1]: where each begins in `segments`
    # [segments, 5]: the query's row, the reqId, the first token, the end, and the partial result to write. That is -1
    # if the segment is the whole request, whose result then goes straight to the output.
    segments: Array
    merges: Array  # [merges, 3]: the query's row, its first partial result, and how many it has
    shared_prefixes: SharedPrefixInputs[Array] | None = None
    # [1]. It is present if decode runs beside our Hopper prefill kernel, and 1 if that must leave it some SMs.
    reserve_sms: "Array | None" = None


class GroupInputs(NamedTuple, Generic[Array]):
    """For the layers of one cache spec."""

    prefill: PrefillInputs[Array] | None
    decode: DecodeInputs[Array] | None


class LastLayerInputs(NamedTuple, Generic[Array]):
    """Only a request's last token is sampled from. So the last layer needs nothing of the others but their K and V."""

    output_rows: Array  # [requests]: the index of each one's last token
    decode: DecodeInputs[Array] | None  # for those tokens' queries, if the layer has K and V


class AttentionInputs(NamedTuple, Generic[Array]):
    """The step's tokens are those of its prefills, then those of its decodes, then any padding."""

    req_ids: Array  # [tokens]; -1 for padding
    positions: Array  # [tokens]
    groups: tuple[GroupInputs[Array], ...]
    last_layer: LastLayerInputs[Array] | None  # None if it computes every token
    recurrent: RecurrentInputs[Array] | None = None  # for a model with Gated DeltaNet layers
    rope_positions: "Array | None" = None  # [tokens]: each one's row of the RoPE table, if that is not its position
