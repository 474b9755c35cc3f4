"""Starts the workers and carries commands to them: in this process, in subprocesses or in Ray actors.

There is one worker for each tensor-parallel rank of each pipeline stage. The *driver* is the process that runs the
engine. Unlike vLLM's driver worker, it is not a rank.
"""
