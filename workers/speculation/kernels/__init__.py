"""The small kernels between a speculative step's matmuls. In torch, each would be up to thirty launches on a GPU.

- `dispatch` lists them, and picks the implementation for a device.
- `reference` defines what each computes, in plain torch. A CPU runs these.
- `gpu` has the same functions for a GPU, from the Triton kernels in `positions`, `acceptance` and `rows`.

Padding has the reqId -1. Torch reads and writes the spare last row of a table for it. The Triton kernels read zeros and
write nothing, so their programs never race for that row.

The kernels in `positions` and `acceptance` may start early (PDL), but never let the next kernel do so. Our CUDA kernels
read their tables, such as attention's segments, before they wait for the kernels ahead of them.
"""
