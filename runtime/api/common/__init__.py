"""What HTTP and gRPC share: the API key, the limits on a call, and the server's state."""
