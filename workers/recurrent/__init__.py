"""Gated DeltaNet, the layers of Qwen3.5 and Qwen3-Next that keep a state of fixed size in place of K and V.

- `reference` defines what such a layer computes for one request, in plain torch.
- `layer` runs that for each request of a step, which is the CPU's path.
- `gpu_layer` launches the Triton kernels of `decode_kernel` and `prefill_kernels` instead.
"""
