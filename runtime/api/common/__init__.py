"""What HTTP and gRPC share: the API key, the limits on a call, the queue, and how errors are reported."""
