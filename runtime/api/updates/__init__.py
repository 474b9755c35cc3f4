"""The routes that load LoRA adapters and take a trainer's weights, in vLLM's formats. Flags turn them on."""
