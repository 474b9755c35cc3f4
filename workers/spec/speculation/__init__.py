"""--speculative-config as plain data, and how it is read and checked."""
