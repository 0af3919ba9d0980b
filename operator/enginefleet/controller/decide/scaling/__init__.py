"""Decides how many pods a model has, and on which GPUs."""
