"""Decides how a checkpoint is served: its limits, its backend, and the GPUs that it fits. Reads no files."""
