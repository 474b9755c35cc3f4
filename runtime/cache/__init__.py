"""The prefix cache: which slot, or which block of host memory, holds the K and V of which tokens."""
