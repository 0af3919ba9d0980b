"""The accuracy check, which compares an engine's outputs with those of the original graph on ONNX Runtime.

Start at `check.py`, which chooses the requests. `comparator.py` chooses how each output is compared, and `metrics/`
holds the arithmetic.
"""
