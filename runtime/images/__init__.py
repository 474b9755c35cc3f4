"""Images on the driver: from a URL, a file's bytes or a Pillow image, to resized pixels and their tokens in a prompt.

Only an engine whose model takes images imports the modules that need Pillow.
"""
