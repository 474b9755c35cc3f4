"""How each family of models writes a tool call. A new format is one file here, and one line in `registry.py`."""
