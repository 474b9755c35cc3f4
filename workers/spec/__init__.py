"""What a model and a worker need, as plain data. It imports no torch, so the driver can use it."""
