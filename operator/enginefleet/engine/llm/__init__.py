"""TensorRT-LLM: from a Hugging Face checkpoint to a verified Triton repository."""
