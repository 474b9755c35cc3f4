"""Starts the workers and carries steps to them: in this process, in subprocesses or in Ray actors."""
