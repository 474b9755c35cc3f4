"""Reads LoRA adapters, checks them against the model, and keeps them in host memory."""
