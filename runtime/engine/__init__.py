"""The engine's loop, its start-up, and its recovery from lost workers."""
