"""Receives new weights from a trainer."""
