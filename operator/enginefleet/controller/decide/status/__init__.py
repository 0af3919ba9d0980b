"""Summarises a plan as the model's status and events."""
