"""The batch job, `vattn batch`: it answers a file of requests, and can be resumed. Start reading at job.py.

A *line* of the input (reading.py) is parsed into an *entry* (entries.py). The dispatcher (dispatch.py) gives the entry
to an engine (answering.py), and saves the resulting *row* (rows.py) in the output (output.py).
"""
