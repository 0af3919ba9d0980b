"""Measures how far a canary's answers are from those of the revision that serves."""
