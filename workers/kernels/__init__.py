"""The kernels that the layers, attention and the sampler call.

- `dispatch` lists them, and picks the implementation for a device.
- `reference` and `fp8_reference` define what each computes, in plain torch. A CPU runs these.
- `gpu` and `fp8_gpu` have the same functions for a GPU.
- `triton_ops/` has the Triton kernels, and `hopper/` has the launchers of the CUDA kernels in csrc/.
"""
