"""Reads and checks a model repository as the user saved it."""
