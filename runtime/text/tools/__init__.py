"""Tool calls and reasoning: into the prompt, enforced by a grammar, and read back out of the text."""
