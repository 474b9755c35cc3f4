"""4-bit weights.

Each format's file has a function that finds a matrix among a checkpoint's tensors and describes it as a `StoredMatrix`
(stored.py). method.py has the table of these, and converts such a matrix to the layout of workers/kernels/packed.
"""
