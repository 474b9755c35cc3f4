"""Matmuls by 4-bit weights that stay packed in memory. The activations stay in 16 bits.

layout.py has the one layout that every format is converted to. reference.py defines the kernels, gpu.py has them in
Triton, and hopper.py has faster ones for that GPU.
"""
