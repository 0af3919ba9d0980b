"""The models that scenarios serve."""
