"""Reads, checks and rewrites ONNX graphs."""
