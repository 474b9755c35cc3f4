"""The adapter for OpenAI's completions and chat completions, with vLLM's extensions to them."""
