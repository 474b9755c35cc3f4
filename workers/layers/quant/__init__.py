"""Quantisation methods, which decide how a parameter is stored, loaded and multiplied.

Each format has one file, and a line in the table in methods.py. unquantized.py has the base class.
"""
