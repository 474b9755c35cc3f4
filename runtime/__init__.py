"""The driver: requests, the scheduler, the engine's loop, and text in and out."""
