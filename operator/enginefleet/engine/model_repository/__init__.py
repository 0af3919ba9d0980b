"""Serves a user's own Triton model repository: its ONNX models get engines, and the others are served unchanged.

The user's code is read as files here, and never run.
"""
