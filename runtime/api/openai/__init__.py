"""OpenAI's protocol, apart from any transport."""
