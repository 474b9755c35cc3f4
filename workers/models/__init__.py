"""One file for each model family. general.py runs all other decoders, on transformers' own code."""
