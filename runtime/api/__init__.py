"""The servers. `http` and `grpc` are transports, `openai` is a protocol, and `calls` is what they all run."""
