"""Checks a running language model: that it reaches its limits, and that its answers match the checkpoint."""
