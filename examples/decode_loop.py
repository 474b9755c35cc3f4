"""A plain PyTorch decode loop whose KV cache grows in place. Usage: python examples/decode_loop.py"""

import torch
from torch.nn.functional import scaled_dot_product_attention

from vattn.kvmem import KVCache

LAYERS, HEADS, DIM = 4, 8, 64
device = "cuda" if torch.cuda.is_available() else "cpu"
weights = torch.randn(LAYERS, 3, HEADS, DIM, DIM, device=device) / DIM**0.5  # each layer's Q, K and V projections
x = torch.randn(HEADS, 1, DIM, device=device)

with KVCache(layers=LAYERS, kv_heads=HEADS, head_dim=DIM, max_requests=16, max_tokens=100_000, device=device) as cache:
    req_id = cache.take()
    for length in range(1, 1001):
        cache.step({req_id: length})  # there is now memory behind the first `length` tokens
        for layer in range(LAYERS):
            keys = cache.keys[layer][req_id, :length].transpose(0, 1)  # [HEADS, length, DIM]
            values = cache.values[layer][req_id, :length].transpose(0, 1)
            query, keys[:, -1:], values[:, -1:] = x @ weights[layer]
            x = torch.tanh(x + scaled_dot_product_attention(query, keys, values))
        if length % 250 == 0:
            print(f"{length} tokens: {cache.mapped_bytes / 2**20:.1f} MiB mapped")
    cache.free(req_id)
