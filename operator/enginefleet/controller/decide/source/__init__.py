"""Pins a model's files, and decides when a source pod runs."""
