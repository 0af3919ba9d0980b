"""The TensorRT compiler and its Python bindings."""
