"""The routes of a pooling model: OpenAI's embeddings, and vLLM's score and rerank."""
