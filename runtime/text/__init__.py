"""Text to tokens and back: the tokenizer, chat templates, the detokenizer, grammars and tool calls."""
