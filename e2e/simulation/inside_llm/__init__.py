"""Stand-ins for what NVIDIA's TensorRT-LLM image holds. They tokenise for real, and execute no weights."""
