"""Derives the repository that pods serve: engines in place of ONNX graphs, and the other models unchanged."""
