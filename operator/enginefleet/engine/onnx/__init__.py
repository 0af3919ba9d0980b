"""The pipeline for one ONNX model: prepare the graph, build the plan, verify it."""
