"""What `enginefleet infer` does. It loads numpy and onnx, which the operator and the agent do without."""
