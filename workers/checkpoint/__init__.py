"""From a checkpoint's files to one rank's weights.

A layer describes each of its weights as a `Parameter` (parameter.py). `Weights` (weights.py) gives it memory, and
later fills it from the `Checkpoint` (reader.py), while threads read ahead in its files (read_ahead.py).
"""
