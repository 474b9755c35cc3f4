"""What the Gated DeltaNet layers read of a step. As with attention's inputs, the sizes depend only on its shape."""

from typing import Generic, NamedTuple

import numpy as np

from vattn.workers.batch import Batch, BatchShape
from vattn.workers.transfer import Array, Ints, padded


class RecurrentInputs(NamedTuple, Generic[Array]):
    """A row is a token's index in the step. A block is a run of a prefill's tokens that the kernels take at once."""

    # [3]: the number of prefills, and the first row and the end of the decodes. In a step without prefills, that range
    # includes the padding.
    sizes: Array
    # [prefills, 5]: the first row, the end, the reqId, the first token's position, and the index of the first block.
    prefills: "Array | None" = None
    # [blocks, 5]: the first four columns of the block's prefill, and the block's own first row. Zeros are padding.
    blocks: "Array | None" = None


def plan_recurrent(batch: Batch, prefills: int, shape: BatchShape, block_tokens: int) -> RecurrentInputs[Ints]:
    """The batch's first `prefills` requests are cut into blocks, and the tables are padded for `shape`."""
    if not prefills:
        return RecurrentInputs(np.array([0, 0, shape.tokens]))
    counts = batch.counts[:prefills]
    ends, num_blocks = np.cumsum(counts), -(-counts // block_tokens)
    first_blocks = np.cumsum(num_blocks) - num_blocks
    table = np.stack([ends - counts, ends, batch.req_ids[:prefills], batch.starts[:prefills], first_blocks], 1)
    blocks = np.repeat(table, num_blocks, 0)
    blocks[:, 4] = blocks[:, 0] + (np.arange(len(blocks)) - blocks[:, 4]) * block_tokens
    return RecurrentInputs(
        sizes=np.array([prefills, ends[-1], len(batch.token_ids)]),
        prefills=padded(table, shape.prefills),
        blocks=padded(blocks, shape.tokens // block_tokens + shape.prefills),
    )
