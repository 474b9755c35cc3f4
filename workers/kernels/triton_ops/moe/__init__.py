"""A mixture of experts in Triton. `router` scores them, `routing` chooses each token's, and `experts` runs those.

A *pair* is a token and one of its choices; its number is token * choices + rank. A *channel* is a row of an expert's
weight. The grids depend only on the number of tokens, and the host never learns which experts were chosen, so a CUDA
graph can hold all of it. Every sum has a fixed order, so the same inputs give the same bits.
"""
