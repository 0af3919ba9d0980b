"""Decides which objects a model should have, and the writes that bring them about."""
