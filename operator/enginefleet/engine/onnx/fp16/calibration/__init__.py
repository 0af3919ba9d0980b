"""Runs the FP32 graph on generated inputs, to find the FP16 overflows and rounding errors that no rule predicts."""
