"""Quantisation methods, which decide how a parameter is stored, loaded and multiplied.

Each has one file or folder, and a place in the table in methods.py. unquantized.py has the base class.
"""
