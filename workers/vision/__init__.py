"""Images on a worker: the vision towers, and what a step's language model reads of them."""
