"""Version 1 of the public gRPC service."""
