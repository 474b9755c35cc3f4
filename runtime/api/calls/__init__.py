"""One API call, in no particular protocol.

A protocol's adapter (`adapter.py`) turns a body into a `CallRequest`. A `Call` checks that against the server's limits
and runs it. Its output goes back to the adapter as the events of `events.py`, which the adapter writes as its response.
"""
