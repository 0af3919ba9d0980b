"""The objects that a model should have, and the writes that bring them about."""
