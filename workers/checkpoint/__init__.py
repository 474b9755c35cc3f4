"""Reads a checkpoint's weights."""
