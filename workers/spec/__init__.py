"""The specification of a model and a worker, which the driver and the workers share. It is not speculative decoding.

It finds and parses a model's config into plain data, and has the settings, errors and messages that both sides use. It
imports no torch.
"""
