"""One file for each model family. workers/fallback/ runs all other decoders, on transformers' own code."""
