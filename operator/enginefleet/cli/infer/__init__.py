"""What `enginefleet infer` does. It is imported late, since it loads numpy and onnx."""
