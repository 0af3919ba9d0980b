"""Converts a graph to FP16, except where that would overflow or lose accuracy."""
