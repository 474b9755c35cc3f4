"""The network's ways in: OpenAI's API over HTTP, and gRPC."""
