"""`LLM` and `AsyncLLM`, and the path from a prompt to the engine's requests and back to results."""
