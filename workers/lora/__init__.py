"""LoRA adapters on a worker: their memory, the linear layer that applies them, and its kernels."""
