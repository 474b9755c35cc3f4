"""Serves a worker to its driver: the process of a rank, its Ray actor and its gRPC service."""
