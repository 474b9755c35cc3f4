"""Runs steps on one device: the worker, the model runner, CUDA graphs and the warm-up."""
