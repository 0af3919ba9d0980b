"""Derives TensorRT optimization profiles from a graph, where the spec leaves them open."""
