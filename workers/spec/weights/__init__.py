"""What the driver and the workers know of a model's tensors: their names and their shapes."""
