"""TensorRT optimization profiles."""
