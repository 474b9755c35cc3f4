"""The layers that models are made of. Each holds one rank's part of its weights.

A layer's constructor declares its parameters through a `LayerContext` (context.py), and a quantisation method (quant/)
decides how they are stored and multiplied. Layers fuse their kernels by handing each other results that are not
computed yet (deferred.py), so model files say nothing of fusion.
"""
