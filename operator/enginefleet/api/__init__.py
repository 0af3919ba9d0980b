"""The two kinds, InferenceModel and GpuNode. These models are the one source of the CRDs and their reference."""
