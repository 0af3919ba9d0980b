"""Decides which release serves, and how many pods each release has."""
