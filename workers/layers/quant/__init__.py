"""Quantisation methods, one file for each format."""
