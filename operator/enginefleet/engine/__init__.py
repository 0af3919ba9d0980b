"""From an ONNX file to a verified plan. Knows nothing of Kubernetes."""
