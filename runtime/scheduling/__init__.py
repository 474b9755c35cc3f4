"""Decides which tokens each step computes. It holds no tensor and imports no torch."""
