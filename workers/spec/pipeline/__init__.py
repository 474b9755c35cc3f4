"""What the driver and the workers both know of pipeline stages."""
