"""The virtual memory calls of each kind of device: a GPU's through the CUDA driver, and a CPU's through mmap."""
