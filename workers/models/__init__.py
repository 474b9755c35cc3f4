"""One file for each model family. transformers_model.py runs all other decoders, on transformers' own code."""
