"""An attention kernel that knows nothing of paging, plugged in as it is.

PYTHONPATH=examples vattn generate MODEL "Hello" --attention-backend own_attention:Contiguous
"""

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as kernel

from vattn.workers.attention import AttentionBackend


class Contiguous(AttentionBackend):
    tile = 1  # the kernel reads nothing past the last token

    def attend(self, q, keys, values, spans):
        out = torch.empty_like(q)
        for i, req_id in enumerate(spans.req_ids):
            rows, length = slice(*spans.query_starts[i : i + 2]), spans.lengths[i]
            # A request's K and V are plain slices: no block table, and no gather.
            inputs = [x.transpose(0, 1)[None] for x in (q[rows], keys[req_id, :length], values[req_id, :length])]
            mask = causal_lower_right(len(q[rows]), length)
            out[rows] = kernel(*inputs, attn_mask=mask, enable_gqa=True)[0].transpose(0, 1)
        return out
