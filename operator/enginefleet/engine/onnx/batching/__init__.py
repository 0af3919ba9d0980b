"""Decides whether dynamic batching is safe for a graph."""
