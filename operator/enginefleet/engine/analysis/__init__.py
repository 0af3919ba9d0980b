"""One reading of an ONNX graph, for three decisions: its profiles, what stays in FP32, and whether rows mix."""
