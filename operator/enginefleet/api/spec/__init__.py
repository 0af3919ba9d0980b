"""The parts of an InferenceModel's spec, each with its validation rules."""
