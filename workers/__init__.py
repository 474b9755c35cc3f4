"""One device's work: its slice of the model and of the cache, and the steps that run on them."""
