"""Finds out, on the user's samples, how a model can be quantized to INT8 and FP8 and what that loses."""
