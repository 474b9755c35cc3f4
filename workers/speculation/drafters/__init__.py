"""The drafters. Each is one file, with a line in `worker.DRAFTERS` and one in `spec/speculation/reading.py`."""
