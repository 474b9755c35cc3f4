"""Clients of the gRPC service. They load neither torch nor Ray."""
