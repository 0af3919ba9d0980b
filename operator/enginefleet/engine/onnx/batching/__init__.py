"""Proves from a graph that the rows of a batch are independent, which makes dynamic batching safe."""
