"""What the driver and the workers know of a pooling model, which gives one vector for a prompt and generates nothing.

The vector is an embedding, or a cross-encoder's score.
"""
