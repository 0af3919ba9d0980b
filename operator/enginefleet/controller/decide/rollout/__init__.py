"""Decides which release serves, and how many pods each release has. Start at `plan.py`."""
