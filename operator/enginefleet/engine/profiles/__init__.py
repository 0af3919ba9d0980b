"""TensorRT optimization profiles as a spec states them. Nothing here reads a graph, so the operator uses it too."""
