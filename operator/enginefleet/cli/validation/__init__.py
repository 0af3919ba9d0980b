"""Checks of an InferenceModel manifest: offline, against a local copy of the model, and against an API server."""
