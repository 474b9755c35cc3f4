"""Launchers of the CUDA kernels in csrc/, which need Hopper's TMA and wgmma. Other GPUs use Triton and cuBLAS."""
