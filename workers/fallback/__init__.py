"""The Transformers fallback: a decoder that has no family here runs on transformers' code, with our layers inside it.

model.py is the way in. It builds the model without weights (building.py) and runs it once on shapes alone (trial.py).
swap.py then puts in our layers (layers.py), which read the checkpoint by its own names (names.py). A model that cannot
take them is loaded by transformers (whole.py). With the weights in place, probe.py checks the result, and capture.py
says whether it may run in CUDA graphs.
"""
