"""Builds TensorRT engines from models, and verifies them on a local Triton. It knows nothing of Kubernetes."""
