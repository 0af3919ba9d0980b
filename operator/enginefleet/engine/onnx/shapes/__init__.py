"""Symbolic shape inference over the inputs' dynamic axes."""
