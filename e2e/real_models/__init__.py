"""Public ONNX models, taken as their makers publish them."""
